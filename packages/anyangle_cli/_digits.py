"""A few seconds of training through FRPC and split dropout, with an ordinary loop and loss."""

import math

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

from anyangle import FRPC, SDropout, convert_model

_HELD_OUT = 360
_SIDE = 14
_EPOCHS = 10
_BATCH = 48


def _network() -> nn.Module:
    def block(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    body = [*block(1, 16, 1), *block(16, 32, 2), *block(32, 32, 1), *block(32, 64, 2)]
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(64, 10))


def _turned_at_random(digits: Tensor) -> Tensor:
    angles = 2 * math.pi * torch.rand(len(digits))
    cos, sin, zero = angles.cos(), angles.sin(), torch.zeros_like(angles)
    turns = 1.15 * torch.stack([cos, -sin, zero, sin, cos, zero], dim=1).view(-1, 2, 3)  # With room for corners.
    grid = F.affine_grid(turns, [len(digits), 1, _SIDE, _SIDE], align_corners=False)
    return F.grid_sample(digits, grid, align_corners=False)


def train_on_digits() -> tuple[nn.Module, float, int]:
    """The model, its accuracy on held-out digits at random angles, and how many those are.

    The digits are those of Alpaydin and Kaynak, which scikit-learn ships.
    """
    torch.manual_seed(0)
    data = load_digits()
    digits, labels = torch.tensor(data.images[:, None] / 16, dtype=torch.float32), torch.tensor(data.target)
    held_out, shown = torch.randperm(len(digits)).tensor_split([_HELD_OUT])

    model = convert_model(_network(), FRPC(), SDropout())
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.02, _EPOCHS * math.ceil(len(shown) / _BATCH))
    for _ in range(_EPOCHS):
        for batch in shown[torch.randperm(len(shown))].split(_BATCH):
            optimiser.zero_grad()
            F.cross_entropy(model(_turned_at_random(digits[batch])), labels[batch]).backward()
            optimiser.step()
            schedule.step()

    with torch.no_grad():
        answers = model.eval()(_turned_at_random(digits[held_out])).argmax(1)
    return model, (answers == labels[held_out]).float().mean().item(), len(held_out)
