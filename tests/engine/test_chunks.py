"""Large batches of views train in chunks on a CPU. That must change no output, gradient or statistic."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from anyangle import FME, FRPC, convert_model
from anyangle._engine import chunks
from anyangle._engine import run as running
from anyangle._engine.joint_norm import joint_batch_norm
from support import gradients, lively, small_sequential


@pytest.fixture
def norms(monkeypatch):
    """Small inputs stand for large ones. It lists the parts that each norm got."""
    seen = []
    monkeypatch.setattr(running, "MOST_STACKED_PIXELS", 5 * 40 * 40)
    monkeypatch.setattr(chunks, "MOST_JOINED_BYTES", 0)
    monkeypatch.setattr(
        chunks, "joint_batch_norm", lambda *args, **kwargs: seen.append(args[0]) or joint_batch_norm(*args, **kwargs)
    )
    return seen


@given(st.lists(st.integers(1, 3), min_size=2, max_size=4), st.booleans(), st.booleans())
def test_the_norm_of_parts_against_torchs_of_the_whole(rows, is_affine, is_training):
    def results(normalise):
        torch.manual_seed(0)
        norm = nn.BatchNorm2d(3, affine=is_affine).double()
        leaves = [torch.randn(sum(rows), 3, 2, 3).double().add_(5).requires_grad_(), *norm.parameters()]
        for parameter in leaves[1:]:
            nn.init.normal_(parameter)
        output = normalise(leaves[0], norm.running_mean, norm.running_var, norm.weight, norm.bias, is_training, 0.3)
        loss = (output.sin() * torch.randn_like(output)).sum()
        first = torch.autograd.grad(loss, leaves, retain_graph=True)
        penalty = sum(each.square().sum() for each in torch.autograd.grad(loss, leaves, create_graph=True))
        return output, norm.state_dict(), first, torch.autograd.grad(penalty, leaves)

    assert_close(
        results(lambda maps, *rest: torch.cat(joint_batch_norm(maps.split(rows), *rest))), results(F.batch_norm)
    )


def checkpointed():
    model = timm.create_model("resnet18", channels=(16, 16, 16, 16))
    model.set_grad_checkpointing()
    return model


HOSTS = {
    "timm": lambda: timm.create_model("resnet18", channels=(16, 16, 16, 16)),
    "checkpointed": checkpointed,
    "features": lambda: timm.create_model("resnet18", channels=(16, 16, 16, 16), features_only=True),
    "gates": lambda: timm.create_model("test_efficientnet"),
    "torchvision": lambda: torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1]),
    "sequential": small_sequential,
}


def step(model, images):
    torch.manual_seed(0)
    images = images.clone().requires_grad_()
    outputs = model.train()(images)
    sum(each.sin().sum() for each in (outputs if isinstance(outputs, list) else [outputs])).backward()
    return outputs, images.grad, gradients(model), model.state_dict()


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("size", [(40, 40), (40, 48)])
def test_a_step_in_chunks_equals_one_without(host, size, norms, monkeypatch):
    model = convert_model(lively(HOSTS[host]()), FME(), *[FRPC()] * (host == "timm")).double()
    images = torch.randn(3, 3, *size).double()
    model(images)
    actual = step(copy.deepcopy(model), images)
    assert bool(norms) == (host != "checkpointed")
    assert all(len(parts) > 1 for parts in norms)
    monkeypatch.setattr(chunks, "suit", lambda *_: False)
    assert_close(actual, step(model, images))


def test_a_hook_gets_a_whole_map_and_its_gradient(norms):
    model, maps = convert_model(small_sequential(), FME()).train(), []
    model[1].register_forward_hook(lambda _, args, __: maps.append(args[0]))
    logits = model(torch.randn(3, 3, 40, 40))
    assert torch.autograd.grad(logits.square().sum(), maps[-1])[0].abs().sum() > 0


class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, maps):
        ctx.save_for_backward(maps)
        return maps**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


def changed_through_a_view(maps):
    maps[:, :1].mul_(2)
    return F.relu(maps)


@pytest.mark.parametrize(
    "other",
    [
        Cubed.apply,
        changed_through_a_view,
        lambda maps: F.silu(maps) + maps.mean(0) + maps,
        lambda maps: checkpoint(lambda each: F.silu(each) * each, maps, use_reentrant=False),
        lambda maps: checkpoint(F.silu, maps, use_reentrant=True),
    ],
)
def test_other_code_meets_the_whole_batch(other):
    def results(prepare):
        torch.manual_seed(0)
        images = torch.randn(5, 2, 3, 3, requires_grad=True)
        maps = prepare(images)
        maps.add_(prepare(images.cos()))
        output = other(maps)
        output.sin().sum().backward()
        return output, images.grad

    assert_close(results(lambda images: chunks.in_chunks(images, 2)), results(torch.clone))
