"""When a run confirms, what `describe` says before and after, and that the run leaves no trace."""

import copy
import io
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.testing import assert_close

import reference
from anyangle import FME, Route, convert_model, describe, restore_model
from anyangle._surgery import confirm
from reference import turn
from support import turn_error, unchanged
from zoo.parts import Classifier, Segmenter, backbone
from zoo.several_inputs import ChoosesItsTask, WithATable

IMAGES = torch.randn(2, 3, 18, 26, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def trials(monkeypatch):
    """One item for each twin that is run."""
    made = []
    monkeypatch.setattr(confirm, "on_twin", lambda *args, run=confirm.on_twin: made.append(1) or run(*args))
    return made


def test_a_known_model_needs_no_run_and_a_subclass_or_a_changed_head_does(trials):
    class Mine(torchvision.models.ResNet):
        pass

    for model in (timm.create_model("test_resnet"), torchvision.models.resnet18()):
        assert "Invariant:" in describe(convert_model(model, FME()))
    assert not trials
    convert_model(Mine(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1]), FME())
    model = timm.create_model("test_resnet")
    model.fc = nn.Sequential(nn.Linear(model.num_features, 5), nn.Unflatten(1, (5, 1, 1)))
    convert_model(model, FME())
    assert len(trials) == 2


def test_each_kind_of_call_is_confirmed_once(trials):
    model = convert_model(Classifier(), FME())
    for images in (IMAGES, IMAGES[:1, :, :9]):
        model.train()(images)
        model.eval()(images=images)
    restore_model(Classifier(), model.state_dict())(IMAGES)
    assert len(trials) == 1


def test_without_an_input_the_first_call_confirms():
    model, table = convert_model(WithATable(), FME()).eval(), torch.randn(2, 4)
    assert "unconfirmed" in describe(model)
    assert "example" in describe(model)
    assert "Invariant:" in describe(model, example=(IMAGES, table))
    expected = model.fc(torch.cat([reference.ensemble(copy.deepcopy(model.body), IMAGES).mean((2, 3)), table], 1))
    with torch.inference_mode(), torch.autocast("cpu", enabled=False):
        assert_close(model(IMAGES, table), expected)
    assert "Invariant:" in describe(pickle.loads(pickle.dumps(model)))
    model.load_state_dict(model.state_dict())


def test_a_first_call_that_fails_settles_nothing():
    model = convert_model(WithATable(), FME())
    with unchanged(model), pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(IMAGES, torch.randn(2, 9))
    model(IMAGES, torch.randn(2, 4))
    assert "body" in describe(model)


def test_first_calls_from_several_threads_agree():
    model, table = convert_model(WithATable(), FME()).eval(), torch.randn(2, 4)
    with ThreadPoolExecutor(4) as threads:
        outputs = list(threads.map(lambda _: model(IMAGES, table), range(8)))
    assert_close(outputs, [model(IMAGES, table)] * 8)


def test_an_example_that_the_model_refuses_is_an_error():
    model = Classifier()
    with unchanged(model), pytest.raises(ValueError, match="3 channels"):
        convert_model(model, FME(), example=torch.randn(1, 5, 9, 9))


def test_a_model_that_takes_no_quarter_turn_says_so():
    def build():
        return nn.Sequential(backbone(), nn.Linear(13, 4), nn.Flatten(), nn.Linear(288, 2))

    with pytest.raises(ValueError, match=r"18×26.*views='c2'"):
        convert_model(build(), FME(), example=IMAGES)
    model = convert_model(build(), FME(views="c2"), example=IMAGES)
    assert_close(model(turn(IMAGES, 2)), model(IMAGES))


def test_once_in_use_the_ensemble_stays_and_a_call_that_it_cannot_serve_is_refused():
    class Switched(Classifier):
        gives_maps = False

        def forward(self, images):
            return self.body(images).cumsum(2) if self.gives_maps else super().forward(images)

    model = convert_model(Switched(), FME())
    scores, model.gives_maps = model(IMAGES), True
    with pytest.raises(ValueError, match="whole=True"):
        model(IMAGES)
    model.gives_maps = False
    assert_close(model(IMAGES), scores)


