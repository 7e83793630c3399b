"""The registered backbones: their formula, their grid, their weights and what is frozen."""

import copy
import pickle

import pytest
import timm
import torch
import torch.nn.functional as F
from detectron2.modeling import Backbone, build_backbone
from detectron2.structures import ImageList
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import reference
from anyangle import FME, FRPC, Route, calibrate, convert_model, describe, revert_model
from anyangle._engine import run as running
from anyangle_detectron2 import convert_detector, timm_backbone
from small import FME_ON, FRPC_ON, config, detector, stock_config
from support import lively

NORMALISATION = {"pixel_mean": [123.675, 116.28, 103.53], "pixel_std": [58.395, 57.12, 57.375], "input_format": "RGB"}


def resnet(options=None, name="build_anyangle_resnet_backbone"):
    return build_backbone(stock_config(options={"MODEL.BACKBONE.NAME": name, **(options or {})})).eval()


def from_timm(name, **options):
    return timm_backbone(name, **{"pretrained": False, **NORMALISATION, **options})


NETWORKS = {
    "resnet": resnet,
    "stride in 3x3": lambda: resnet({"MODEL.RESNETS.STRIDE_IN_1X1": False}),
    "dilated": lambda: resnet({"MODEL.RESNETS.RES5_DILATION": 2}),
    "timm resnet": lambda: lively(from_timm("resnet18", channels=(8, 16, 24, 32), norm="BN")),
    "same padding": lambda: lively(from_timm("tf_mobilenetv3_small_minimal_100", norm="BN")),
    "patches": lambda: from_timm("test_convnext", ls_init_value=1.0).eval(),
}


@pytest.mark.parametrize("name", ["resnet", "timm resnet"])
@pytest.mark.parametrize(("views", "mirrors"), [("c4", (False,)), ("d4", (False, True))])
@torch.no_grad()
def test_is_the_papers_formula_and_equivariant_where_the_grid_is_symmetric(name, views, mirrors):
    plain, images = NETWORKS[name]().double(), torch.randn(2, 3, 65, 97).double()
    ours = convert_detector(copy.deepcopy(plain), FME(views))
    actual, turned = ours(images), ours(reference.turn(images))
    for level in plain.output_shape():
        assert_close(actual[level], reference.ensemble(lambda x, level=level: plain(x)[level], images, mirrors=mirrors))
        assert_close(turned[level], reference.turn(actual[level]))


RESNET = resnet().double()


@settings(max_examples=12)
@given(size=st.tuples(st.integers(20, 100), st.integers(20, 100)), reduce=st.sampled_from(["max", "mean"]))
@torch.no_grad()
def test_at_any_size_each_view_is_padded_onto_the_plain_grid(size, reduce):
    images = torch.randn(1, 3, *size).double()
    actual = convert_detector(copy.deepcopy(RESNET), FME(reduce=reduce))(images)
    below, right = ((1 - length) % 32 for length in size)
    for level, upright in RESNET(images).items():
        maps = []
        for quarters, padding in enumerate([(0, 0, 0, 0), (0, right, 0, 0), (0, right, 0, below), (0, 0, 0, below)]):
            back = reference.turn(RESNET(reference.turn(F.pad(images, padding), quarters))[level], -quarters)
            maps.append(back[..., : upright.shape[2], : upright.shape[3]])
        assert_close(actual[level], torch.stack(maps).amax(0) if reduce == "max" else torch.stack(maps).mean(0))


def test_frpc_calibrates_frozen_norms():
    backbone = resnet({FRPC_ON: True})
    before = copy.deepcopy(backbone.state_dict())
    calibrate(backbone, [torch.randn(4, 3, 64, 64)])
    changed = {key for key, value in backbone.state_dict().items() if not torch.equal(value, before[key])}
    assert {"res5.0.conv2.norm.running_var", "res5.2.conv3.norm.running_mean"} <= changed
    assert all(key.startswith("res5.") and "running" in key for key in changed)


def averaging(network):
    """Symmetric filters and no offsets, so that a blob stays where it is."""
    for name, layer in list(network.double().named_modules()):
        if isinstance(layer, nn.Conv2d):
            nn.init.constant_(layer.weight, 1 / layer.weight[0].numel())
            layer.bias = None
        elif isinstance(layer, nn.LayerNorm | nn.BatchNorm2d | nn.GroupNorm | nn.GELU):
            network.set_submodule(name, nn.Identity())
        elif isinstance(layer, nn.Linear):
            nn.init.zeros_(layer.weight), nn.init.zeros_(layer.bias)
    return network


def centre_of(maps):
    mass = maps[0, 0] / maps[0, 0].sum()
    return torch.stack([(mass.sum(1 - axis) * torch.arange(mass.shape[axis])).sum() for axis in (0, 1)])


