"""A mask file's own values. They are never interpolated."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from anyangle.extend import Pair, stored_turn, upright
from anyangle_cli._images import MOST_PIXELS
from anyangle_cli._reading.rasters import Raster, open_raster, reading, upright_array
from anyangle_cli._reading.scenes import Scene, Stack, split_slice

COLOUR = 1 << 24
"""A colour's value is this plus its 24 bits. A grey's is its level."""
VOID = -(1 << 24)
"""Stands for NaN."""

_ORIENTATIONS = {0: 2, 3: 3, 1: 4, 5: 5, 4: 6, 6: 7, 2: 8}
"""For each member of Pillow's `Transpose`."""
_NEARLY_PURE, _LOSSY_SHARE = 32, 0.95


class Mask(NamedTuple):
    path: Path
    size: Pair
    read: Callable[[slice, slice], np.ndarray]
    """Whole numbers (height, width). For a palette, its indices."""
    palette: np.ndarray | None = None
    """The value of each index's colour."""
    nodata: int | None = None
    is_turned: bool = False


def value_name(value: int) -> str:
    return f"#{value - COLOUR:06x}" if value >= COLOUR else str(value)


def colour_values(red: np.ndarray, green: np.ndarray, blue: np.ndarray) -> np.ndarray:
    red, green, blue = (band.astype(np.int32) for band in (red, green, blue))
    return np.where((red == green) & (green == blue), red, COLOUR + (red << 16) + (green << 8) + blue)


@contextlib.contextmanager
def opened_mask(root: Path, file: str, stack: Stack | None = None, image: Scene | None = None) -> Iterator[Mask]:
    """It gets its image's EXIF turn, unless it has its own, or its shape shows that it was drawn upright."""
    name, number = split_slice(file)
    with contextlib.ExitStack() as files:
        if raster := open_raster(root / name, stack, number):
            mask = _of_raster(files.enter_context(contextlib.closing(raster)))
        else:
            with reading(root / name):
                mask = _of_picture(root / name)
        orientation = 1 if image is None or mask.is_turned else _orientation_of(image)
        is_drawn_upright = image and orientation >= 5 and mask.size == image.size != image.size[::-1]
        if orientation != 1 and not is_drawn_upright:
            values = upright_array(mask.read(slice(0, mask.size[0]), slice(0, mask.size[1])), orientation)
            mask = mask._replace(size=values.shape, read=lambda rows, columns: values[rows, columns])
        yield mask


def _orientation_of(image: Scene) -> int:
    if isinstance(image, Raster):
        return image.orientation
    with reading(image.path), Image.open(image.path) as stored:
        # pillow-heif turns the picture itself, and keeps the tag here.
        return stored.info.get("original_orientation") or _ORIENTATIONS.get(stored_turn(stored), 1)  # type: ignore[arg-type]


def _of_picture(path: Path) -> Mask:
    with path.open("rb") as file, Image.open(file) as stored:
        if stored.width * stored.height > MOST_PIXELS:
            raise ValueError(f"it has {stored.width}×{stored.height} pixels. Past {MOST_PIXELS:,}, save it as a TIFF")
        is_turned, is_lossy, palette = stored_turn(stored) is not None, stored.format in ("JPEG", "MPO"), None
        picture = upright(stored)
        if picture.mode == "P":
            values, palette = np.asarray(picture), colour_values(*np.reshape(picture.getpalette(), (-1, 3)).T)
        elif picture.mode in ("1", "L") or is_lossy:
            values = np.asarray(picture.convert("L"))
        else:
            *bands, alpha = np.asarray(picture.convert("RGBA")).transpose(2, 0, 1)
            values = colour_values(*bands) * (alpha > 127)  # Nothing is painted where it is transparent.
    if is_lossy:
        if (np.minimum(values, 255 - values) < _NEARLY_PURE).mean() < _LOSSY_SHARE:
            raise ValueError("JPEG blurs a mask's values, so only a black and white one can be read. Save it as a PNG")
        values = (values > 127) * np.uint8(255)
    return Mask(path, values.shape, lambda rows, columns: values[rows, columns], palette, is_turned=is_turned)


def _of_raster(raster: Raster) -> Mask:
    count = 1 if raster.palette is not None else raster.count - raster.has_alpha

    def read(rows: slice, columns: slice) -> np.ndarray:
        with reading(raster.path):
            if count != 1 and (count != 3 or raster.dtype != np.uint8):
                raise ValueError(f"it has {raster}, and a mask has one band, or three of 8-bit colour")
            values = raster.stored(rows, columns, range(count), marks_nodata=False)
            values = np.where(np.abs(values) < COLOUR, values, VOID)  # NaN, and the far ends that stand for nodata.
            if (values % 1).any():
                raise ValueError("it holds fractions, and a mask holds one whole number for each class")
        return colour_values(*values) if count == 3 else values[0].astype(np.int32)

    has_nodata = raster.nodata is not None and abs(raster.nodata) < COLOUR
    palette = None if raster.palette is None else colour_values(*raster.palette)
    return Mask(
        raster.path, raster.size, read, palette, int(raster.nodata) if has_nodata else None, raster.orientation != 1
    )
