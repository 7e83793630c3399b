"""Half precision, compilers and waiting for the device. Each test also runs on the accelerator, if there is one."""

import copy

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import reference
from anyangle import FME, FRPC, RPC, FRPCConv2d, Route, SDropout, convert_model, frpc_conv2d
from anyangle._conv import functional
from anyangle._conv.dft import DftConv
from anyangle._conv.stacked import StackedConv
from anyangle.extend import count_operations
from support import gradients, small_resnet, turn_error

ACCELERATOR = torch.accelerator.current_accelerator(check_available=True)
DEVICES = ["cpu", *([ACCELERATOR.type] if ACCELERATOR else [])]
MIXES = {
    "fme": [FME()],
    "through": [FME(through="layer3")],
    "aligned": [FME(views="c8+scale:0.5", align="centre", reduce="mean")],
    "frpc": [FRPC()],
    "all": [FME(), RPC(), SDropout(0.3)],
}


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return request.param


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("size", "kind"), [(3, 1), (5, 1), (7, 1), (3, 2), (5, 3)])
@pytest.mark.parametrize("is_rectified", [False, True])
def test_the_dft_in_half_precision_errs_at_most_twice_as_much_as_stacked_filters(
    device, dtype, size, kind, is_rectified, monkeypatch
):
    monkeypatch.setattr(functional, "_faster_path", lambda *_: DftConv)
    images, weight = torch.randn(2, 64, 12, 12), torch.randn(32, 64, size, size) / (8 * size)
    images, kinds = images.relu() if is_rectified else images, [kind] * 32
    exact = reference.frpc(images.double(), weight.double(), None, kinds)
    images, weight = images.to(device, dtype), weight.to(device, dtype)
    ours, stacked = frpc_conv2d(images, weight, kinds=kinds), reference.frpc(images, weight, None, kinds)
    assert ours.dtype == dtype
    assert (ours.cpu() - exact).norm() < 2 * (stacked.cpu() - exact).norm()


@pytest.mark.parametrize(("channels", "operations"), [(64, 72), (128, 12)])
def test_half_precision_takes_the_dft_only_where_it_is_wide(channels, operations):
    weight = torch.randn(channels, channels, 3, 3, dtype=torch.bfloat16, device="meta")
    counts = [
        count_operations(frpc_conv2d, weight.new_empty(batch, channels, 3, 3), weight, rotate=1, flip=0)
        for batch in (1, 2)
    ]
    assert counts[1] - counts[0] == 2 * operations * channels**2


@pytest.mark.parametrize("mix", MIXES)
def test_float32_on_the_device_matches_float64_on_the_cpu(device, mix):
    exact, images = convert_model(small_resnet(), *MIXES[mix]), torch.randn(3, 3, 40, 33)
    model = copy.deepcopy(exact).to(device)
    outputs = model(images.to(device)), exact.double()(images.double())
    assert_close(*outputs, atol=1e-4, rtol=1e-4, check_device=False, check_dtype=False)
    for output in outputs:
        output.square().mean().backward()
    assert_close(gradients(model), gradients(exact), atol=1e-3, rtol=1e-3, check_device=False, check_dtype=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("recipes", [[FME(), FRPC()], [Route(by="confidence")]])
def test_half_precision_models_are_invariant(device, dtype, recipes):
    model, images = convert_model(small_resnet(), *recipes).to(device, dtype), torch.randn(2, 3, 40, 40)
    images = images.to(device, dtype)
    assert turn_error(model, images) <= 4 * torch.finfo(dtype).eps * model(images).abs().max()


class Uploads(TorchFunctionMode):
    """Notes the calls that bring values from the host to the meta device."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        output = func(*args, **(kwargs or {}))
        reads_host = any(isinstance(leaf, torch.Tensor) and leaf.is_cpu for leaf in tree_leaves((args, kwargs)))
        reads_host |= func in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
        if reads_host and isinstance(output, torch.Tensor) and output.is_meta:
            self.calls.append(func)
        return output


def with_function(place):
    weight = torch.randn(8, 3, 3, 3, device=place)
    return lambda images: frpc_conv2d(images, weight)


@pytest.mark.parametrize("mix", [*MIXES, "function"])
@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("place", ["meta", *(["cuda"] if "cuda" in DEVICES else [])])
def test_a_forward_pass_never_waits_for_the_device(mix, is_training, place):
    # Reading a value back fails on the meta device.
    if mix == "function":
        model = with_function(place)
    else:
        model = convert_model(small_resnet(), *MIXES[mix]).to(place).train(is_training)
    images = torch.randn(2, 3, 40, 33, device=place)
    with torch.set_grad_enabled(is_training):
        model(images)  # It uploads the tables.
        if place == "cuda":
            torch.cuda.set_sync_debug_mode("error")
        try:
            with Uploads() as uploads:
                model(images)
        finally:
            if place == "cuda":
                torch.cuda.set_sync_debug_mode("default")
    assert not uploads.calls


@pytest.mark.parametrize("path", [DftConv, StackedConv])
@pytest.mark.parametrize(("size", "groups"), [(3, 1), (5, 2)])
def test_each_path_compiles_whole(device, path, size, groups, monkeypatch):
    monkeypatch.setattr(functional, "_faster_path", lambda *_: path)
    torch.compiler.reset()
    layer = FRPCConv2d(4, 16, size, groups=groups, device=device)
    images = torch.randn(2, 4, 7, 8, device=device, requires_grad=True)
    outputs = layer(images), torch.compile(layer, backend="aot_eager", fullgraph=True)(images)
    assert_close(*outputs)
    assert_close(
        *(torch.autograd.grad(each.square().sum(), [images, layer.weight]) for each in outputs), atol=1e-4, rtol=0
    )


def count_compiles(model, device, is_training):
    torch.compiler.reset()
    graphs = []
    model = model.to(device).train(is_training)
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=True)
    with torch.set_grad_enabled(is_training):
        for batch in (2, 3, 5, 7, 17, 40):
            compiled(torch.randn(batch, 3, 40, 40, device=device))
    return len(graphs)


@pytest.mark.parametrize("is_training", [False, True])
def test_new_batch_sizes_compile_no_more_often_than_for_the_plain_model(device, is_training):
    def network():
        return small_resnet(layers=(1, 1, 1, 1))

    plain = count_compiles(network(), device, is_training)
    for recipe in (FME(), FRPC()):
        assert count_compiles(convert_model(network(), recipe), device, is_training) <= plain
