"""View routing: its picks, its exactness, its checkpoints and its refusals."""

import copy
import functools
import logging
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from timm.models._hub import save_for_hf
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from torchvision.transforms.v2.functional import InterpolationMode, rotate

from anyangle import (
    FME,
    FRPC,
    Recipe,
    Route,
    SDropout,
    calibrate,
    convert_model,
    describe,
    orientation,
    restore_model,
    revert_model,
)
from anyangle._route import fit
from anyangle.extend import Inputs
from reference import turn
from support import gradients, lively, scenes, small_resnet, small_sequential, train_steps, turn_error, unchanged


def routed(model=None, *others, light=3.0, **options):
    model = convert_model(model or small_resnet(), Route(**options), *others)
    return calibrate(model, scenes(80, light=light).split(4))


@functools.cache
def shared(views="c4", by="router", features_only=False, light=3.0):
    torch.manual_seed(0)
    return routed(small_resnet(features_only=features_only), light=light, views=views, by=by)


def plain_of(model):
    return revert_model(copy.deepcopy(model))


@pytest.mark.parametrize("size", [(64, 64), (70, 101)])
@torch.no_grad()
def test_a_turned_image_gets_the_plain_models_upright_answer_in_one_pass(size):
    model, images = shared(), scenes(8, size)
    mixed = torch.stack([turn(image, 2 * index) for index, image in enumerate(images)])
    seen, expected = [], plain_of(model)(images)
    with model.conv1.register_forward_hook(lambda _, args, output: seen.append(len(args[0]))):
        assert_close(model(turn(mixed)), expected, atol=1e-4, rtol=0)
    assert seen == [8]
    degrees, confidence = orientation(model, turn(mixed))
    assert degrees.tolist() == [90, 270] * 4
    assert (confidence > 0.9).all()
    assert torch.equal(turn(mixed)[1].rot90(-int(degrees[1]) // 90, (-2, -1)), images[1])


@pytest.mark.filterwarnings("ignore:The router finds")
@settings(max_examples=30)
@given(
    size=st.tuples(st.integers(20, 90), st.integers(20, 90)),
    views=st.sampled_from(["c4", "d4", "c8"]),
    by=st.sampled_from(["router", "confidence"]),
    is_square=st.booleans(),
    seed=st.integers(0, 100),
)
@torch.no_grad()
def test_invariant_and_independent_of_the_batch_even_when_unsure(size, views, by, is_square, seed):
    model = shared(views, by, light=0.0)
    images = torch.randn(5, 3, size[0], size[not is_square], generator=torch.Generator().manual_seed(seed))
    assert turn_error(model, images) < 1e-4
    assert_close(torch.cat([model(image[None]) for image in images]), model(images), atol=1e-4, rtol=0)
    if views == "d4":
        assert_close(model(images.flip(3)), model(images), atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:The router finds")
@torch.no_grad()
def test_the_output_is_the_mean_over_the_views_within_the_margin():
    model, images = shared(light=0.0), torch.randn(40, 3, 50, 64)
    router, plain = model._anyangle_router, plain_of(model)
    scores, logits = (
        router(Inputs([images], {})),
        torch.stack([plain(turn(images, quarters)) for quarters in range(4)], 1),
    )
    chosen = scores >= scores.amax(1, keepdim=True) - router.settings.margin
    assert {1, 2} <= set(chosen.sum(1).tolist())
    assert_close(model(images), torch.stack([each[kept].mean(0) for each, kept in zip(logits, chosen, strict=True)]))


@pytest.mark.parametrize("size", [(40, 40), (300, 400)])
@torch.no_grad()
def test_confidence_keeps_the_view_with_the_lowest_entropy(size):
    plain, images = small_resnet(), torch.randn(3, 3, *size)
    plain.fc.weight *= 10
    model = convert_model(copy.deepcopy(plain), Route(by="confidence"))
    logits = torch.stack([plain(turn(images, quarters)) for quarters in range(4)], 1)
    best = torch.distributions.Categorical(logits=logits).entropy().argmin(1)
    assert_close(model(images), logits[range(3), best], atol=1e-4, rtol=0)
    assert_close(model.forward_head(model.forward_features(images)), model(images), atol=1e-4, rtol=0)
    assert orientation(model, images).degrees.tolist() == (-90 * best % 360).tolist()


@pytest.mark.parametrize("views", ["c4", "d4", "c8"])
@pytest.mark.parametrize("kind", ["any", "half turn", "quarter turn", "blank"])
@torch.no_grad()
def test_maps_turn_with_the_image_ties_included(views, kind):
    model, images = shared(views, features_only=True), scenes(2, (64, 64) if kind == "quarter turn" else (50, 77))
    if kind != "any":
        images = (images + turn(images, 2)) * (kind != "blank")
    if kind == "quarter turn":
        images = images + turn(images)
    upright = model(images)
    assert [maps.shape for maps in upright] == [maps.shape for maps in plain_of(model)(images)]
    for quarters in (1, 2, 3):
        assert_close(model(turn(images, quarters)), [turn(maps, quarters) for maps in upright], atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_maps_are_the_upright_views_turned_back():
    model, images = routed(small_resnet(features_only=True), align="none"), scenes(3, (50, 77))
    assert_close(model(turn(images)), [turn(maps) for maps in plain_of(model)(images)], atol=1e-4, rtol=0)
    classifier = shared()
    assert_close(
        classifier.forward_features(turn(images)),
        turn(plain_of(classifier).forward_features(images)),
        atol=1e-4,
        rtol=0,
    )
    assert_close(classifier.forward_intermediates(turn(images))[0], classifier.forward_features(turn(images)))


@torch.no_grad()
def test_a_tilted_pick_sets_the_image_upright_and_fills_the_corners_of_its_maps():
    layers = [
        nn.Conv2d(3, 16, 3, 2, 1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, 2, 1),
        nn.ReLU(),
        nn.Conv2d(32, 32, 3, 2, 1),
        nn.ReLU(),
    ]

    class Echo(nn.Sequential):
        def forward(self, x):
            return {"features": super().forward(x), "image": x}

    model = routed(Echo(*layers).eval(), views="c8", cost=6)
    smooth = nn.functional.avg_pool2d(scenes(6, (104, 104)), 9, 1)
    for degrees in (45, 135, 270):
        images = rotate(smooth, degrees, InterpolationMode.BILINEAR)[..., 16:80, 16:80]
        assert orientation(model, images).degrees.tolist() == [degrees] * 6
        echo = model(images)["image"]
        assert_close(echo[..., :4, :4], images[..., :4, :4])
        assert (echo - images).abs().mean() < 0.03


def operations(model, images):
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(images)
    return counter.get_total_flops()


@pytest.mark.filterwarnings("ignore:The router finds")
@pytest.mark.parametrize("cost", [1.2, 1.5, 2, 4])
def test_the_dial_sets_the_arithmetic(cost):
    plain, images = small_resnet(), torch.randn(260, 3, 160, 160)
    model = calibrate(convert_model(copy.deepcopy(plain), Route(cost=cost)), images[:160])
    assert operations(model, images[160:]) / operations(plain, images[160:]) == pytest.approx(cost, rel=0.1)


def test_the_fit_is_ridge_regression_and_its_scores_are_held_out():
    samples, upright = torch.randn(50, 2, 4, 6) * torch.arange(1, 7), torch.randint(4, (50, 2))
    weight, held_out = fit._regress(samples, upright)
    spread = samples.std((0, 1, 2))
    root_penalty = torch.diag(spread + spread.mean() / 10) * (6 * 8) ** 0.5

    def ridge(rows):
        inputs, targets = samples[rows].flatten(0, 2), torch.eye(4)[upright[rows]].flatten()
        return torch.linalg.lstsq(torch.cat([inputs, root_penalty]), torch.cat([targets, torch.zeros(6)])).solution

    assert_close(weight, ridge(slice(None)))
    assert_close(held_out[:10], samples[:10] @ ridge(slice(10, None)))


def test_calibration_reports_and_changes_no_host_weight(caplog):
    model = convert_model(small_resnet(), Route()).train()
    before, parameters = copy.deepcopy(model.state_dict()), list(map(id, model.parameters()))
    assert "not fitted" in describe(model)
    with caplog.at_level(logging.INFO, "anyangle"):
        calibrate(model, [(images, None) for images in scenes(80).split(16)])
    assert "100% of held-out" in caplog.text
    assert "100% of held-out" in describe(model)
    assert "Invariant: exact under quarter turns" in describe(model)
    assert_close({key: model.state_dict()[key] for key in before}, before, atol=0, rtol=0)
    assert list(map(id, model.parameters())) == parameters
    assert all(module.training for module in model.modules())


def test_images_without_an_up_are_told_what_suits_them():
    with pytest.warns(UserWarning, match="no natural 'up'.*by='agreement'.*is the better choice"):
        routed(light=0.0)
    with pytest.warns(UserWarning, match="only 25%"):
        calibrate(convert_model(small_resnet(), Route()), torch.zeros(50, 3, 64, 64))


def test_calibration_stops_reading(monkeypatch):
    monkeypatch.setattr(fit, "MOST_IMAGES", 50)
    batches = iter(scenes(100).split(20))
    calibrate(convert_model(small_resnet(), Route()), batches)
    assert len(list(batches)) == 2


@pytest.mark.parametrize("was_calibrated", [False, True])
@pytest.mark.parametrize(
    ("batches", "message"),
    [
        (lambda: [scenes(10)], "got 10 images. A router needs 40"),
        (lambda: [scenes(50), scenes(1) * torch.nan], "Batch 1 holds NaN"),
        (lambda: [scenes(50) * 1e37], "NaN or overflow"),
        (lambda: [], "no images"),
    ],
)
def test_bad_batches_leave_the_model_as_it_was(was_calibrated, batches, message):
    model = routed(None, FRPC()) if was_calibrated else convert_model(small_resnet(), Route(), FRPC())
    with unchanged(model), pytest.raises(ValueError, match=message):
        calibrate(model, batches())


def test_running_before_calibration_names_calibrate():
    model = convert_model(small_resnet(), Route())
    for call in (model, model.forward_features, functools.partial(orientation, model)):
        with pytest.raises(RuntimeError, match=r"calibrate\(model, batches\)"):
            call(scenes(1))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Route(views="flip"), "no such set"),
        (lambda: Route(views="c4+scale:2"), "no such set"),
        (lambda: Route(by="entropy"), "Unknown by"),
        (lambda: Route(cost=1), "cost must be"),
        (lambda: Route(cost=float("nan")), "cost must be"),
        (lambda: Route(by="confidence", cost=2), "would be ignored"),
        (lambda: Route(align="host"), "Unknown align"),
        (lambda: convert_model(small_resnet(), Route(), FME()), "alternatives"),
        (lambda: convert_model(convert_model(small_resnet(), FME()), Route()), "alternatives"),
        (lambda: convert_model(small_resnet(features_only=True), Route(by="confidence")), "needs class scores"),
        (lambda: convert_model(timm.create_model("test_vit"), Route()), "by='confidence'"),
        (lambda: orientation(small_resnet(), scenes(1)), "needs a routed model"),
        (lambda: orientation(shared(), scenes(2) * torch.tensor([1, torch.nan]).view(2, 1, 1, 1)), r"Images \[1\]"),
        (lambda: calibrate(convert_model(small_resnet(), Route(cost=1.1)), scenes(50, (16, 16))), "Raise Route's cost"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


def test_fine_tuning_trains_on_the_upright_view_and_never_moves_the_router():
    model, images = routed(small_resnet(drop_rate=0.5), FRPC()), scenes(6)
    scores, plain = model._anyangle_router(Inputs([images], {})), convert_model(plain_of(model), FRPC())
    for each, batch in ((model, turn(images)), (plain, images)):
        each.drop_rate = 0.0
        each.train()(batch).square().sum().backward()
    assert_close(gradients(model), gradients(plain), atol=1e-3, rtol=1e-3)
    train_steps(convert_model(model, SDropout(0.5)), steps=3)
    model.reset_classifier(7)
    assert torch.equal(model._anyangle_router(Inputs([images], {})), scores)
    assert turn_error(model, images) < 1e-4
    fresh = small_resnet()
    fresh.reset_classifier(7)
    assert_close(restore_model(fresh, model.state_dict())(images), model(images))


@torch.no_grad()
def test_the_router_travels_in_the_checkpoint(tmp_path):
    model, images = shared(), torch.randn(12, 3, 64, 64)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    state = load_file(tmp_path / "model.safetensors")
    converted = convert_model(small_resnet(), Route())
    converted.load_state_dict(state)
    with torch.device("meta"):
        empty = timm.create_model("resnet18", channels=(8, 16, 24, 32), num_classes=5).eval()
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for each in (converted, restore_model(small_resnet(), state), restore_model(empty, state), *copies):
        assert torch.equal(each._anyangle_router(Inputs([images], {})), model._anyangle_router(Inputs([images], {})))
        assert_close(each(images), model(images))
    holder = nn.ModuleDict({"inner": convert_model(small_resnet(), Route())})
    holder.load_state_dict(nn.ModuleDict({"inner": model}).state_dict())
    assert_close(holder["inner"](images), model(images))
    assert plain_of(model).state_dict().keys() == small_resnet().state_dict().keys()
    assert Recipe.from_dict(Route("d4", cost=3).to_dict()) == Route("d4", cost=3)


def test_checkpoints_that_do_not_fit_change_nothing():
    state = shared().state_dict()
    partial = {key: value for key, value in state.items() if key != "anyangle_router.network.bn1.weight"}
    for model, load, message in [
        (convert_model(small_resnet(), Route(cost=3)), lambda model: model.load_state_dict(state), "cost is 2.0"),
        (convert_model(small_resnet(), Route()), lambda model: model.load_state_dict(partial), "tensors are missing"),
        (small_resnet(), lambda model: restore_model(model, partial), "tensors are missing"),
        (
            lively(timm.create_model("resnet18", channels=(8, 8, 8, 8))),
            lambda model: restore_model(model, state),
            "another network",
        ),
    ]:
        with unchanged(model), pytest.raises(RuntimeError, match=message):
            load(model)


@torch.no_grad()
def test_timm_saves_and_opens_a_routed_model(tmp_path):
    model, images = routed(lively(timm.create_model("resnet10t"))), turn(scenes(2))
    save_for_hf(model, tmp_path, safe_serialization=True)
    assert_close(timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()(images), model(images))
    sizes = [sum(each.nbytes for each in one.state_dict().values()) for one in (model, plain_of(model))]
    assert sizes[0] < 1.5 * sizes[1]
    extractor = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, features_only=True)
    assert "not fitted" in describe(extractor)


HOSTS = {
    "sequential": small_sequential,
    "efficientnet": lambda: lively(timm.create_model("test_efficientnet")),
    "convnext": lambda: timm.create_model("test_convnext").eval(),
    "unpooled head": lambda: timm.create_model("vgg11", mlp_ratio=0.01).eval(),
    "torchvision": lambda: lively(torchvision.models.shufflenet_v2_x0_5()),
}


@pytest.mark.filterwarnings("ignore:The router finds")
@pytest.mark.parametrize("name", HOSTS)
def test_other_hosts(name):
    model = calibrate(convert_model(HOSTS[name](), Route(cost=3)), scenes(40, (96, 96)))
    assert turn_error(model, scenes(3, (96, 120))) < 1e-4
    assert turn_error(model, torch.randn(3, 3, 96, 96)) < 1e-4


def test_confidence_serves_transformers_and_segmentation():
    vit = convert_model(timm.create_model("test_vit").eval(), Route(by="confidence"))
    assert turn_error(vit, torch.randn(3, 3, 160, 160)) < 1e-4
    segmenter, images = (
        convert_model(nn.Sequential(nn.Conv2d(3, 1, 3, padding=1)), Route(by="confidence")),
        scenes(3, (20, 31)),
    )
    assert_close(segmenter(turn(images)), turn(segmenter(images)))


def test_further_arguments_follow_their_images():
    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = small_sequential()

        def forward(self, x, shift=None):
            return self.body(x) if shift is None else self.body(x) + shift[:, None]

    model, shift = routed(Shifted().eval()), torch.arange(4.0)
    images = torch.stack([turn(image, -index) for index, image in enumerate(scenes(4))])
    assert_close(model(images, shift=shift), model(images) + shift[:, None])


@pytest.mark.filterwarnings("ignore:The router finds")
@torch.no_grad()
def test_half_precision_threads_compiling_nans_and_empty_batches():
    model, images = shared(light=0.0), torch.randn(24, 3, 64, 64)
    expected = model(images)
    assert turn_error(copy.deepcopy(model).bfloat16(), images.bfloat16()) < 0.02
    with torch.autocast("cpu", torch.bfloat16):
        assert turn_error(model, images) < 0.02
    with ThreadPoolExecutor(8) as pool:
        assert_close(torch.cat(list(pool.map(model, images.split(1)))), expected, atol=1e-4, rtol=0)
    assert_close(torch.compile(model, backend="eager")(images), expected)
    assert model(images[:0]).shape == (0, 5)
    images[3] = torch.nan
    assert model(images).isnan().any(1).tolist() == [index == 3 for index in range(24)]