def blob_errors(network, size, align, monkeypatch):
    """In cells, for every view at every level."""
    rows, columns = (torch.arange(length).double() - at for length, at in zip(size, (170, 213), strict=True))
    images = torch.exp(-(rows[:, None] ** 2 + columns**2) / 800).expand(1, 3, -1, -1)
    plain = {maps.shape[2:]: centre_of(maps) for maps in network(images).values()}
    errors = []

    def keep(*args, reverse=running.reverse_view):
        maps, seen = reverse(*args)
        errors.append((centre_of(maps) - plain[maps.shape[2:]]).abs().max().item())
        return maps, seen

    monkeypatch.setattr(running, "reverse_view", keep)
    convert_detector(network, FME("d4", align=align))(images)
    assert len(errors) == 8 * len(network.output_shape())
    return errors


@pytest.mark.parametrize("size", [(352, 416), (333, 401), (353, 430)])
@pytest.mark.parametrize("name", NETWORKS)
@torch.no_grad()
def test_a_blob_lands_where_the_plain_backbone_puts_it(name, size, monkeypatch):
    assert max(blob_errors(averaging(NETWORKS[name]()), size, "auto", monkeypatch)) < 0.25


@torch.no_grad()
def test_maps_of_a_network_that_does_not_pad_tile_the_image(monkeypatch):
    network, images = (
        averaging(from_timm("legacy_xception", out_features=["res2", "res3"])),
        torch.zeros(1, 3, 160, 192),
    )
    images[..., 60:80, 100:120] = 1
    for level, maps in network(images.double()).items():
        expected = torch.tensor([70.0, 110.0]).double() / network.output_shape()[level].stride - 0.5
        assert_close(centre_of(maps), expected, atol=0.1, rtol=0)
    assert max(blob_errors(network, (352, 416), "auto", monkeypatch)) < 0.25


@torch.no_grad()
def test_unaligned_views_miss_the_blob(monkeypatch):
    assert max(blob_errors(averaging(resnet()), (352, 416), "none", monkeypatch)) > 0.7


@pytest.mark.parametrize("size", [(352, 416), (333, 401)])
@torch.no_grad()
def test_a_blob_keeps_its_place_at_every_level_of_the_fpn(size):
    plain = averaging(resnet(name="build_anyangle_resnet_fpn_backbone"))
    image = torch.zeros(3, *size).double()
    image[:, 150:190, 190:230] = 1
    batch = ImageList.from_tensors([image], plain.size_divisibility).tensor
    ours = convert_detector(copy.deepcopy(plain), FME(reduce="mean"))(batch)
    assert list(ours) == ["p2", "p3", "p4", "p5", "p6"]
    for level, maps in plain(batch).items():
        assert_close(centre_of(ours[level]), centre_of(maps), atol=0.01, rtol=0)


