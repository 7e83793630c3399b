"""`FME` on hosts: where the ensemble ends, and that the rest of the host runs as it did."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.testing import assert_close

import reference
from anyangle import FME, convert_model, describe
from reference import turn
from support import gradients, lively, small_resnet, small_sequential, turn_error, unchanged

SHAPES = [(2, 3, 48, 48), (2, 3, 37, 50)]


def resnet_parts(model):
    activation = model.act1 if hasattr(model, "act1") else model.relu
    stem = nn.Sequential(model.conv1, model.bn1, activation, model.maxpool)
    return [stem, model.layer1, model.layer2, model.layer3, model.layer4]


def resnet_head(model, maps):
    return model.fc(maps.mean((2, 3)))


@pytest.fixture(params=["timm", "torchvision"])
def resnet(request):
    model = small_resnet() if request.param == "timm" else lively(torchvision.models.resnet18(num_classes=5))
    return model.double()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("through", "parts"), [(None, 5), ("layer4", 5), ("layer3", 4), ("maxpool", 1)])
@pytest.mark.parametrize("reduce", ["max", "mean"])
def test_through_matches_the_formula(resnet, shape, through, parts, reduce):
    plain, images = copy.deepcopy(resnet), torch.randn(shape).double()
    front, rest = nn.Sequential(*resnet_parts(plain)[:parts]), nn.Sequential(*resnet_parts(plain)[parts:])
    expected = resnet_head(plain, rest(reference.ensemble(front, images, reduce)))
    actual = convert_model(resnet, FME(through=through, reduce=reduce))(images)
    assert_close(actual, expected)
    actual.square().sum().backward()
    expected.square().sum().backward()
    assert_close(gradients(resnet), gradients(plain))
    assert ("Invariant" in describe(resnet)) == (parts == 5)


@pytest.mark.parametrize("shape", SHAPES)
def test_layers_match_the_formula(resnet, shape):
    plain, images = copy.deepcopy(resnet), torch.randn(shape).double()
    maps = nn.Sequential(*resnet_parts(plain)[:3])(images)
    for stage in (plain.layer3, *plain.layer4):
        maps = reference.ensemble(stage, maps)
    convert_model(resnet, FME(layers=["layer3", "layer4.*"]))
    assert_close(resnet(images), resnet_head(plain, maps))
    assert "Not invariant" in describe(resnet)


def test_a_cut_inside_a_block_also_merges_its_shortcut():
    model, images = small_resnet(), torch.randn(2, 3, 37, 50)
    plain = copy.deepcopy(model)
    stem, block = resnet_parts(plain)[0], plain.layer1[0]
    shortcut = reference.ensemble(stem, images)
    branch = reference.ensemble(nn.Sequential(stem, block.conv1, block.bn1), images)
    maps = (block.bn2(block.conv2(branch.relu())) + block.downsample(shortcut)).relu()
    expected = resnet_head(plain, nn.Sequential(plain.layer1[1], *resnet_parts(plain)[2:])(maps))
    assert_close(convert_model(model, FME(through="layer1.0.bn1"))(images), expected)


def test_the_rest_of_the_network_trains_on_the_true_batch():
    model, sizes = convert_model(small_resnet(), FME(through="layer3")).train(), []
    for norm in (model.layer3[0].bn1, model.layer4[0].bn1):
        norm.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    model(torch.randn(3, 3, 64, 64))
    assert sizes == [12, 3]


@pytest.mark.parametrize(
    "name",
    "alexnet vgg11 squeezenet1_1 densenet121 googlenet shufflenet_v2_x0_5 mobilenet_v2 mobilenet_v3_small "  # noqa: SIM905
    "efficientnet_b0 regnet_y_400mf convnext_tiny swin_t".split(),
)
def test_torchvision_classifiers(name):
    options = {"init_weights": False} if name == "googlenet" else {}
    model, images = lively(torchvision.models.get_model(name, **options)).double(), torch.randn(2, 3, 67, 96).double()
    before = turn_error(model, images)
    assert turn_error(convert_model(model, FME()), images) < min(1e-9, before / 50)
    output = model.train()(images)
    assert all(logits.shape == (2, 1000) for logits in (output if isinstance(output, tuple) else [output]))


def test_a_segmentation_model_is_ensembled_whole():
    model = lively(torchvision.models.get_model("lraspp_mobilenet_v3_large", weights_backbone=None))
    images = torch.randn(1, 3, 40, 57)
    expected = reference.ensemble(lambda x: model(x)["out"], images, "mean")
    assert_close(convert_model(model, FME())(images)["out"], expected, atol=1e-4, rtol=0)


class Own(nn.Module):
    """Registered out of order, with functions between its layers, a skip, and a second argument."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8 + 4 + 1, 3)
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.second = nn.Conv2d(4, 8, 3)
        self.first = nn.Conv2d(3, 4, 3)
        self.calls = 0

    def forward(self, images, extra=None):
        count = images.size(0)
        self.calls += 1
        early = F.relu(self.first(images), inplace=True)
        late = F.max_pool2d(F.relu(self.second(early)), 2)
        extra = images.new_zeros(count, 1) if extra is None else extra
        return self.fc(torch.cat([self.pool(late).view(count, -1), early.mean((2, 3)), extra], dim=1))


