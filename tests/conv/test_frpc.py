import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from timm.layers import Conv2dSame, StdConv2d, pad_same
from torch import nn
from torch.testing import assert_close

import reference
from anyangle import FRPC, RPC, FRPCConv2d, convert_model, frpc_conv2d
from anyangle._conv import functional, pooled
from anyangle._conv.dft import DftConv
from anyangle._conv.stacked import StackedConv

PATHS = [DftConv, StackedConv]


@pytest.fixture(params=PATHS)
def each_path(request, monkeypatch):
    monkeypatch.setattr(functional, "_faster_path", lambda *_: request.param)


def assert_same_with_gradients(actual, expected, inputs):
    assert_close(actual, expected)
    direction = torch.randn_like(expected)
    assert_close(torch.autograd.grad(actual, inputs, direction), torch.autograd.grad(expected, inputs, direction))


@pytest.mark.parametrize("size", [3, 5, 7, 9])
def test_two_steps_of_the_reference_are_a_quarter_turn(size):
    weight = torch.randn(2, 2, size, size)
    assert torch.equal(reference.turn_45(reference.turn_45(weight)), reference.turn(weight))


pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))


@pytest.mark.parametrize("path", PATHS)
@given(
    data=st.data(),
    size=st.sampled_from([3, 5, 7]),
    groups=st.integers(1, 4),
    widths=st.tuples(st.integers(1, 4), st.integers(1, 5)),
    stride=pairs,
    dilation=pairs,
    padding=st.tuples(st.integers(0, 2), st.integers(0, 2)),
    has_bias=st.booleans(),
    tile=st.sampled_from([1, 5000, 1 << 22]),
)
def test_function_matches_stacked_filters(path, data, size, groups, widths, stride, dilation, padding, has_bias, tile):
    filters = groups * widths[1]
    kinds = data.draw(st.lists(st.integers(0, 3), min_size=filters, max_size=filters))
    shape = [step * (size - 1) + data.draw(st.integers(1, 9)) for step in dilation]
    batch = data.draw(st.integers(1, 3))
    images = torch.randn(batch, groups * widths[0], *shape, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(filters, widths[0], size, size, dtype=torch.float64, requires_grad=True)
    bias = torch.randn(filters, dtype=torch.float64, requires_grad=True) if has_bias else None
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(functional, "_faster_path", lambda *_: path)
        patch.setattr(pooled, "_CPU_TILE", tile)
        actual = frpc_conv2d(images, weight, bias, kinds=kinds, **options)
        expected = reference.frpc(images, weight, bias, kinds, **options)
        assert_same_with_gradients(actual, expected, [images, weight, bias][: 2 + has_bias])
        with torch.no_grad():
            assert_close(frpc_conv2d(images, weight, bias, kinds=kinds, **options), expected)
        # In float32, the filters are packed and the terms come from depthwise filters.
        narrow = [each.detach().float().requires_grad_() for each in (images, weight, bias)[: 2 + has_bias]]
        actual, direction = frpc_conv2d(*narrow, kinds=kinds, **options), torch.randn_like(expected)
        expected = reference.frpc(images, weight, bias, kinds, **options)
        assert_close(actual, expected.float(), atol=1e-4, rtol=0)
        grads = torch.autograd.grad(expected, [images, weight], direction)
        assert_close(
            torch.autograd.grad(actual, narrow[:2], direction.float()), grads, atol=1e-4, rtol=0, check_dtype=False
        )


@given(
    groups=st.sampled_from([1, 2, 8]),
    per_group=st.sampled_from([1, 3, 8]),
    fractions=st.sampled_from([(0.25, 0.25), (0.5, 0), (1, 0), (0, 1), (0.3, 0.7)]),
    mode=st.sampled_from(["zeros", "reflect", "replicate", "circular"]),
    padding=st.sampled_from([1, (2, 1), "same", "valid"]),
    dilation=st.integers(1, 2),
    select=st.sampled_from(["isotropic", "random"]),
)
def test_layer_matches_stacked_filters(groups, per_group, fractions, mode, padding, dilation, select):
    layer = FRPCConv2d(
        2 * groups, groups * per_group, 3, 1, padding, dilation, groups, padding_mode=mode, dtype=torch.float64,
        rotate=fractions[0], flip=fractions[1], select=select,
    )  # fmt: skip
    images = torch.randn(2, 2 * groups, 8, 7, dtype=torch.float64, requires_grad=True)
    above, left = {1: (1, 1), (2, 1): (2, 1), "same": (dilation, dilation), "valid": (0, 0)}[padding]
    padded = F.pad(images, (left, left, above, above), mode="constant" if mode == "zeros" else mode)
    expected = reference.frpc(padded, layer.weight, layer.bias, layer.anyangle_kinds, dilation=dilation, groups=groups)
    assert_same_with_gradients(layer(images), expected, [images, layer.weight, layer.bias])


def test_wide_layers_take_the_dft_path_and_match_in_float32(monkeypatch):
    monkeypatch.setattr(StackedConv, "bank", None)
    layer = FRPCConv2d(256, 256, 3, padding=1, rotate=1, flip=0)
    images = torch.randn(9, 256, 14, 14)
    expected = reference.frpc(images, layer.weight, layer.bias, [1] * 256, padding=1)
    assert_close(layer(images), expected, atol=2e-5, rtol=0)


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("kind", [1, 2, 3])
@pytest.mark.parametrize(("level", "is_flat_filter"), [(0.0, False), (1.5, False), (None, True)])
def test_ties_give_a_valid_subgradient(kind, level, is_flat_filter):
    images = torch.randn(1, 2, 3, 3) if level is None else torch.full((1, 2, 3, 3), level)
    weight = torch.ones(1, 2, 3, 3) if is_flat_filter else torch.randn(1, 2, 3, 3)
    images.requires_grad_(), weight.requires_grad_()
    actual = torch.cat(torch.autograd.grad(frpc_conv2d(images, weight, kinds=[kind]).sum(), [images, weight]))

    # Every variant ties here, so each variant's own gradient is valid, and we expect one of them.
    responses = reference.stacked_responses(images, weight, [kind]).flatten()
    assert_close(responses, responses[0].expand(8))
    valid = [torch.cat(torch.autograd.grad(one, [images, weight], retain_graph=True)) for one in responses]
    assert any(torch.allclose(actual, gradient, atol=1e-5) for gradient in valid)


@pytest.mark.usefixtures("each_path")
def test_second_derivatives():
    images = torch.randn(1, 2, 4, 5, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(4, 2, 3, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x, w: frpc_conv2d(x, w, kinds=[1, 2, 3, 0]), [images, weight])


@pytest.mark.usefixtures("each_path")
def test_shapes_and_layouts_follow_a_plain_convolution():
    layer = FRPCConv2d(4, 8, 3, padding=1)
    images = torch.randn(2, 4, 6, 5)
    assert layer(images).is_contiguous()
    assert layer(images.to(memory_format=torch.channels_last)).is_contiguous(memory_format=torch.channels_last)
    assert_close(layer(images[0]), layer(images)[0])
    empty = layer(images[:0])
    assert empty.shape == (0, 8, 6, 5)
    empty.sum().backward()
    assert not layer.weight.grad.any()
    assert_close(layer(images).relu_(), layer(images).relu())


@pytest.mark.usefixtures("each_path")
def test_a_nan_stays_in_its_image():
    images = torch.randn(2, 4, 5, 5)
    images[0, 0, 2, 2] = torch.nan
    output = FRPCConv2d(4, 8, 3)(images)
    assert output[0].isnan().all()
    assert output[1].isfinite().all()


@pytest.mark.usefixtures("each_path")
def test_bfloat16_autocast_is_as_accurate_as_stacked_filters():
    layer, images = FRPCConv2d(32, 32, 3, rotate=0.5), torch.randn(2, 32, 9, 9)
    exact = reference.frpc(images, layer.weight, layer.bias, layer.anyangle_kinds)
    with torch.autocast("cpu", torch.bfloat16):
        output = layer(images)
        stacked = reference.frpc(images, layer.weight, layer.bias.bfloat16(), layer.anyangle_kinds)
    assert output.dtype == torch.bfloat16
    assert (output - exact).norm() < 2 * (stacked - exact).norm()
    output.sum().backward()
    assert layer.weight.grad.dtype == torch.float32
    assert layer.weight.grad.isfinite().all()


def test_writes_to_the_weights_show_at_once():
    layer, images = FRPCConv2d(32, 32, 3, bias=False, rotate=1, flip=0).eval(), torch.randn(1, 32, 5, 5)
    layer(images).sum().backward()
    for change in (lambda: layer.weight.data.mul_(2), torch.optim.AdamW(layer.parameters(), fused=True).step):
        with torch.no_grad():
            layer(images)
            change()
            assert_close(layer(images), reference.frpc(images, layer.weight, None, [1] * 32))


class ConvNormAct(nn.Conv2d):
    """Holds what follows it, and a second filter, as Detectron2's and anti-aliased layers do."""

    def forward(self, x):
        blurred = F.conv2d(x, torch.full((self.in_channels, 1, 1, 1), 0.5), groups=self.in_channels)
        return -F.conv2d(input=blurred, weight=self.weight, bias=self.bias, padding=1).tanh()


def test_subclasses_keep_their_own_forward():
    images = torch.randn(2, 4, 8, 7)
    same, standardised, holder = (
        convert_model(layer, FRPC()) for layer in (Conv2dSame(4, 8, 3, 2), StdConv2d(4, 8, 3), ConvNormAct(4, 8, 3))
    )
    padded = pad_same(images, (3, 3), (2, 2))
    assert_close(same(images), reference.frpc(padded, same.weight, same.bias, same.anyangle_kinds, stride=2))
    variance, mean = torch.var_mean(standardised.weight, (1, 2, 3), correction=0, keepdim=True)
    weight = (standardised.weight - mean) / (variance + standardised.eps).sqrt()
    assert_close(standardised(images), reference.frpc(images, weight, None, standardised.anyangle_kinds, padding=1))
    pooled_first = reference.frpc(images / 2, holder.weight, holder.bias, holder.anyangle_kinds, padding=1)
    assert_close(holder(images), -pooled_first.tanh())


def test_a_subclass_that_never_convolves_is_refused():
    class Unfolding(nn.Conv2d):
        def forward(self, x):
            return self.weight.flatten(1) @ F.unfold(x, 3)

    with pytest.raises(RuntimeError, match="never called conv2d"):
        convert_model(Unfolding(2, 4, 3), FRPC())(torch.randn(1, 2, 5, 5))


@pytest.mark.parametrize(("channels", "groups"), [(64, 1), (64, 4), (64, 16), (64, 32), (64, 64)])
def test_fractions_are_met(channels, groups):
    kinds = FRPCConv2d(channels, channels, 3, groups=groups).anyangle_kinds
    assert kinds.bincount().tolist() == [32, 16, 8, 8]


def test_isotropic_selection_takes_the_filters_that_change_least():
    conv = nn.Conv2d(3, 32, 5)
    conv.weight.data *= torch.rand(32, 1, 1, 1) * 100
    weight, expected = conv.weight.detach(), torch.zeros(32, dtype=torch.uint8)
    for kind, count in ((1, 8), (2, 4), (3, 4)):
        change = sum((variant - weight).square().sum((1, 2, 3)) for variant in reference.variants(weight, kind))
        change = change / weight.square().sum((1, 2, 3))
        expected[change.masked_fill(expected > 0, torch.inf).argsort()[:count]] = kind
    assert torch.equal(convert_model(conv, FRPC()).anyangle_kinds, expected)


def test_random_selection_follows_its_seed_alone():
    conv = nn.Conv2d(2, 32, 3)
    state = torch.get_rng_state()
    first, again, other = (
        convert_model(copy.deepcopy(conv), RPC(select="random", seed=seed)).anyangle_kinds for seed in (1, 1, 2)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)


def test_full_rotate_pooling_is_equivariant():
    layer, images = FRPCConv2d(3, 4, 5, padding=2, rotate=1, flip=0), torch.randn(1, 3, 7, 9)
    assert_close(layer(reference.turn(images)), reference.turn(layer(images)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: frpc_conv2d(x, w[..., :2, :2]), "2×2"),
        (lambda x, w: frpc_conv2d(x, w[..., :1]), "3×1"),
        (lambda x, w: frpc_conv2d(x[0, 0], w), r"4 dimensions.*\(5, 5\)"),
        (lambda x, w: frpc_conv2d(x[:, :1], w), "takes 2 channels"),
        (lambda x, w: frpc_conv2d(x[..., :2], w), "smaller than a kernel"),
        (lambda x, w: frpc_conv2d(x.double(), w), "float64"),
        (lambda x, w: frpc_conv2d(x, w, kinds=[1]), "1 entries"),
        (lambda x, w: frpc_conv2d(x, w, kinds=[1, 2, 3, 4]), r"not \[4\]"),
        (lambda x, w: frpc_conv2d(x, w, rotate=0.8), "sum past 1"),
        (lambda x, w: frpc_conv2d(x, w, padding="full"), "'same', 'valid'"),
        (lambda x, w: frpc_conv2d(x, w, padding="same", stride=2), "stride"),
        (lambda x, w: FRPCConv2d(2, 4, 1), "1×1"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(torch.randn(1, 2, 5, 5), torch.randn(4, 2, 3, 3))
