"""Applying a view to images, and reversing it on feature maps.

Interpolation happens in the view's own frame, and the exact turns outside it. A turned input therefore meets
the same arithmetic, and invariance holds to rounding at any angle, scale or alignment.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from anyangle._tensors import Pair, at_least_float32, is_autocast, is_traced
from anyangle._views.grids import Axis, Grid, Lattice, centred, size_of, spanning
from anyangle._views.sets import ADJUSTMENTS, View, registered_pair


def size_in_view(view: View, size: Pair) -> Pair:
    return (size[1], size[0]) if view.turns % 2 else size


def _padding(view: View, image_size: Pair, lattice: Lattice | None) -> Pair:
    """The rows and columns to add at the bottom and right, on the axes that the view reads from the far end.

    Its cells then fall on the same pixels however far the image was padded before.
    """
    if lattice is None or view.tilt or view.scale != 1 or any(registered_pair(name)[1] for name in view.registered):
        return 0, 0
    reverses_rows, reverses_columns = view.turns in (2, 3), (view.turns in (1, 2)) != view.mirror
    return reverses_rows * lattice.padding(image_size[0]), reverses_columns * lattice.padding(image_size[1])


def apply_view(view: View, images: Tensor, lattice: Lattice | None = None, blends: bool = True) -> Tensor:
    """Images are (batch, channels, height, width). Without `blends`, as for labels, each pixel takes its nearest."""
    if (padding := _padding(view, size_of(images), lattice)) != (0, 0):
        images = F.pad(images, (0, padding[1], 0, padding[0]))
    if view.mirror:
        images = images.flip(3)
    if view.turns:
        images = images.rot90(view.turns, (2, 3))
    size = size_of(images)
    if view.tilt:
        pixels = spanning(size, size)
        images = _sample(images, pixels, *_positions(pixels, -view.tilt, images), outside="zeros", blends=blends)
    if view.scale != 1:
        images = resized(images, scaled_size(size, view, lattice), blends)
    for name, amount in view.adjustments:
        images = ADJUSTMENTS[name](images, amount)
    for name in view.registered:
        images = registered_pair(name)[0](images.clone())  # It may work in place.
    return images


def turn_maps(view: View, maps: Tensor) -> Tensor:
    """The view's mirror and quarter turns alone, on any tensor (..., height, width)."""
    return (maps.flip(-1) if view.mirror else maps).rot90(view.turns, (-2, -1)).contiguous()


def resized(images: Tensor, size: Pair, blends: bool = True) -> Tensor:
    mode = "bilinear" if blends else "nearest-exact"
    return F.interpolate(at_least_float32(images), size, mode=mode, antialias=blends).to(images.dtype)


def reverse_view(
    view: View, maps: Tensor, source: Grid, target: Grid, image_size: Pair, lattice: Lattice | None = None
) -> tuple[Tensor, Tensor | None]:
    """Bring a view's maps back to the image's frame.

    Args:
        source: Where the cells of `maps` sit on the view.
        target: Where the result's cells are to sit on the image.
        image_size: The size of the image itself, before the view.
        lattice: As it was given to `apply_view`.

    Returns:
        The maps, and which of their cells the view saw, or None if it saw them all.
    """
    padding = _padding(view, image_size, lattice)
    size = size_in_view(view, (image_size[0] + padding[0], image_size[1] + padding[1]))
    scaled = scaled_size(size, view, lattice)
    down, across = (Axis(axis.cells, axis.stride, axis.shift - padding[i] / 2) for i, axis in enumerate(target))
    target = _turned((down, across), view)
    for name in reversed(view.registered):
        reverse = registered_pair(name)[1]
        if reverse is not None:
            # A user's reverse knows nothing of grids, so it gets a symmetric one.
            if source != centred(source):
                maps = resample(maps, source, centred(source))
            maps = reverse(maps)
            source = centred(target) if view.scale == 1 else spanning(size_of(maps), scaled)
    if padding != (0, 0):
        top, left = source[0].cells_before(target[0]), source[1].cells_before(target[1])
        if top is not None and left is not None:
            maps, source = maps.narrow(2, top, target[0].cells).narrow(3, left, target[1].cells), target
    elif view.scale == 1 and size_of(maps) != (target[0].cells, target[1].cells):
        raise ValueError(
            f"The reversed views differ in shape: one gave {tuple(maps.shape[1:])} where "
            f"{target[0].cells}×{target[1].cells} cells were due. The ensemble needs maps "
            "with one stride for rows and columns, whose axes lie as their layout says."
        )

    seen = None
    if view.tilt or view.scale != 1:
        rows, columns = _positions(target, view.tilt, maps)
        if view.tilt:
            seen = _unturn(view, ((rows.abs() <= size[0] / 2) & (columns.abs() <= size[1] / 2))[None, None])
        maps = _sample(maps, source, rows * (scaled[0] / size[0]), columns * (scaled[1] / size[1]))
    elif source != target:
        maps = resample(maps, source, target)
    return _unturn(view, maps), seen


