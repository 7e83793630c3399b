"""What a file's header says: whether it is a raster, and which of a TIFF's pages are channels or slices."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from anyangle_cli._errors import CommandError
from anyangle_cli._images import MOST_PIXELS

_DRIVERS = {
    **dict.fromkeys((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), "GTiff"),
    b"\x89PNG": "PNG",
    b"\xff\xd8": "JPEG",
    b"\0\0\0\x0cjP  ": "JP2OpenJPEG",
}
_PNG_DEPTH = 24
_GEOGRAPHIC_TAGS = (33550, 33922, 34264, 34735, 42113, 50844)
_ORIENTATION, _WHITE_IS_ZERO, _GREY, _RGB = 274, 0, 1, 2
_MOST_BANDS = 1024

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # A file either reads, or gets an error of ours.


class Header(NamedTuple):
    driver: str
    """GDAL's. It is never left to guess, since some of its formats name other files or addresses."""
    slices: Sequence[Sequence[int]] = ((0,),)
    """For each slice, the offsets of the pages that hold its channels. 0 is the file's one picture."""
    bits: int | None = None
    orientation: int = 1
    is_inverted: bool = False


def raster_header(path: Path, stack: str | None) -> Header | None:
    """None for a photo."""
    with path.open("rb") as file:
        start = file.read(32)
    driver = next((driver for magic, driver in _DRIVERS.items() if start.startswith(magic)), None)
    if driver == "GTiff":
        return _tiff_header(path, stack)
    is_deep = driver == "JP2OpenJPEG" or (driver == "PNG" and start[_PNG_DEPTH : _PNG_DEPTH + 1] == b"\x10")
    return Header(driver) if driver and (is_deep or _has_world_file(path)) else None


def _has_world_file(path: Path) -> bool:
    suffix = path.suffix.lower()
    return any(path.with_suffix(each).exists() for each in (f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld"))


def _tiff_header(path: Path, stack: str | None) -> Header | None:
    import tifffile

    with tifffile.TiffFile(path, _multifile=False) as tiff:
        first: Any = tiff.pages.first
        slices = _slices(path, tiff, stack) if tiff.pages.is_multipage else [[0]]
        orientation = int(first.tags.valueof(_ORIENTATION, 1))
        samples = {_WHITE_IS_ZERO: 1, _GREY: 1, _RGB: 3}.get(first.photometric, first.samplesperpixel)
        is_plain = first.bitspersample <= 8 and first.sampleformat == 1 and first.samplesperpixel == samples
        is_placed = any(tag in first.tags for tag in _GEOGRAPHIC_TAGS) or _has_world_file(path)
        if slices == [[0]] and is_plain and not is_placed and first.imagelength * first.imagewidth <= MOST_PIXELS:
            return None
        if len(slices[0]) * first.samplesperpixel > _MOST_BANDS:
            raise ValueError(f"it has {len(slices[0]) * first.samplesperpixel} bands, and the limit is {_MOST_BANDS}")
        is_inverted = first.photometric == _WHITE_IS_ZERO
        return Header("GTiff", slices, first.bitspersample, 1 if is_placed else orientation, is_inverted)


def _slices(path: Path, tiff: Any, stack: str | None) -> list[list[int]]:
    """Thumbnails, overviews and masks are no pages of the stack."""
    alike = [
        each for each in tiff.series if each.keyframe.shape == tiff.pages.first.shape and not each.keyframe.is_mask
    ]
    offsets = np.array([page.offset for each in alike for page in each])
    if len(offsets) <= 1:
        return [[0]]
    series = alike[0]
    axes = series.axes[: len(series.axes) - len(series.keyframe.axes)] if len(alike) == 1 else ""
    shape = series.shape[: len(axes)]
    if math.prod(shape) != len(offsets):
        axes, shape = "Q", (len(offsets),)
    channels = [place for place, axis in enumerate(axes) if axis in "CS"]
    if stack == "channels" or len(channels) == len(axes):
        return [offsets.tolist()]
    if stack is None:
        raise CommandError(
            f"{path} is a stack of {len(offsets)} pages. Are they the channels of one image, or slices that each are "
            "an image? Pass --stack channels or --stack slices."
        )
    by_slice = np.moveaxis(offsets.reshape(shape), channels, range(-len(channels), 0))
    return by_slice.reshape(-1, math.prod(shape[place] for place in channels)).tolist()