@pytest.mark.parametrize("shape", [(2, 3, 13, 13), (2, 3, 13, 18)])
def test_a_users_own_module(shape):
    plain, images, extra = Own(), torch.randn(shape), torch.randn(2, 1)
    model = convert_model(copy.deepcopy(plain), FME())
    early = reference.ensemble(lambda x: plain.first(x).relu(), images)
    late = reference.ensemble(lambda x: F.max_pool2d(plain.second(plain.first(x).relu()).relu(), 2), images)
    expected = plain.fc(torch.cat([late.mean((2, 3)), early.mean((2, 3)), extra], dim=1))
    assert_close(model(images=images, extra=extra), expected)
    assert model.calls == 1
    assert turn_error(model, images) < 1e-6


class LeNet(nn.Module):
    def __init__(self, heads=1):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(3, 4, 5), nn.Conv2d(4, 6, 5)
        self.hidden = nn.ModuleList(nn.Linear(6 * 25, 12) for _ in range(heads))
        self.out = nn.Linear(12, 3)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv2(F.max_pool2d(F.relu(self.conv1(x)), 2))), 2).view(-1, 6 * 25)
        return self.out(sum(F.relu(layer(x)) for layer in self.hidden))


class PoolsByFunction(nn.Module):
    def __init__(self, **stages):
        super().__init__()
        self.names = list(stages)
        for name, stage in stages.items():
            self.add_module(name, stage)
        self.fc = nn.Linear(8, 3)

    def forward(self, x):
        for name in self.names:
            x = getattr(self, name)(x)
        return self.fc(x.mean((2, 3)))


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool, self.fc = nn.AdaptiveAvgPool2d(1), nn.Linear(8, 8)

    def forward(self, x):
        return x * self.fc(self.pool(x).flatten(1)).sigmoid()[:, :, None, None]


@pytest.mark.parametrize(
    "build",
    [
        small_sequential,
        LeNet,
        lambda: LeNet(heads=2),
        lambda: nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.Flatten(), nn.Linear(256, 9), nn.ReLU(), nn.Linear(9, 3)),
        lambda: PoolsByFunction(features=nn.Sequential(nn.Conv2d(3, 8, 3), Gate(), nn.MaxPool2d(4))),
        lambda: nn.Sequential(small_resnet(), nn.ReLU(), nn.Linear(5, 2)),
        lambda: nn.Sequential(lively(timm.create_model("test_convnext", num_classes=0)), nn.Linear(64, 2)),
    ],
)
def test_other_shapes_of_module(build):
    model, images = build().eval(), torch.randn(2, 3, 32, 32)
    before = turn_error(model, images)
    assert turn_error(convert_model(model, FME()), images) < min(1e-5, before / 50)
    model.train()(images).sum().backward()
    assert all(gradient is not None for gradient in gradients(model).values())


def test_an_unclear_end_takes_the_whole_model_unless_the_user_names_one():
    plain = PoolsByFunction(stem=nn.Conv2d(3, 8, 3), body=nn.Conv2d(8, 8, 3), gate=Gate())
    images = torch.randn(1, 3, 9, 12)
    expected = torch.stack([plain(turn(images, quarters)) for quarters in range(4)]).mean(0)
    assert_close(convert_model(copy.deepcopy(plain), FME())(images), expected)
    maps = reference.ensemble(nn.Sequential(plain.stem, plain.body, plain.gate), images)
    assert_close(convert_model(plain, FME(through="gate"))(images), plain.fc(maps.mean((2, 3))))
    assert "Invariant:" in describe(plain)


def test_what_only_a_run_can_show():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.spare = nn.Conv2d(3, 3, 3), nn.Conv2d(3, 3, 3), nn.Conv2d(3, 3, 3)
            self.pool, self.squash = nn.AdaptiveAvgPool2d(1), nn.Tanh()

        def forward(self, x):
            early = self.a(self.a(x))
            return self.squash((self.pool(early) + self.pool(self.b(early))).flatten(1))

    assert turn_error(convert_model(Twice(), FME()), torch.randn(1, 3, 12, 17)) < 1e-6
    for through, message in [
        ("a", "more than once"),
        ("spare", "never called 'spare'"),
        ("squash", r"no spatial map.*\(4, 3\)"),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=message):
            convert_model(Twice(), FME(through=through))(torch.randn(1, 3, 12, 12))


@pytest.mark.parametrize("recipe", [FME(), FME(through="layer3"), FME(layers="layer3")])
def test_an_input_of_the_wrong_rank(recipe):
    model = convert_model(small_resnet(), recipe)
    with unchanged(model), pytest.raises(ValueError, match=r"4 dimensions.*\(3, 32, 32\)|expected 4D"):
        model(torch.randn(3, 32, 32))
    assert model(torch.randn(0, 3, 32, 32)).shape == (0, 5)


def test_a_users_layer_inside_a_timm_model_may_view_its_map():
    class Viewing(nn.Module):
        def forward(self, x):
            return x.view(len(x), -1).softmax(1).view_as(x)

    model = small_resnet()
    model.layer3.append(Viewing())
    assert turn_error(convert_model(model, FME()), torch.randn(2, 3, 40, 56)) < 1e-5


@pytest.mark.parametrize(
    ("recipe", "promise"),
    [
        (FME(), "under quarter turns,"),
        (FME(views="d4"), "quarter turns and mirrors"),
        (FME(views="c6"), "under half turns,"),
        (FME(views="c3"), "Not invariant"),
        (FME(align="host"), "at sizes"),
    ],
)
def test_describe_promises_what_the_views_give(recipe, promise):
    model, images = convert_model(small_resnet(), recipe), torch.randn(1, 3, 65, 97)
    assert promise in describe(model)
    assert torch.allclose(model(turn(images, 2)), model(images), atol=1e-5) == (promise != "Not invariant")
