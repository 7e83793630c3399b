"""Blending the tiles' maps, in bounded memory and with the same rounding at every turn."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from anyangle._engine.frames import own_frame
from anyangle._tensors import Pair, at_least_float32
from anyangle._tiling.grid import Read, Tiles
from anyangle._views.points import inverse
from anyangle._views.sets import View
from anyangle._views.warp import turn_maps

type Maps = Mapping[str, Tensor]
"""Each is (batch, channels, height, width)."""

MOST_PENDING_BYTES = 2**27
"""Of sums that wait for the next row of tiles. A wider scene is cut into bands, whose border tiles run twice."""
_FEWEST_IN_A_BAND, _MOST_IN_A_BAND = 8, 64


class Block(NamedTuple):
    rows: slice
    columns: slice
    maps: Maps


class _Axis:
    """The tiles' edges cut it into cells. The same tiles cover all pixels of a cell."""

    def __init__(self, tiles: Tiles, length: int) -> None:
        self.starts = tiles.starts(length)
        self.spans = [tiles.span(start, length) for start in self.starts]
        edges = sorted({edge for span in self.spans for edge in (span.start, span.stop)})
        self.cells = [slice(*ends) for ends in itertools.pairwise(edges)]
        places = {edge: place for place, edge in enumerate(edges)}
        self.cells_of = [range(places[span.start], places[span.stop]) for span in self.spans]
        self.depth = [sum(cell in cells for cells in self.cells_of) for cell in range(len(self.cells))]
        # A tile counts less towards its edges, where it lacks context. Whole numbers add up alike in any order.
        self.ramp = torch.arange(1, tiles.size + 1).minimum(torch.arange(tiles.size, 0, -1))
        self.total = torch.zeros(length, dtype=torch.long)
        for start, span in zip(self.starts, self.spans, strict=True):
            self.total[span] += self.ramp[span.start - start : span.stop - start]

    def part(self, tile: int, cell: int) -> tuple[slice, Tensor]:
        """Where a cell lies in a tile, and the tile's share of its pixels."""
        inside = slice(self.cells[cell].start - self.starts[tile], self.cells[cell].stop - self.starts[tile])
        return inside, self.ramp[inside] / self.total[self.cells[cell]]


def blended_blocks(
    network: Callable[[Tensor], Maps], read: Read, size: Pair, tiles: Tiles, frames: Sequence[View] = ()
) -> Iterator[Block]:
    """Finished blocks, which cover the image once.

    Args:
        network: Maps a batch of tiles to maps of their size.
        frames: Views under which the network is exact to rounding. Each tile runs in its own frame among them, which
            makes the result exact to the bit.
    """
    down, across = (_Axis(tiles, length) for length in size)
    first = 0
    while first < len(across.cells):
        band, pending = range(first, len(across.cells)), _Pending(down, across)
        for row, column in itertools.product(range(len(down.starts)), range(len(across.starts))):
            cells = across.cells_of[column]
            if cells.stop <= band.start or cells.start >= band.stop:
                continue
            pixels = tiles.filled(read(down.spans[row], across.spans[column]), down.starts[row], across.starts[column])
            maps = _in_own_frames(network, pixels, frames)
            if row == 0 and first in cells and len(down.starts) > 1:
                beyond = across.cells_of[column + _tiles_in_a_band(maps, tiles) :]
                band = range(first, beyond[0].start if len(beyond) > 1 else band.stop)
            yield from pending.add(maps, row, column, [cell for cell in cells if cell in band])
        first = band.stop


def _tiles_in_a_band(maps: Maps, tiles: Tiles) -> int:
    waiting = 8 * sum(each.numel() for each in maps.values()) * tiles.overlap * (1 - tiles.overlap)
    deep = int(1 / (1 - tiles.overlap))  # With much overlap, many tiles lie across each border.
    return deep * max(_FEWEST_IN_A_BAND, min(_MOST_IN_A_BAND, int(MOST_PENDING_BYTES / max(waiting, 1))))


def _in_own_frames(network: Callable[[Tensor], Maps], pixels: Tensor, frames: Sequence[View]) -> Maps:
    own = [own_frame(image, frames) for image in pixels]

    def turned(views: Sequence[View], batch: Tensor) -> Tensor:
        return torch.stack([turn_maps(view, image) for view, image in zip(views, batch, strict=True)])

    maps = network(turned(own, pixels))
    return maps if len(frames) < 2 else {key: turned([*map(inverse, own)], each) for key, each in maps.items()}


class _Pending:
    """The sums of cells that some of their tiles have reached."""

    def __init__(self, down: _Axis, across: _Axis) -> None:
        self.down, self.across = down, across
        self.sums: dict[Pair, tuple[int, dict[str, Tensor]]] = {}

    def add(self, maps: Maps, row: int, column: int, columns: Sequence[int]) -> Iterator[Block]:
        for cell in itertools.product(self.down.cells_of[row], columns):
            (rows, tall), (along, wide) = self.down.part(row, cell[0]), self.across.part(column, cell[1])
            parts = {key: each[..., rows, along] for key, each in maps.items()}
            if (due := self.down.depth[cell[0]] * self.across.depth[cell[1]]) > 1:
                count, sums = self.sums.pop(cell, (0, {}))
                for key, part in parts.items():
                    term = at_least_float32(part) * torch.outer(tall, wide).to(part.device)
                    # A few float32 terms add up exactly in float64, in whichever order they come.
                    sums[key] = sums[key].add_(term) if count else term if term.is_mps else term.double()
                if count + 1 < due:
                    self.sums[cell] = count + 1, sums
                    continue
                parts = {key: sums[key].to(part.dtype) for key, part in parts.items()}
            yield Block(self.down.cells[cell[0]], self.across.cells[cell[1]], parts)
