"""Where the cells of a feature map sit on the image.

A stride-s network with odd kernels centres cell i on pixel s·i, which is not symmetric under a turn. The
offset depends on every kernel, padding and size on the way, so it is read off the operations as they run.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from anyangle._tensors import Pair, pair


class Axis(NamedTuple):
    cells: int
    stride: float
    """Pixels from one cell to the next."""
    shift: float
    """Pixels from the image's centre to the middle of the cells."""

    def reversed(self) -> "Axis":
        return Axis(self.cells, self.stride, -self.shift)

    def start_of(self, other: "Axis") -> float:
        """Where the first cell of an axis of the same stride sits, counted in these cells."""
        return (other.shift - self.shift) / self.stride + (self.cells - other.cells) / 2

    def cells_before(self, other: "Axis") -> int | None:
        """Where `other` starts, if its cells are a run of these."""
        start = self.start_of(other)
        is_run = other.stride == self.stride and start == int(start) and 0 <= start <= self.cells - other.cells
        return int(start) if is_run else None

    def after_window(self, cells: int, reach: int, stride: int, padding: int) -> "Axis":
        """The axis after a layer whose windows span `reach` cells and start `padding` before the first."""
        middle = (reach - 1) / 2 - padding + stride * (cells - 1) / 2
        return Axis(cells, self.stride * stride, self.shift + self.stride * (middle - (self.cells - 1) / 2))


Grid = tuple[Axis, Axis]
"""Rows, then columns."""


class Lattice(NamedTuple):
    """The sizes stride·k + remainder, at which a network's cells lie alike from both ends."""

    stride: int
    remainder: int
    scaled_multiple: int = 1
    """Scaled views are resized to a multiple of this, since a network of patches would crop the rest."""

    def padding(self, size: int) -> int:
        return (self.remainder - size) % self.stride


def size_of(tensor: Tensor) -> Pair:
    return tensor.shape[-2], tensor.shape[-1]


def spanning(cells: Pair, image_size: Pair) -> Grid:
    """Cells that tile the image evenly."""
    return Axis(cells[0], image_size[0] / cells[0], 0.0), Axis(cells[1], image_size[1] / cells[1], 0.0)


def centred(grid: Grid) -> Grid:
    rows, columns = grid
    return Axis(rows.cells, rows.stride, 0.0), Axis(columns.cells, columns.stride, 0.0)


_CONV = ("input", "weight", "bias", "stride", "padding", "dilation")
_MAX_POOL = ("input", "kernel_size", "stride", "padding", "dilation")
_PARAMETERS = {
    "conv2d": _CONV,
    "pooled_conv2d": _CONV,
    "max_pool2d": _MAX_POOL,
    "avg_pool2d": ("input", "kernel_size", "stride", "padding"),
    "pad": ("input", "pad"),
}


class GridTracer(TorchFunctionMode):
    """Notes the grid of each size of map that a network makes from one batch of images.

    The first layer to give a size defines its grid: that is the main path, and shortcuts are added to it.
    """

    def __init__(self, image_size: Pair) -> None:
        super().__init__()
        self.image_size = image_size
        self.grids: list[Grid] = []
        self.padded: list[Grid] = []
        """The result of a `pad` that no layer has read yet."""

    def grid_of(self, cells: Pair) -> Grid:
        for grid in self.padded + self.grids:
            if grid[0].cells == cells[0] and grid[1].cells == cells[1]:
                return grid
        return spanning(cells, self.image_size)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        names = _PARAMETERS.get(getattr(func, "__name__", ""))
        if names is not None and isinstance(output, Tensor) and output.ndim == 4:
            self._follow({**dict(zip(names, args, strict=False)), **kwargs}, size_of(output))
        return output

    def _follow(self, call: dict[str, Any], cells: Pair) -> None:
        before = size_of(call["input"])
        rows, columns = self.grid_of(before)
        if "pad" in call:
            left, _, above = (*call["pad"], 0)[:3]
            self.padded = [(rows.after_window(cells[0], 1, 1, above), columns.after_window(cells[1], 1, 1, left))]
            return
        self.padded = []
        if cells == before:
            return
        is_conv = "weight" in call
        kernel = size_of(call["weight"]) if is_conv else pair(call["kernel_size"])
        stride = pair(call.get("stride") or (1 if is_conv else kernel))
        dilation = pair(call.get("dilation", 1))
        padding = call.get("padding", 0)
        padding = pair(0 if isinstance(padding, str) else padding)  # "same" kept the size; this is "valid".
        rows, columns = (
            axis.after_window(cells[i], (kernel[i] - 1) * dilation[i] + 1, stride[i], padding[i])
            for i, axis in enumerate((rows, columns))
        )
        self.grids.append((rows, columns))