@pytest.mark.parametrize("recipe", [FME(), FME(whole=True), Route(by="confidence")])
def test_outputs_of_a_new_structure_are_read_when_first_seen(recipe):
    model = convert_model(ChoosesItsTask(), recipe)
    assert turn_error(model, IMAGES) < 1e-6
    assert_close(model(turn(IMAGES), "segment"), turn(model(IMAGES, "segment")))


def test_a_pool_that_is_exact_at_one_size_only_is_looked_at_for_each():
    model = nn.Sequential(backbone(), nn.AvgPool2d(8), nn.Flatten(), nn.Linear(8, 5), nn.ReLU(), nn.Linear(5, 5))
    convert_model(model, FME(), example=torch.randn(1, 3, 16, 16))
    for side in (16, 20):
        assert turn_error(model, torch.randn(1, 3, side, side)) < 1e-6


def test_the_run_leaves_no_trace():
    class Stateful(Classifier):
        def __init__(self):
            super().__init__()
            self.body.append(nn.BatchNorm2d(8))
            self.sizes, self.lock, self.kept = [], threading.Lock(), torch.ones(1, requires_grad=True) * 2
            self.features = lambda images: self.body(images)

        def forward(self, images):
            self.sizes.append((random.random(), torch.rand(1)))
            return self.classify(self.features(images))

    model, seen = Stateful(), []
    for module in model.modules():
        module.register_forward_pre_hook(lambda *_: seen.append(1))
        module.register_forward_hook(lambda *_: seen.append(model.training))
    state, states = copy.deepcopy(model.state_dict()), (random.getstate(), torch.get_rng_state().tolist())
    assert "body" in describe(convert_model(model, FME()))
    assert (seen, model.sizes) == ([], [])
    assert states == (random.getstate(), torch.get_rng_state().tolist())
    assert_close({key: model.state_dict()[key] for key in state}, state, rtol=0, atol=0)
    assert all(module.training for module in model.modules())


def test_a_hook_of_the_models_own_takes_part():
    class Hooked(Classifier):
        def __init__(self):
            super().__init__()
            self.maps = {}
            self.body[1].register_forward_hook(lambda _, args, maps: self.maps.update(early=maps))

        def forward(self, images):
            return super().forward(images) + self.maps["early"][:, :5, 0].mean(2)

    model = convert_model(Hooked(), FME())
    assert not model.maps
    assert turn_error(model, IMAGES) < 1e-6


def test_a_meta_model_is_confirmed_as_one_with_values():
    with torch.device("meta"):
        model = convert_model(Classifier(), FME())
        assert model(torch.empty(2, 3, 9, 9)).shape == (2, 5)
    assert describe(model) == describe(convert_model(Classifier(), FME()))


def test_lazy_layers_stay_lazy_until_the_users_own_call():
    model = convert_model(nn.Sequential(nn.LazyConv2d(4, 3), nn.Flatten(), nn.LazyLinear(6), nn.ReLU()), FME())
    assert model[0].has_uninitialized_params()
    assert turn_error(model, torch.randn(2, 3, 10, 10)) < 1e-6
    assert model[2].in_features == 256


def test_describe_looks_at_the_model_as_it_is_now():
    model = convert_model(torchvision.models.resnet18(), FME())
    model.avgpool, model.fc = nn.AdaptiveAvgPool2d(2), nn.Linear(2048, 5)
    assert "Not invariant: the output depends on which way up" in describe(model)
    assert "Invariant:" in describe(convert_model(model, FME()))


def test_describe_says_why_the_whole_model_is_covered_and_how_outputs_are_read():
    class Both(Classifier):
        def forward(self, images):
            maps = self.body(images)
            return {"scores": self.classify(maps[:, :, :2])}

    text = describe(convert_model(Both(), FME()))
    assert "It covers the whole model. An ensemble up to pool is not exact." in text
    assert "Outputs: scores as 'b c'." in text


