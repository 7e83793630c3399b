"""Where a tensor's axes are, in einops' notation, and how its cells are brought into one form and back."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyangle._structure import is_within
from anyangle._tensors import Pair
from anyangle._views.grids import GridTracer

TOKENS = "(h w)"
_MOST_PREFIX_TOKENS = 16

Reverse = Callable[[Tensor], tuple[Tensor, Tensor | None]]
"""Takes maps (batch, channels, height, width). Gives them reversed, and the cells that were seen if not all were."""


class Layout(NamedTuple):
    """The names of a tensor's axes. `b` is the batch, `h` and `w` turn, and `c` holds the channels."""

    axes: tuple[str, ...]

    def __str__(self) -> str:
        return " ".join(self.axes)

    @property
    def is_map(self) -> bool:
        return "h" in self.axes

    @property
    def has_batch(self) -> bool:
        return "b" in self.axes

    def to_planes(self, tensor: Tensor) -> Tensor:
        """A map as (batch, channels, height, width), with every other axis among the channels."""
        if self == MAP:
            return tensor
        tensor = tensor.movedim((self.axes.index("h"), self.axes.index("w")), (-2, -1))
        return (tensor if self.has_batch else tensor[None]).unsqueeze(1).flatten(1, -3)

    def from_planes(self, planes: Tensor, like: Tensor | None) -> Tensor:
        """Undo `to_planes` for a tensor that had the other axes of `like`, or ones of size 1."""
        if self == MAP:
            return planes
        others = [like.shape[i] if like is not None else 1 for i, name in enumerate(self.axes) if name not in _PLANE]
        tensor = planes.reshape(planes.shape[0], *others, *planes.shape[2:])
        return (tensor if self.has_batch else tensor[0]).movedim((-2, -1), (self.axes.index("h"), self.axes.index("w")))

    def reversed(
        self, tensor: Tensor, reverse: Reverse, tracer: GridTracer, prefix: int | None
    ) -> tuple[Tensor, Tensor | None]:
        """Apply `reverse` to the cells, wherever they lie. `prefix` counts the tokens without a place, if known."""
        if self.is_map:
            planes, seen = reverse(self.to_planes(tensor))
            return self.from_planes(planes, tensor), None if seen is None else self.from_planes(seen, None)
        seen = None
        for axis, name in enumerate(self.axes):
            if name == TOKENS and tensor.shape[axis] != prefix:
                tensor, along = _reversed_tokens(tensor.movedim(axis, -1), reverse, tracer, prefix)
                tensor = tensor.movedim(-1, axis)
                if along is not None:
                    along = along.reshape(-1, *[1] * (tensor.ndim - 1 - axis))
                    seen = along if seen is None else seen & along
        return tensor, seen


_PLANE = ("b", "h", "w")
MAP = Layout(("b", "c", "h", "w"))
PADDING = Layout(("b", "h", "w", "padding"))
"""Stands for a mask (batch, height, width) that is true on each image and false on the batch's padding."""

Layouts = dict[str, tuple[Layout, ...]]
"""By the name of a value, or of a container of values, or "*" for any. The one that has the tensor's rank counts."""


def parse_layout(text: object) -> Layout:
    if text == "padding":
        return PADDING
    axes = tuple(re.findall(r"\(h w\)|\S+", text)) if isinstance(text, str) else ("?",)
    names = [name for name in axes if name != TOKENS]
    if (
        not all(name.isidentifier() for name in names)
        or len(set(names)) < len(names)
        or ("h" in axes) != ("w" in axes)
        or ("h" in axes and TOKENS in axes)
        or "b" in axes[1:]
    ):
        raise ValueError(
            f"{text!r} is no layout. Name each axis once, with any batch first, as in 'b c', 'b h w c' or 'b (h w) c'."
        )
    return Layout(axes)


def parse_layouts(texts: Mapping[Any, str]) -> Layouts:
    """Layouts of several ranks are joined by '|'."""
    return {str(key): tuple(map(parse_layout, text.split("|"))) for key, text in texts.items()}


def stated_layouts(given: Any) -> tuple[tuple[str, str], ...]:
    """A user's `layouts`, checked, in a form that can be hashed."""
    try:
        pairs = tuple((str(key), text) for key, text in dict(given or ()).items())
    except (TypeError, ValueError):
        raise ValueError(f"layouts must be a dict such as {{'features': 'b h w c'}}, not {given!r}.") from None
    for _, text in pairs:
        parse_layout(text)
    return pairs


def layouts_as_text(layouts: Layouts) -> dict[str, str]:
    return {key: "|".join(map(str, each)) for key, each in layouts.items()}


def look_up(layouts: Layouts, key: str, rank: int) -> Layout | None:
    for name, choices in layouts.items():
        if name in ("*", key) or (name and is_within(key, name)):
            for layout in choices:
                if len(layout.axes) - (layout == PADDING) == rank:
                    return layout
    return None


def with_last_axes_turning(rank: int, has_batch: bool = True) -> Layout:
    others = [f"d{number}" for number in range(rank - 2 - has_batch)]
    return MAP if rank == 4 and has_batch else Layout((*["b"] * has_batch, *others, "h", "w"))


CHANNELS_FIRST = parse_layouts({"*": "b|b c|b c h w|b c d h w"})


def _reversed_tokens(
    tokens: Tensor, reverse: Reverse, tracer: GridTracer, prefix: int | None
) -> tuple[Tensor, Tensor | None]:
    """They lie along the last axis, row by row."""
    prefix, cells = _token_grid(int(tokens.shape[-1]), prefix, tracer)
    planes, seen = reverse(tokens[..., prefix:].unsqueeze(1).flatten(1, -2).unflatten(2, cells))
    placed = planes.reshape(*tokens.shape[:-1], planes.shape[2] * planes.shape[3])
    if seen is not None:
        seen = torch.cat([seen.new_ones(prefix), seen.flatten()])
    return torch.cat([tokens[..., :prefix], placed], -1) if prefix else placed, seen


def _token_grid(tokens: int, prefix: int | None, tracer: GridTracer) -> tuple[int, Pair]:
    """How many tokens are a prefix, and the rows and columns of the rest. Hosts hand them out with or without."""
    prefixes = range(min(tokens, _MOST_PREFIX_TOKENS + 1)) if prefix is None else (prefix, 0)
    grids = [(rows.cells, columns.cells) for rows, columns in reversed(tracer.grids)]
    if grids and prefix is None:  # Later stages may merge the patches in twos, with no convolution.
        grids += [(-(-grids[0][0] // step), -(-grids[0][1] // step)) for step in (2, 4, 8, 16)]
    for skipped in prefixes:
        for rows, columns in grids:
            if rows * columns == tokens - skipped:
                return skipped, (rows, columns)
    # No convolution made this grid, so go by the image's proportions.
    height, width = map(int, tracer.image_size)
    for slack in (1, height + width) if prefix is None else (height + width,):
        for skipped in prefixes:
            cells = tokens - skipped
            grids = [(rows, cells // rows) for rows in range(1, cells + 1) if cells % rows == 0]
            if near := [grid for grid in grids if abs(grid[0] * width - grid[1] * height) < slack]:
                return skipped, min(near, key=lambda grid: abs(math.log(grid[0] * width / (grid[1] * height))))
    raise ValueError(
        f"The ensemble got {tokens} tokens for a {height}×{width} image, which fill no grid "
        "with or without prefix tokens, so it cannot turn them back."
    )
