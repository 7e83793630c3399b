"""One timm family of each kind. `python -m tools.families` checks them all."""

import copy

import pytest
import timm
import torch
from timm.layers import AttentionPool2d
from timm.utils import reparameterize_model
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torch.testing import assert_close

import reference
from anyangle import FME, FRPC, RPC, FRPCConv2d, Route, convert_model, restore_model, revert_model
from reference import turn
from support import lively, turn_error, unchanged
from tools import families

KINDS = {
    "convolutional": "test_resnet",
    "pools with a function": "repvit_m0_9",
    "channels-last": "test_mambaout",
    "tokens": "test_vit",
    "tokens of two sizes": "crossvit_tiny_240",
    "only class tokens": "pit_ti_distilled_224",
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_sweep_passes(kind):
    _, _, *outcomes = families.row("", KINDS[kind]).values()
    assert set(outcomes) <= {"yes", "none"}
    assert outcomes[0] == "yes"
    assert not families.disagreements(KINDS[kind])


def test_the_sweep_fails_a_model_that_is_not_converted(monkeypatch):
    monkeypatch.setattr(
        families.Member, "create", lambda self, _, **options: timm.create_model(self.name, **options).eval()
    )
    outcomes = families.row("", "test_resnet")
    assert all("failed" in outcomes[check] for check in ("invariant", "`features_only`", "intermediates", "`_frpc`"))


def test_every_model_has_an_fme_name_and_only_those_with_filters_the_others():
    assert all(timm.is_model(f"{name}_fme") for names in families.families().values() for name in names)
    for name, has_filters in [
        ("vit_tiny_patch16_224", False),
        ("crossvit_9_240", False),
        ("crossvit_9_dagger_240", True),
    ]:
        assert timm.is_model(f"{name}_rpc") == timm.is_model(f"{name}_frpc") == has_filters


@pytest.mark.parametrize("size", [(48, 48), (32, 80), (47, 96)])
@pytest.mark.parametrize("reduce", ["max", "mean"])
@pytest.mark.parametrize("prefix", [0, 1, 5])
@torch.no_grad()
def test_patch_tokens_turn_back_on_their_grid_and_prefix_tokens_stay(size, reduce, prefix):
    options = {"class_token": prefix > 0, "reg_tokens": max(0, prefix - 1), "global_pool": "token" if prefix else "map"}
    plain = timm.create_model("test_vit", depth=2, dynamic_img_size=True, dynamic_img_pad=True, **options).eval()
    model, images = convert_model(copy.deepcopy(plain), FME(reduce=reduce)), torch.randn(2, 3, *size)

    def cells(view):
        return plain.forward_features(view)[:, prefix:].mT.unflatten(2, (-(-view.shape[2] // 16), -1))

    firsts = torch.stack([plain.forward_features(turn(images, quarters))[:, :prefix] for quarters in range(4)])
    maps = reference.ensemble(cells, images, reduce)
    expected = torch.cat([firsts.amax(0) if reduce == "max" else firsts.mean(0), maps.flatten(2).mT], 1)
    assert_close(model.forward_features(images), expected)
    assert turn_error(model, images) < 1e-5
    if prefix:
        last, ((patches, _),) = model.forward_intermediates(images, 1, True, norm=True, output_fmt="NLC")
        assert_close((last, patches), (expected, expected[:, prefix:]))


@pytest.mark.parametrize("size", [(96, 96), (64, 96)])
@torch.no_grad()
def test_channels_last_maps_turn_on_their_own_axes(size):
    # At 96 px the first stage is 24×24×24, so its shape does not show its layout.
    options = {"embed_dim": 24, "depths": (1, 1, 1, 1), "window_size": 3, "strict_img_size": False}
    plain = timm.create_model("swin_tiny_patch4_window7_224", **options).eval()
    model, images = convert_model(copy.deepcopy(plain), FME()), torch.randn(2, 3, *size)
    last = reference.ensemble(lambda view: plain.forward_features(view).permute(0, 3, 1, 2), images).permute(0, 2, 3, 1)
    first = reference.ensemble(lambda view: plain.forward_intermediates(view, [0])[1][0], images)
    assert_close(model.forward_features(images), last)
    assert_close(model.forward_intermediates(images, [0]), (last, [first]))
    assert_close(model.forward_intermediates(images, [0], intermediates_only=True), [first])


def with_attention_pool(model):
    model.head = AttentionPool2d(model.num_features, 2, num_heads=2)


def with_flat_head(model):
    model.head = nn.Sequential(nn.Flatten(), nn.Linear(4 * model.num_features, 5))
    model.global_pool = ""


@pytest.mark.parametrize("change_head", [with_attention_pool, with_flat_head])
@torch.no_grad()
def test_a_head_that_reads_positions_joins_the_ensemble(change_head):
    model, images = timm.create_model("test_byobnet"), torch.randn(2, 3, 64, 64)
    change_head(model)
    model.head.register_forward_pre_hook(lambda _, args, kwargs: (args, {}), with_kwargs=True)
    convert_model(lively(model), FME())
    assert turn_error(model, images) < 1e-5
    assert_close(model.forward_head(model.forward_features(images)), model(images))


@pytest.mark.parametrize(
    ("name", "options", "recipe", "message"),
    [
        ("test_vit", {"patch_drop_rate": 0.75}, FME(), "patch_drop_rate=0"),
        ("test_vit", {"img_size": (64, 96), "dynamic_img_size": False}, FME(), "only 64×96"),
        ("test_vit", {}, FME(through="blocks.1"), "only at the end"),
        ("swin_tiny_patch4_window7_224", {}, FME(layers="layers.1"), "only at the end"),
        ("test_vit", {}, FRPC(), "no eligible layer"),
    ],
)
def test_refusals(name, options, recipe, message):
    with pytest.raises(ValueError, match=message):
        convert_model(families.skeleton(name, **options), recipe)


@pytest.mark.parametrize("name", ["repvit_m0_9", "mobileone_s0", "repghostnet_050"])
@torch.no_grad()
def test_reparameterising_keeps_the_outputs_or_refuses(name):
    images = torch.randn(2, 3, 64, 64)
    plain = families.enliven(timm.create_model(name), images)
    for recipe in (FME(), Route(by="confidence")):
        model = convert_model(copy.deepcopy(plain), recipe)
        assert_close(reparameterize_model(model)(images), model(images), atol=1e-4, rtol=1e-4)
    model = convert_model(plain, RPC())
    with pytest.raises(RuntimeError, match="Reparameterise the model first"):
        reparameterize_model(model)
    assert_close(reparameterize_model(revert_model(model))(images), model(images), atol=1e-4, rtol=1e-4)


def test_a_layer_with_two_names_is_restored():
    def network():
        conv = nn.Conv2d(4, 4, 3)
        return nn.Sequential(conv, nn.ReLU(), conv)

    model, images = convert_model(network(), RPC()), torch.randn(1, 4, 7, 7)
    for target in (network(), convert_model(network(), FRPC())):
        assert_close(restore_model(target, model.state_dict())(images), model(images))


@torch.no_grad()
def test_fusing_a_norm_keeps_the_outputs_or_refuses():
    conv, norm, images = FRPCConv2d(3, 8, 3).eval(), lively(nn.BatchNorm2d(8), channels=8), torch.randn(2, 3, 9, 9)
    norm.weight[conv.anyangle_kinds == 0] *= -1
    assert_close(fuse_conv_bn_eval(conv, norm)(images), norm(conv(images)))
    norm.weight.neg_()
    with unchanged(conv), pytest.raises(RuntimeError, match="negative scales"):
        fuse_conv_bn_eval(conv, norm)