def test_a_model_that_draws_numbers_in_eval_mode_is_not_called_invariant():
    class Sampling(Segmenter):
        def forward(self, images):
            return torch.normal(self.logits(images))

    assert "Not invariant" in describe(convert_model(Sampling(), FME()))


class Embedding(Classifier):
    def upper(self, images):
        return self.body(images)[:, :, 0].mean(2)


@pytest.mark.parametrize("whole", [False, True])
def test_further_methods(whole):
    plain = Embedding()
    model = convert_model(copy.deepcopy(plain), FME(whole=whole, methods=["embed", "upper"]))
    for method in (model.forward, model.embed, model.upper):
        assert turn_error(method, IMAGES) < 1e-6
    assert_close(model.fc(model.embed(IMAGES)), model(IMAGES))
    assert_close(model(IMAGES), convert_model(plain, FME(whole=whole))(IMAGES))
    assert "Covers: forward, embed, upper" in describe(model)
    assert_close(restore_model(Embedding(), model.state_dict()).upper(IMAGES), model.upper(IMAGES))


def test_a_loss_belongs_to_the_merged_output_or_is_refused():
    class WithLoss(Segmenter):
        def forward(self, images, labels=None):
            logits = self.logits(images)
            return logits if labels is None else nn.functional.cross_entropy(logits, labels)

    class Classifying(Classifier):
        def forward(self, images, labels):
            return nn.functional.cross_entropy(logits := super().forward(images), labels), logits

    loss, logits = convert_model(Classifying(), FME())(IMAGES, torch.tensor([0, 3]))
    assert_close(loss, nn.functional.cross_entropy(logits, torch.tensor([0, 3])))
    with pytest.raises(ValueError, match="as a loss has none"):
        convert_model(WithLoss(), FME())(IMAGES, torch.randint(4, (2, 18, 26)))


def test_an_object_that_cannot_be_looked_into_is_refused():
    class Opaque(Segmenter):
        def forward(self, images):
            return {"maps": self.logits(images), "extra": io.BytesIO()}

    with pytest.raises(TypeError, match="'extra' is a BytesIO"):
        convert_model(Opaque(), FME())


def test_a_confirmed_model_compiles_whole_and_exports_and_a_pending_one_says_what_to_do():
    model, table = convert_model(WithATable(), FME()).eval(), torch.randn(2, 4)
    with pytest.raises(RuntimeError, match="example"):
        torch.export.export(model, (IMAGES, table))
    expected = torch.compile(copy.deepcopy(model), backend="eager")(IMAGES, table)
    assert_close(model(IMAGES, table), expected)
    torch.compiler.reset()
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(IMAGES, table), expected)
    assert_close(torch.export.export(model, (IMAGES, table)).module()(IMAGES, table), expected)


def test_a_child_that_held_the_ensemble_may_be_replaced_but_not_converted_twice():
    model = convert_model(Classifier(), FME())
    model(IMAGES)
    with pytest.raises(ValueError, match="'0' holds the ensemble of another model"):
        convert_model(nn.Sequential(*model.children()), FME())
    model.body = backbone()
    assert "'body' held the ensemble" in describe(model)
    assert turn_error(model, IMAGES) < 1e-6
    assert "Invariant:" in describe(model)


def test_images_with_their_channels_last_need_the_users_word():
    class FromBytes(Classifier):
        def forward(self, images):
            return super().forward(images.permute(0, 3, 1, 2) / 255)

    images = torch.randint(256, (2, 18, 26, 3), dtype=torch.uint8)
    with pytest.raises(ValueError, match="'images': 'b h w c'"):
        convert_model(FromBytes(), FME())(images)
    model = convert_model(FromBytes(), FME(layouts={"images": "b h w c"}))
    assert_close(model(images.rot90(1, (1, 2))), model(images))
