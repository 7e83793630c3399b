"""Random changes to training images."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from PIL import Image
from timm.data import rand_augment_transform
from torch import Tensor

from anyangle.extend import IGNORED
from anyangle_cli._training.settings import Transform


def turned_at_random(images: Tensor, transform: Transform) -> Tensor:
    """The paper's transforms: A is a quarter turn, B any angle, and C any angle and a scale from 0.5 to 1.5."""
    return images if transform == "none" else warped(images, *_drawn(len(images), transform))


def turned_with_labels(images: Tensor, labels: Tensor, transform: Transform) -> tuple[Tensor, Tensor]:
    """A mask turns with its image. Each pixel takes its nearest label, and the blank corners are ignored."""
    if labels.ndim == 1 or transform == "none":
        return turned_at_random(images, transform), labels
    angles, scales = _drawn(len(images), transform)
    masks = warped((labels - IGNORED)[:, None].float(), angles, scales, mode="nearest")
    return warped(images, angles, scales), masks[:, 0].long() + IGNORED


def _drawn(count: int, transform: Transform) -> tuple[Tensor, Tensor]:
    angles = torch.randint(4, (count,)) * (math.pi / 2) if transform == "A" else torch.rand(count) * math.tau
    return angles, 0.5 + torch.rand(count) if transform == "C" else torch.ones(count)


def warped(
    images: Tensor, angles: Tensor, scales: Tensor, offsets: Tensor | float = 0.0, mode: str = "bilinear"
) -> Tensor:
    """Turn each image anticlockwise, in radians, and magnify it. What no pixel reaches is zero.

    Args:
        scales: One value for each image, or two: across and down.
        offsets: Added to the places that are sampled, as `grid_sample` has them.
    """
    cos, sin, zero = angles.cos(), angles.sin(), torch.zeros_like(angles)
    aspect = images.shape[2] / images.shape[3]
    matrices = torch.stack([cos, -sin * aspect, zero, sin / aspect, cos, zero], dim=1).view(-1, 2, 3)
    matrices[:, :, :2] /= scales.view(len(images), 1, -1)
    places = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images, places + offsets, mode, align_corners=False)


def rand_augment(magnitude: int) -> Callable[[Image.Image], Image.Image]:
    """Two of timm's RandAugment operations on each image, at a magnitude from 1 to 10."""
    return rand_augment_transform(f"rand-m{magnitude}-n2-inc1", {})
