"""Where the tiles lie. Tiles that start at the top left would move when the image turns."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

type Read = Callable[[slice, slice], Tensor]
"""Gives these rows and columns of the images (batch, channels, height, width)."""


@dataclass(frozen=True)
class Tiles:
    size: int = 512
    overlap: float = 0.25

    def __post_init__(self) -> None:
        if isinstance(self.size, bool) or not isinstance(self.size, int) or self.size < 2:
            raise ValueError(f"size must be a whole number of pixels from 2 up, not {self.size!r}.")
        if not isinstance(self.overlap, Real) or not 0 <= self.overlap <= 0.9:
            raise ValueError(f"overlap must be a fraction of the tile from 0 to 0.9, not {self.overlap!r}.")

    def starts(self, length: int) -> list[int]:
        """Along one axis, the same from either end. On an axis that is shorter than a tile, they are negative."""
        slack = length - self.size
        if slack <= 0:
            return sorted({slack // 2, -(-slack // 2)})
        count = math.ceil(slack / max(1, int(self.size * (1 - self.overlap)))) + 1
        count += slack % 2 and count % 2  # A middle tile would start half way through a pixel.
        first = [(2 * place * slack + count - 1) // (2 * (count - 1)) for place in range((count + 1) // 2)]
        return sorted({*first, *(slack - start for start in first)})

    def span(self, start: int, length: int) -> slice:
        """The pixels of the image that a tile covers."""
        return slice(max(start, 0), min(start + self.size, length))

    def filled(self, pixels: Tensor, top: int, left: int) -> Tensor:
        """A whole tile from the pixels that it covers. Beyond its edge, the image is mirrored."""
        for axis, start in ((-2, top), (-1, left)):
            if (length := pixels.shape[axis]) < self.size:
                places = torch.arange(start, start + self.size, device=pixels.device) % (2 * length)
                pixels = pixels.index_select(axis, places.minimum(2 * length - 1 - places))
        return pixels
