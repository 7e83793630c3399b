"""Outputs that are not channels-first, as maps and vectors that the ensemble can merge, and back."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from anyangle._ensemble.grids import GridTracer
from anyangle._tensors import Pair


class Layout(NamedTuple):
    is_channels_last: bool = False
    """Whether maps are (batch, height, width, channels)."""
    prefix_tokens: int | None = None
    """If (batch, tokens, channels) are a grid's cells row by row: how many without a place may come first."""
    expects_tokens: bool = False
    """Whether to watch the convolutions for the tokens' grid, which is surer than the image's proportions."""

    def split(self, output: Tensor, tracer: GridTracer) -> list[Tensor]:
        if output.ndim != 3:
            return [output.permute(0, 3, 1, 2) if self.is_channels_last and output.ndim == 4 else output]
        if output.shape[1] == self.prefix_tokens:
            return [output.flatten(1)]
        prefix, cells = _token_grid(int(output.shape[1]), self.prefix_tokens or 0, tracer)
        maps = output[:, prefix:].unflatten(1, cells).permute(0, 3, 1, 2)
        return [output[:, :prefix].flatten(1), maps] if prefix else [maps]

    def join(self, parts: list[Tensor], shape: torch.Size) -> Tensor:
        """Undo `split`, for an output that had this shape."""
        if len(shape) != 3:
            return parts[0].permute(0, 2, 3, 1).contiguous() if self.is_channels_last and len(shape) == 4 else parts[0]
        tokens = [
            part.flatten(2).mT if part.ndim == 4 else part.unflatten(1, (part.shape[1] // shape[2], shape[2]))
            for part in parts
        ]
        return torch.cat(tokens, 1)


CHANNELS_FIRST = Layout()


def _token_grid(tokens: int, prefix: int, tracer: GridTracer) -> tuple[int, Pair]:
    """How many tokens are a prefix, and the rows and columns of the rest. Hosts hand them out with or without."""
    for skipped in (prefix, 0):
        for rows, columns in reversed(tracer.grids):
            if rows.cells * columns.cells == tokens - skipped:
                return skipped, (rows.cells, columns.cells)
    # No convolution made this grid, so go by the image's proportions.
    height, width = map(int, tracer.image_size)
    for skipped in (prefix, 0):
        cells = tokens - skipped
        grids = [(rows, cells // rows) for rows in range(1, cells + 1) if cells % rows == 0]
        if near := [grid for grid in grids if abs(grid[0] * width - grid[1] * height) < height + width]:
            return skipped, min(near, key=lambda grid: abs(math.log(grid[0] * width / (grid[1] * height))))
    raise ValueError(
        f"The ensemble got {tokens} tokens for a {height}×{width} image, which fill no grid "
        f"with or without {prefix} prefix tokens, so it cannot turn them back."
    )
