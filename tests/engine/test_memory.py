"""What the methods hold in memory, counted in bytes, and what is kept between calls."""

import copy
import pickle

import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close

import reference
from anyangle import FME, FRPCConv2d, convert_model, revert_model
from anyangle._conv.parts import Layer
from anyangle._engine import run as running
from benchmarks.speed.measure import Bench, inference
from support import gradients, small_resnet


def saved_bytes(layer, images):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = layer(images)
    return sum(storages.values()), output


@pytest.mark.parametrize(("rotate", "flip"), [(1, 0), (0.25, 0.25)])
@pytest.mark.parametrize("groups", [1, 64])
def test_a_layer_keeps_what_a_plain_one_does_and_a_byte_for_each_pooled_output(rotate, flip, groups):
    images = torch.randn(2, 64, 9, 11, requires_grad=True)
    plain, _ = saved_bytes(nn.Conv2d(64, 64, 3, padding=1, groups=groups), images)
    ours, output = saved_bytes(FRPCConv2d(64, 64, 3, padding=1, groups=groups, rotate=rotate, flip=flip), images)
    kinds = 64
    assert ours == plain + output.numel() * (rotate + flip) + kinds


def peak_bytes(model, images):
    return Bench(torch.device("cpu"), torch.float32, seconds=0).peak_bytes(inference(model, images))


def test_checkpointing_reaches_the_stem_and_changes_no_gradient():
    def network(*recipes):
        torch.manual_seed(0)
        model = timm.create_model("resnet50", channels=(64, 16, 16, 16), num_classes=5)
        return convert_model(model, *recipes) if recipes else model

    images, checkpointed, whole = torch.randn(2, 3, 64, 64), network(FME()), network(FME())
    checkpointed.set_grad_checkpointing()
    (kept, output), (_, expected) = saved_bytes(checkpointed, images), saved_bytes(whole, images)
    blocks = [block for stage in (whole.layer1, whole.layer2, whole.layer3, whole.layer4) for block in stage]
    inputs = []
    for block in blocks:
        block.register_forward_pre_hook(lambda _, args: inputs.append(args[0].nbytes))
    whole(images)
    assert kept < 1.02 * (sum(inputs) + 4 * images.nbytes)
    output.square().sum().backward()
    expected.square().sum().backward()
    assert_close(gradients(checkpointed), gradients(whole))


@pytest.mark.parametrize("views", ["c4", "c16"])
@pytest.mark.parametrize("size", [(12, 3, 96, 96), (1, 3, 256, 320)])
def test_inference_takes_little_more_memory_than_the_plain_model(views, size, monkeypatch):
    monkeypatch.setattr(running, "MOST_STACKED_PIXELS", 2 * 96 * 96)  # So that small inputs stand for large ones.
    # Narrow late stages, so that maps outweigh weights, as they do on large inputs.
    plain, images = timm.create_model("resnet18", channels=(64, 32, 32, 32)).eval(), torch.randn(size)
    assert peak_bytes(convert_model(copy.deepcopy(plain), FME(views)), images) < 1.3 * peak_bytes(plain, images)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@torch.no_grad()
def test_chunks_of_a_batch_give_the_same_maps(layout, monkeypatch):
    model, images = convert_model(small_resnet(features_only=True), FME()), torch.randn(7, 3, 40, 52)
    images = images.contiguous(memory_format=layout)
    whole = model(images)
    monkeypatch.setattr(running, "MOST_STACKED_PIXELS", 3 * 40 * 52)
    assert_close(model(images), whole, atol=1e-4, rtol=1e-4, check_stride=True)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_transformed_weights_are_kept_until_anything_changes(layout, monkeypatch):
    made, banks = [], Layer.banks
    monkeypatch.setattr(Layer, "banks", lambda *args: made.append(1) or banks(*args))
    layer, images = FRPCConv2d(5, 9, 3, bias=False).to(memory_format=layout), torch.randn(2, 5, 6, 7)
    size = len(pickle.dumps(layer))
    changes = [
        lambda: None,
        lambda: layer.weight.data[3, 1, 0, 2].add_(1),
        lambda: layer.weight.data.copy_(layer.weight.flip(0)),
        lambda: layer.anyangle_kinds.copy_(layer.anyangle_kinds.roll(1)),
        lambda: setattr(layer, "stride", (2, 2)),
    ]
    for count, change in enumerate(changes, 1):
        change()
        expected = reference.frpc(images, layer.weight.detach(), None, layer.anyangle_kinds, stride=layer.stride)
        for mode in (torch.inference_mode, torch.no_grad):
            with mode():
                assert_close(layer(images), expected)
        assert len(made) == count
    assert len(pickle.dumps(layer)) < 1.1 * size
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert layer(images).dtype == torch.bfloat16


@torch.no_grad()
def test_an_ensemble_packs_its_filters_anew_in_each_call(monkeypatch):
    monkeypatch.setattr(running, "MOST_STACKED_PIXELS", 1)
    model, images = convert_model(small_resnet(), FME()), torch.randn(3, 3, 40, 52)
    for _ in range(2):
        plain = revert_model(copy.deepcopy(model))
        assert_close(
            model.forward_features(images), reference.ensemble(plain.forward_features, images), atol=1e-4, rtol=0
        )
        model.layer2[0].conv1.weight.data.neg_()
