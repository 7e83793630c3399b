"""Images and their masks as a segmenter's input: square crops at the images' own resolution."""

import contextlib
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from anyangle.extend import IGNORED, Pair, Tiles
from anyangle_cli._models.base import Model
from anyangle_cli._reading.bands import Bands, Scaled, normalised
from anyangle_cli._reading.coding import Coding
from anyangle_cli._reading.masks import opened_mask
from anyangle_cli._reading.pairs import Pairs
from anyangle_cli._reading.scenes import opened
from anyangle_cli._training.batches import Batch

STRIDE = 32
"""Most decoders need sides that are a multiple of it."""


def fitted_side(side: int, longest: int) -> int:
    """No larger than it takes to hold the image."""
    return min(side, STRIDE * math.ceil(longest / STRIDE))


def tile_for(model: Model, longest: int) -> int:
    """The default, for an image whose longer side is this."""
    return model.config["input_size"][1] if model.has_fixed_size else fitted_side(Tiles.size, longest)


class Crop(NamedTuple):
    file: str
    corner: Pair | None
    """None for a new one at each draw."""


def covering(sizes: Mapping[str, Pair], side: int) -> list[Crop]:
    """Each pixel counts in one of them."""
    return [
        Crop(file, (top, left))
        for file, size in sizes.items()
        for top, left in itertools.product(*(range(0, length, side) for length in size))
    ]


def at_random(sizes: Mapping[str, Pair], side: int) -> list[Crop]:
    """As many for each image as would hold its pixels."""
    return [Crop(file, None) for file, size in sizes.items() for _ in range(math.ceil(math.prod(size) / side**2))]


@dataclass(frozen=True)
class CropExamples:
    pairs: Pairs
    crops: Sequence[Crop]
    side: int
    config: Mapping[str, Any]
    bands: Bands
    coding: Coding | None
    flip: bool = False

    def __len__(self) -> int:
        return len(self.crops)

    def load(self, indices: Sequence[int]) -> Batch:
        images, labels = zip(*(self._load(self.crops[index]) for index in indices), strict=True)
        return torch.stack(images), torch.stack(labels)

    def _start(self, length: int, wanted: int | None) -> int:
        if length <= self.side:
            return (length - self.side) // 2
        # Drawn a little beyond the edges, or the pixels there would seldom be seen.
        reach = self.side // 4
        wanted = int(torch.randint(-reach, length - self.side + reach + 1, ())) if wanted is None else wanted
        return max(0, min(wanted, length - self.side))

    def _load(self, crop: Crop) -> Batch:
        pairs, tiles = self.pairs, Tiles(self.side)
        with contextlib.ExitStack() as files:
            scene = files.enter_context(opened(pairs.images.root, crop.file, pairs.stack))
            top, left = map(self._start, scene.size, crop.corner or (None, None))
            rows, columns = tiles.span(top, scene.size[0]), tiles.span(left, scene.size[1])
            values = Scaled(scene, self.bands, self.config["input_size"][0])(rows, columns)
            own = torch.zeros(values.shape[1:], dtype=torch.long)
            if pairs.masks is not None and self.coding is not None:
                mask = files.enter_context(opened_mask(pairs.masks, pairs.mask_of[crop.file], pairs.stack, scene))
                own = self.coding.labels(mask, rows, columns)
        labels = torch.full((self.side, self.side), IGNORED)
        inside = slice(rows.start - top, rows.stop - top), slice(columns.start - left, columns.stop - left)
        labels[inside] = own.masked_fill(values.isnan().all(0), IGNORED)
        if crop.corner is not None:  # The last crop overlaps the one before it.
            labels[: crop.corner[0] - top] = labels[:, : crop.corner[1] - left] = IGNORED
        image = tiles.filled(normalised(values, self.config), top, left)
        return (image.flip(-1), labels.flip(-1)) if self.flip and torch.rand(()) < 0.5 else (image, labels)
