"""Small hosts and assertions that several suites share."""

import contextlib

import timm
import torch
import torch.nn.functional as F
from torch import nn

import anyangle_timm  # noqa: F401
from anyangle import FME, FRPC, Route, SDropout, calibrate, convert_model
from reference import turn

METHODS = {"fme": FME(), "through": FME(through="layer3"), "frpc": FRPC(), "dropout": SDropout(0.3), "route": Route()}


def lively(model, channels=3, size=64):
    """A model in eval mode whose output depends on its input, which fresh zeroed norms would prevent."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 and name.endswith(("weight", "gamma")):
                parameter.uniform_(0.5, 1.0)
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = 1.0
        model.train()(torch.randn(4, channels, size, size))
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = 0.1
    return model.eval()


def small_resnet(**options):
    return lively(timm.create_model("resnet18", channels=(8, 16, 24, 32), num_classes=5, **options))


def small_sequential():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.Conv2d(8, 16, 3, 2, 1),
        nn.BatchNorm2d(16),
        nn.ReLU(inplace=True),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(0.25),
        nn.Linear(16, 5),
    ).eval()


def scenes(count, size=(64, 64), light=3.0):
    """Noise that is lit from above, so that it has an "up"."""
    fall = torch.linspace(1, -1, size[0])[:, None] * (1 + torch.rand(count, 1, 1, 1) / 4)
    return torch.randn(count, 3, *size) * 0.5 + light * fall


def converted(method, **options):
    """A small ResNet with one of `METHODS`, ready to run."""
    model = convert_model(small_resnet(layers=(1, 1, 1, 1), **options), METHODS[method])
    return calibrate(model, scenes(60, (48, 48)).split(20)) if method == "route" else model


def train_steps(model, steps=2, size=(40, 40), **optimiser_options):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01, **optimiser_options)
    model.train()
    for _ in range(steps):
        logits = model(torch.randn(4, 3, *size))
        optimiser.zero_grad()
        F.cross_entropy(logits, torch.arange(4)).backward()
        optimiser.step()
    return model.eval()


@torch.no_grad()
def turn_error(model, images):
    """The largest change of the output over the quarter turns."""
    upright = model(images)
    return max((model(turn(images, quarters)) - upright).abs().max().item() for quarters in (1, 2, 3))


def snapshot(model):
    state = {key: value.tolist() for key, value in model.state_dict().items()}
    modules = [(name, type(module), sorted(vars(module))) for name, module in model.named_modules()]
    return state, modules, repr(model), getattr(model, "drop_rate", None), getattr(model, "pretrained_cfg", None)


@contextlib.contextmanager
def unchanged(model):
    before = snapshot(model)
    yield
    assert snapshot(model) == before


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}
