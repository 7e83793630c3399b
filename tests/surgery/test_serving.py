"""Converted models where they are served and inspected: exporters, hooks, threads and odd batches."""

import copy
from concurrent.futures import ThreadPoolExecutor

import onnxruntime
import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close

import reference
from anyangle import RPC, Directions, FeatureEnsemble, FRPCConv2d, convert_model, revert_model
from reference import turn
from support import METHODS, converted, scenes

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

OTHERS = {
    "aligned": lambda: converted("fme", features_only=True, out_indices=(0, 1)),
    "tilted": lambda: FeatureEnsemble(nn.Conv2d(3, 2, 3), "c3+scale:0.5"),
    "wide": lambda: nn.Sequential(nn.Conv2d(3, 64, 8, 8), FRPCConv2d(64, 256, 3), FRPCConv2d(256, 16, 5, groups=16)),
    "tokens": lambda: timm.create_model("test_vit_fme", depth=1, img_size=48),
    "vectors": lambda: FeatureEnsemble(nn.Conv2d(3, 2, 3), directions=Directions(vectors=[(0, 1)])),
}
EXPORTABLE = [*(method for method in METHODS if method != "route"), *OTHERS]
DYNAMIC_BATCH = ({0: torch.export.Dim.DYNAMIC},)


@pytest.mark.parametrize("method", EXPORTABLE)
@torch.no_grad()
def test_export_and_onnx_take_any_batch(method):
    model = OTHERS[method]().eval() if method in OTHERS else converted(method)
    size = {"tokens": (48, 48), "wide": (56, 64)}.get(method, (40, 33))
    example = torch.randn(2, 3, *size)
    program = torch.export.export(model, (example,), dynamic_shapes=DYNAMIC_BATCH)
    session = onnxruntime.InferenceSession(torch.onnx.export(program, verbose=False).model_proto.SerializeToString())
    for batch in (1, 5):
        images = torch.randn(batch, 3, *size)
        expected = model(images)
        outputs = [torch.from_numpy(each) for each in session.run(None, {session.get_inputs()[0].name: images.numpy()})]
        for actual in (program.module()(images), outputs if method == "aligned" else outputs[0]):
            assert_close(actual, expected, atol=1e-4, rtol=0)


def grad_cam(model, images):
    maps = []
    with model.global_pool.register_forward_pre_hook(lambda _, args: maps.append(args[0])):
        logits = model(images)
    (grad,) = torch.autograd.grad(logits[:, 0].sum(), maps)
    return (grad.mean((2, 3), keepdim=True) * maps[0]).sum(1)


@pytest.mark.parametrize("size", [(64, 64), (64, 96)])
def test_grad_cam_at_the_pools_input_turns_with_the_image(size):
    model, images = converted("fme"), torch.randn(2, 3, *size)
    plain = revert_model(copy.deepcopy(model))
    merged = reference.ensemble(plain.forward_features, images)
    expected = torch.einsum("c,ncyx->nyx", plain.fc.weight[0], merged) / merged[0, 0].numel()
    assert_close(grad_cam(model, images), expected)
    assert_close(grad_cam(model, turn(images)), turn(expected))


@pytest.mark.parametrize("method", METHODS)
def test_hooks_fire_once_and_see_the_image_itself_first(method):
    model, images, outputs, grads = converted(method), scenes(2), [], []
    model.layer1.register_forward_hook(lambda _, args, output: outputs.append(output))
    model.layer2.register_full_backward_hook(lambda _, inputs, given: grads.append(given[0]))
    model(images).sum().backward()
    assert len(outputs) == len(grads) == 1
    assert len(outputs[0]) == len(grads[0]) == (8 if method in ("fme", "through") else 2)
    revert_model(model)(images)
    assert_close(outputs[0][:2], outputs[1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", METHODS)
def test_eight_threads_share_a_model(method):
    model = converted(method) if method != "route" else convert_model(converted(method), RPC())
    inputs = [scenes(1 + index % 3, (40 + index, 48)) for index in range(24)]
    for mode in (torch.no_grad, torch.enable_grad):
        run = mode()(model.__call__)
        with ThreadPoolExecutor(8) as pool:
            assert_close(list(pool.map(run, inputs)), list(map(run, inputs)))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("place", ["layer2.0.conv1", "layer4.0.conv2", "fc"])
def test_an_exception_leaves_the_model_usable(method, place):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, images = converted(method), scenes(2)
    expected = model(images)
    with model.get_submodule(place).register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(images)
    assert not torch._C._len_torch_function_stack()
    assert torch.equal(model(images), expected)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("is_training", [False, True])
def test_an_empty_batch(method, is_training):
    model = converted(method).train(is_training)
    output = model(torch.randn(0, 3, 40, 33))
    assert output.shape == (0, 5)
    output.sum().backward()
    assert not model.conv1.weight.grad.any()
    with torch.no_grad():
        assert model(torch.randn(0, 3, 40, 33)).shape == (0, 5)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_nan_stays_in_its_own_image(method, mode):
    model, images = converted(method), scenes(3, (200, 200))  # So large that the views run one by one.
    with mode():
        expected = model(images)
        images[1, 0, 5, 5] = torch.nan
        output = model(images)
    assert output[1].isnan().all()
    assert_close(output[::2], expected[::2], atol=1e-4, rtol=0)
