"""A batch's padding lies at the bottom and right, and has to lie there in every view."""

import torch
from torch import Tensor

from anyangle._tensors import Pair


def corners_of(masks: Tensor) -> Tensor:
    """The row and column (batch, 2) at which each image starts, from masks (batch, 1, height, width)."""
    is_image = masks[:, 0] != 0
    return torch.stack([is_image.any(axis).int().argmax(1) for axis in (2, 1)], 1)


def rolled(maps: Tensor, pixels: Tensor, image_size: Pair) -> Tensor:
    """Move each image's maps up and left by its own number of pixels (batch, 2). What leaves comes in again."""
    for axis in (0, 1):
        cells = maps.shape[2 + axis]
        shifts = (pixels[:, axis] * cells / image_size[axis]).round().long()
        places = (torch.arange(cells, device=maps.device) + shifts[:, None]) % cells
        maps = maps.gather(2 + axis, places[:, None].unsqueeze(3 - axis).expand_as(maps))
    return maps