@pytest.mark.parametrize("recipe", [FME(), FME("d4", "mean"), FME(through="res2"), FME(layers=["stem", "res3"])])
@pytest.mark.parametrize("padding", [(1, 0), (7, 18), (32, 64)])
@torch.no_grad()
def test_padding_reaches_only_the_cells_that_it_reaches_in_the_plain_backbone(recipe, padding):
    plain = resnet({"MODEL.RESNETS.OUT_FEATURES": ["res2", "res3"]}).double()
    for norm in plain.modules():
        if hasattr(norm, "running_mean"):
            norm.bias.fill_(0.3)  # Or a padded zero would stay one.
    ours, images = convert_detector(copy.deepcopy(plain), recipe), torch.randn(1, 3, 150, 172).double()
    padded = F.pad(images, (0, padding[1], 0, padding[0]))
    for level, shape in plain.output_shape().items():
        inner = (..., slice((150 - 64) // shape.stride), slice((172 - 64) // shape.stride))
        assert_close(plain(padded)[level][inner], plain(images)[level][inner])
        assert_close(ours(padded)[level][inner], ours(images)[level][inner])


@torch.no_grad()
def test_a_cut_in_detectron2s_resnet_ends_the_ensemble_there():
    plain, images = resnet().double(), torch.randn(1, 3, 65, 97).double()
    actual = convert_detector(copy.deepcopy(plain), FME(through="res3"))(images)
    merged = reference.ensemble(lambda x: plain(x)["res3"], images)
    assert_close(actual["res2"], reference.ensemble(lambda x: plain(x)["res2"], images))
    assert_close(actual["res4"], plain.res4(merged))


@pytest.mark.parametrize("kind", ["resnet", "timm"])
@pytest.mark.parametrize(
    ("name", "levels"),
    [
        ("build_anyangle_{}_backbone", "res2 res3 res4 res5"),
        ("build_anyangle_{}_fpn_backbone", "p2 p3 p4 p5 p6"),
        ("build_anyangle_retinanet_{}_fpn_backbone", "p2 p3 p4 p5 p6 p7"),
    ],
)
def test_registered_backbones_declare_their_maps_and_train_in_mixed_precision(kind, name, levels):
    options = {"MODEL.BACKBONE.NAME": name.format(kind), FME_ON: True, FRPC_ON: True}
    backbone = build_backbone(config(options=options) if kind == "timm" else stock_config(options=options))
    assert "align=host" in describe(backbone)
    assert "turned" in describe(backbone)
    assert "fpn" not in describe(backbone)
    with torch.autocast("cpu", torch.bfloat16):
        maps = pickle.loads(pickle.dumps(backbone))(torch.randn(2, 3, 128, 256))
        sum(each.float().square().mean() for each in backbone(torch.randn(2, 3, 64, 96)).values()).backward()
    assert list(maps) == levels.split()
    for level, shape in backbone.output_shape().items():
        assert maps[level].shape == (2, shape.channels, 128 // shape.stride, 256 // shape.stride)
    # DistributedDataParallel needs a gradient for each parameter that trains.
    assert all(each.grad.isfinite().all() for each in backbone.parameters() if each.requires_grad)


@pytest.mark.parametrize(
    ("name", "options", "divisibility"),
    [
        ("test_efficientnet", {}, 0),
        ("test_byobnet", {}, 0),
        ("test_nfnet", {}, 0),
        ("densenet121", {"block_config": (1, 1, 1, 1)}, 32),
        ("vgg11_bn", {}, 32),
        ("inception_v3", {}, 32),
        ("test_convnext", {}, 32),
        ("pvt_v2_b0", {}, 0),
        ("swin_tiny_patch4_window7_224", {"strict_img_size": False, "depths": (1, 1, 1, 1)}, 32),
        ("test_vit", {"dynamic_img_size": True, "out_features": ["res4"]}, 16),
    ],
)
def test_timm_families(name, options, divisibility):
    plain, images = from_timm(name, freeze_at=2, **options).eval(), torch.randn(1, 3, 224, 256)
    assert plain.size_divisibility == divisibility
    ours = convert_detector(copy.deepcopy(plain), FME())(images)
    for level, maps in plain(images).items():
        shape = plain.output_shape()[level]
        assert maps.shape == (1, shape.channels, 224 // shape.stride, 256 // shape.stride)
        assert ours[level].shape == maps.shape
        assert (ours[level] >= maps - 1e-4 * maps.abs().max()).all()
        assert (ours[level] > maps).any()
    assert {each.requires_grad for each in plain.parameters()} == {False, True}


@pytest.mark.parametrize(
    "normalisation",
    [NORMALISATION, {"pixel_mean": [103.53, 116.28, 123.675], "pixel_std": [1.0, 1.0, 1.0], "input_format": "BGR"}],
)
@torch.no_grad()
def test_pretrained_weights_see_their_own_normalisation(normalisation):
    backbone = timm_backbone("resnet18.a1_in1k", freeze_at=2, **normalisation).train()
    original = timm.create_model("resnet18.a1_in1k", pretrained=True, features_only=True).eval()
    rgb = torch.rand(1, 3, 64, 96) * 255

    def normalised(images, mean, std):
        return (images - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)

    given = rgb.flip(1) if normalisation["input_format"] == "BGR" else rgb
    actual = backbone(normalised(given, normalisation["pixel_mean"], normalisation["pixel_std"]))
    expected = original(normalised(rgb / 255, original.pretrained_cfg["mean"], original.pretrained_cfg["std"]))
    assert_close(list(actual.values()), expected[1:], atol=1e-3, rtol=1e-3)
    assert backbone.state_dict().keys() == original.state_dict().keys()


@pytest.mark.parametrize(
    ("freeze_at", "frozen"),
    [(0, ""), (1, "conv1 bn1"), (2, "conv1 bn1 layer1"), (4, "conv1 bn1 layer1 layer2 layer3")],
)
def test_freeze_at_holds_weights_and_statistics(freeze_at, frozen):
    backbone = from_timm("resnet18", channels=(8, 16, 24, 32), zero_init_last=False, norm="BN", freeze_at=freeze_at)
    convert_detector(backbone, FME()).train()
    before = copy.deepcopy(backbone.state_dict())
    sum(maps.square().mean() for maps in backbone(torch.randn(2, 3, 64, 64)).values()).backward()
    torch.optim.SGD(backbone.parameters(), lr=0.1).step()
    for key, value in backbone.state_dict().items():
        assert torch.equal(value, before[key]) == (key.partition(".")[0] in [*frozen.split(), "anyangle_record"]), key


@torch.no_grad()
def test_frozen_norms_keep_their_activation():
    trained = lively(from_timm("test_efficientnet", norm="BN"))
    frozen, images = from_timm("test_efficientnet").train(), torch.randn(2, 3, 64, 64)
    frozen.load_state_dict(trained.state_dict())
    assert_close(frozen(images), trained(images))
    assert any(isinstance(layer, nn.SyncBatchNorm) for layer in from_timm("test_efficientnet", norm="SyncBN").modules())


@torch.no_grad()
def test_a_converted_timm_name_gets_the_hosts_grid_and_reverts():
    named, plain, images = from_timm("resnet18_fme").eval(), from_timm("resnet18").eval(), torch.randn(1, 3, 64, 96)
    ours = convert_detector(copy.deepcopy(plain), FME())
    named.load_state_dict(ours.state_dict())
    assert_close(named(images), ours(images))
    assert_close(revert_model(ours)(images), plain(images))


def test_grey_and_multispectral_input():
    for channels, input_format in ((1, "L"), (5, "RGB")):
        options = {"pixel_mean": [100.0] * channels, "pixel_std": [50.0] * channels, "input_format": input_format}
        assert from_timm("test_resnet", **options)(torch.randn(1, channels, 64, 64))["res5"].shape[2:] == (2, 2)


@torch.no_grad()
def test_the_core_converts_a_whole_fpn_and_points_on_from_a_detector():
    plain, images = resnet(name="build_anyangle_resnet_fpn_backbone").double(), torch.randn(1, 3, 64, 96).double()
    unaligned = convert_model(copy.deepcopy(plain), FME(align="none"))
    assert_close(unaligned(images)["p3"], reference.ensemble(lambda x: plain(x)["p3"], images))
    assert "align=host" in describe(convert_model(plain, FME()))
    assert plain(images)["p3"].shape == unaligned(images)["p3"].shape
    with pytest.raises(ValueError, match=r"'backbone.bottom_up'.*convert_detector"):
        convert_model(detector(options={FME_ON: False}), FME(), FRPC())


def test_directions_are_refused_for_a_backbones_features():
    with pytest.raises(ValueError, match="only the backbone's features"):
        convert_detector(copy.deepcopy(RESNET), FME(directions={"vectors": [(0, 1)]}))


class Patches(Backbone):
    """Like the ViTDet of Detectron2's main branch, it works on patches and asks for no multiple."""

    def __init__(self, stride=16):
        super().__init__()
        self.patch_embed, self.mix = nn.Conv2d(3, 8, stride, stride), nn.Linear(8, 8)
        self._out_features, self._out_feature_channels = ["last_feat"], {"last_feat": 8}
        self._out_feature_strides = {"last_feat": stride}

    def forward(self, x):
        return {"last_feat": self.mix(self.patch_embed(x).permute(0, 2, 3, 1).cumsum(1)).permute(0, 3, 1, 2)}


class MergingPatches(Patches):
    """Like its Swin, it merges patches without a convolution, and `size_divisibility` raises."""

    def __init__(self):
        super().__init__(4)
        self._out_features.append("merged")
        self._out_feature_channels["merged"], self._out_feature_strides["merged"] = 32, 8

    @property
    def size_divisibility(self):
        return self._never_set

    def forward(self, x):
        outputs = super().forward(x)
        return outputs | {"merged": F.pixel_unshuffle(outputs["last_feat"], 2)}


@pytest.mark.parametrize("build", [Patches, MergingPatches])
@torch.no_grad()
def test_transformers_cells_tile_the_image_so_no_view_is_shifted(build):
    plain, images = build(), torch.randn(1, 3, 64, 96)
    ours = convert_detector(copy.deepcopy(plain), FME())
    for level, maps in ours(images).items():
        assert_close(maps, reference.ensemble(lambda x, level=level: plain(x)[level], images), atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_scaled_view_of_patches_is_not_cropped():
    network, sizes = convert_detector(Patches(), FME("scale:0.7")), []
    network.patch_embed.register_forward_pre_hook(lambda _, args: sizes.append(tuple(args[0].shape[2:])))
    assert network(torch.randn(1, 3, 64, 96))["last_feat"].shape[2:] == (4, 6)
    assert sizes == [(64, 96), (48, 64)]


@pytest.mark.parametrize("recipe", [FME(), Route()])
def test_the_core_refuses_a_whole_detector(recipe):
    for model in (detector(options={FME_ON: False}), nn.Sequential(resnet())):
        with pytest.raises(ValueError, match=r"whole detector.*convert_detector.*wrap_detector"):
            convert_model(model, recipe)