def resample(maps: Tensor, source: Grid, target: Grid) -> Tensor:
    is_shift = all(old.stride == new.stride for old, new in zip(source, target, strict=True))
    if is_traced() or not (is_shift and maps.is_cpu and maps.dtype == torch.float32) or is_autocast(maps):
        return _sample(maps, source, *_positions(target, 0.0, maps))
    # A shift is a 2×2 filter, which a CPU runs several times faster, and in the maps' own layout.
    margins, blends = [], []
    for old, new in zip(source, target, strict=True):
        first, part = divmod(old.start_of(new), 1)
        margins.append((-int(first), int(first) + new.cells + 1 - old.cells))
        blends.append(maps.new_tensor([1 - part, part]))
    blend = torch.outer(*blends).repeat(maps.shape[1], 1, 1, 1)
    return F.conv2d(F.pad(maps, (*margins[1], *margins[0]), mode="replicate"), blend, groups=len(blend))


def _unturn(view: View, maps: Tensor) -> Tensor:
    if view.turns:
        maps = maps.rot90(-view.turns, (2, 3))
    return maps.flip(3) if view.mirror else maps


def _turned(grid: Grid, view: View) -> Grid:
    rows, columns = grid
    if view.mirror:
        columns = columns.reversed()
    for _ in range(view.turns):
        rows, columns = columns.reversed(), rows
    return rows, columns


def scaled_size(size: Pair, view: View, lattice: Lattice | None = None) -> Pair:
    if view.scale == 1:
        return size
    step = 1 if lattice is None else lattice.scaled_multiple
    return step * max(1, round(size[0] * view.scale / step)), step * max(1, round(size[1] * view.scale / step))


def _positions(grid: Grid, degrees: float, like: Tensor) -> tuple[Tensor, Tensor]:
    """Each cell's row and column in pixels from the image's centre, after an anticlockwise turn."""
    dtype = torch.promote_types(like.dtype, torch.float32)

    def along(axis: Axis) -> Tensor:
        cells = torch.arange(axis.cells, dtype=dtype, device=like.device)
        return (cells - (axis.cells - 1) / 2) * axis.stride + axis.shift

    rows, columns = along(grid[0])[:, None], along(grid[1])[None]
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return rows * cos - columns * sin, rows * sin + columns * cos


def _sample(
    maps: Tensor, grid: Grid, rows: Tensor, columns: Tensor, outside: str = "border", blends: bool = False
) -> Tensor:
    """Interpolate maps whose cells sit on `grid`, at positions in pixels from the image's centre.

    Integers are labels, and take their nearest cell, unless it `blends`.
    """
    y, x = (
        (positions - axis.shift) / (axis.stride * axis.cells / 2)
        for positions, axis in zip((rows, columns), grid, strict=True)
    )
    points = torch.stack((x, y), dim=-1).expand(maps.shape[0], -1, -1, -1)
    mode = "bilinear" if blends or maps.is_floating_point() else "nearest"
    return F.grid_sample(at_least_float32(maps), points, mode, outside, align_corners=False).to(maps.dtype)
