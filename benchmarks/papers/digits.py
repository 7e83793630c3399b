"""MNIST-rot, and the random changes to its digits in training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from anyangle_cli._training.augment import warped
from anyangle_cli._training.batches import Batch


@dataclass(frozen=True)
class Digits:
    """With `stretch` or `bend`, each digit also gets a new angle."""

    images: Tensor
    labels: Tensor
    stretch: float = 0.0
    """Each axis gets a scale from 1 ± this."""
    bend: float = 0.0
    """The deviation, in pixels, of random shifts at 5×5 points, between which the digit bends smoothly."""

    def __len__(self) -> int:
        return len(self.labels)

    def load(self, indices: Sequence[int]) -> Batch:
        images = self.images[list(indices)]
        return self._changed(images) if self.stretch or self.bend else images, self.labels[list(indices)]

    def _changed(self, images: Tensor) -> Tensor:
        count, side = len(images), images.shape[3]
        angles, scales = torch.rand(count) * math.tau, 1 + self.stretch * (2 * torch.rand(count, 2) - 1)
        shifts = F.interpolate(torch.randn(count, 2, 5, 5), side, mode="bicubic", align_corners=True)
        bends = shifts.permute(0, 2, 3, 1) * (2 * self.bend / side)
        bent = warped(images, torch.zeros(count), torch.ones(count), bends, "bicubic")
        # MNIST places each digit by its centre of mass, so a bend must not move that.
        drift = _centres_of_mass(bent) - _centres_of_mass(images)
        return warped(bent, angles, scales, drift[:, None, None], "bicubic")


def rotated_mnist(file: Path, count: int, centred: bool = False) -> tuple[Tensor, Tensor]:
    """A fixed random choice from all of MNIST's digits, each turned once by a uniform angle.

    MNIST's centres of mass lie about half a pixel below and right of the middle, so after a turn they hint at its
    angle. `centred` moves each to the middle, within the same interpolation.
    """
    with np.load(file) as mnist:
        digits, labels = (torch.from_numpy(np.concatenate([mnist[f"{x}_train"], mnist[f"{x}_test"]])) for x in "xy")
    generator = torch.Generator().manual_seed(0)
    chosen = torch.randperm(len(labels), generator=generator)[:count]
    angles = torch.rand(count, generator=generator) * math.tau
    images = digits[chosen, None] / 255
    offsets = _centres_of_mass(images)[:, None, None] if centred else 0.0
    return warped(images, angles, torch.ones(count), offsets), labels[chosen].long()


def _centres_of_mass(images: Tensor) -> Tensor:
    """Across and down, from −1 to 1."""
    side = images.shape[3]
    places = (2 * torch.arange(side) + 1) / side - 1
    return torch.stack([images.sum((1, axis)) @ places for axis in (2, 3)], 1) / images.sum((1, 2, 3))[:, None]
