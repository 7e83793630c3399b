"""Pooled layers under `torch.compile` on a CPU, where they are operators with fused kernels."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import reference
from anyangle import FRPCConv2d, frpc_conv2d
from anyangle._conv import functional, fused, operators, pooled
from anyangle._conv.dft import DftConv


@pytest.fixture
def compiling(monkeypatch, compiler):
    torch.compiler.reset()
    monkeypatch.setattr(fused, "compiled", compiler)
    monkeypatch.setattr(fused, "_kernel", functools.cache(fused._kernel.__wrapped__))


def assert_like_the_reference(layer, compiled, images, atol=1e-4):
    images = images.requires_grad_()
    options = {"stride": layer.stride, "padding": layer.padding}
    expected = reference.frpc(images, layer.weight, layer.bias, layer.anyangle_kinds.tolist(), **options)
    outputs, direction = (compiled(images), expected), torch.randn_like(expected)
    assert_close(*outputs, atol=atol, rtol=0)
    grads = (torch.autograd.grad(each, [images, layer.weight], direction) for each in outputs)
    assert_close(*grads, atol=10 * atol, rtol=0)


@settings(max_examples=40)
@given(
    data=st.data(),
    size=st.sampled_from([3, 5]),
    groups=st.integers(1, 3),
    stride=st.tuples(st.integers(1, 2), st.integers(1, 3)),
    dilation=st.integers(1, 2),
    padding=st.integers(0, 2),
    tile=st.sampled_from([1, 1 << 22]),
    needs=st.sampled_from([(True, True), (True, False), (False, True)]),
)
def test_the_operators_match_stacked_filters(data, size, groups, stride, dilation, padding, tile, needs):
    kinds = data.draw(st.lists(st.integers(0, 3), min_size=3 * groups, max_size=3 * groups))
    images = torch.randn(2, 2 * groups, 11, 13, dtype=torch.float64, requires_grad=needs[0])
    weight = torch.randn(3 * groups, 2, size, size, dtype=torch.float64, requires_grad=needs[1])
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(operators, "suits", lambda *_: True)
        patch.setattr(functional, "_faster_path", lambda *_: DftConv)
        patch.setattr(pooled, "_CPU_TILE", tile)
        outputs = (
            frpc_conv2d(images, weight, kinds=kinds, **options),
            reference.frpc(images, weight, None, kinds, **options),
        )
        assert_close(*outputs)
        inputs = [each for each in (images, weight) if each.requires_grad]
        assert_close(*(torch.autograd.grad(each.square().sum(), inputs) for each in outputs))


def test_one_compilation_of_the_kernels_serves_every_size(compiling):
    layer = FRPCConv2d(32, 16, 3, padding=1, rotate=1, flip=0)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_like_the_reference(layer, compiled, torch.randn(2, 32, 6, 7))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_like_the_reference(layer, compiled, torch.randn(5, 32, 9, 4))
    assert fused._kernel.cache_info().currsize == 5


def test_a_machine_without_a_compiler(compiling, monkeypatch):
    def no_compiler(*_):
        raise RuntimeError("No working C++ compiler found")

    layer = FRPCConv2d(32, 16, 3, rotate=1, flip=0)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=no_compiler))
    assert_like_the_reference(layer, compiled, torch.randn(2, 32, 6, 7))


@torch.no_grad()
def test_kept_weights_follow_a_write_that_leaves_no_trace():
    torch.compiler.reset()
    layer, images = FRPCConv2d(64, 128, 3), torch.randn(1, 64, 5, 6)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    compiled(images)
    assert layer.weight in operators._KEPT
    layer.weight.data.normal_()
    assert_close(compiled(images), layer(images), atol=1e-4, rtol=0)


@pytest.mark.parametrize("is_strict", [False, True])
def test_an_export_holds_no_operator_of_ours(is_strict):
    program = torch.export.export(
        FRPCConv2d(32, 16, 3, rotate=1, flip=0), (torch.randn(1, 32, 5, 5),), strict=is_strict
    )
    code = program.graph_module.print_readable(print_output=False)
    assert "ops.aten.conv2d" in code
    assert "ops.anyangle" not in code
