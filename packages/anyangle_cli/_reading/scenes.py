"""Any image file as bands of numbers, a window at a time. Photos are read as viewers show them, rasters as data."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image

from anyangle.extend import Pair
from anyangle_cli._images import read_image

type Stack = Literal["channels", "slices"]

EIGHT_BITS = "8-bit"
_WINDOW = (512, 4096)
_SLICE = re.compile(r"(.*)#(\d+)", re.DOTALL)


class Scene:
    """A photo. It is decoded when its pixels or its size are first needed."""

    is_photo = True
    count = 3
    kind = EIGHT_BITS
    """Of its values. The others are "integer" and "floating-point"."""
    top: float | None = 255
    """White, where the format has one."""
    has_alpha = False
    """Whether its last band is tagged as transparency, which writers do whatever it holds."""
    rgb: Sequence[int] | None = None
    """The bands that are tagged as red, green and blue."""
    grid: Mapping[str, Any] | None = None
    """Where it lies on the Earth, as rasterio's writer takes it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @functools.cached_property
    def photo(self) -> Image.Image:
        return read_image(self.path)

    @property
    def size(self) -> Pair:
        return self.photo.height, self.photo.width

    def read(self, rows: slice, columns: slice, bands: Sequence[int]) -> np.ndarray:
        """float32 (bands, height, width), with NaN for nodata."""
        window = self.photo.crop((columns.start, rows.start, columns.stop, rows.stop))
        return np.asarray(window).transpose(2, 0, 1)[list(bands)].astype(np.float32)

    def close(self) -> None:
        pass

    def __str__(self) -> str:
        return "an 8-bit photo" if self.is_photo else counted_bands(self.count, self.kind)


def counted_bands(count: int, kind: str | None) -> str:
    return f"{count} band{'s' * (count != 1)}{f' of {kind} values' if kind else ''}"


def windows(size: Pair) -> Iterator[tuple[slice, slice]]:
    """They cover an image once, and each fits in memory."""
    rows, columns = (
        [slice(start, min(start + step, length)) for start in range(0, length, step)]
        for length, step in zip(size, _WINDOW, strict=True)
    )
    return itertools.product(rows, columns)


def whole(size: Pair) -> tuple[slice, slice]:
    return slice(0, size[0]), slice(0, size[1])


def split_slice(file: str) -> tuple[str, int | None]:
    """A stack's slices are named as in `stack.tif#007`, from 1."""
    return (found[1], int(found[2]) - 1) if (found := _SLICE.fullmatch(file)) else (file, None)


def path_of(root: Path, file: str) -> Path:
    return root / split_slice(file)[0]


@contextlib.contextmanager
def opened(root: Path, file: str, stack: Stack | None = None) -> Iterator[Scene]:
    from anyangle_cli._reading.rasters import open_raster

    name, number = split_slice(file)
    with contextlib.closing(open_raster(root / name, stack, number) or Scene(root / name)) as scene:
        yield scene
