"""What Pillow would lose of a file, or trip on. Only the command and the Detectron2 mapper hand it images."""

import contextlib
from typing import Any

_SUBFILE_TYPE, _BITS_PER_SAMPLE, _PHOTOMETRIC, _ORIENTATION = 254, 258, 262, 274
_MASK, _WHITE_IS_ZERO = 4, 0
_TO_UPRIGHT = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}
"""Each EXIF orientation's member of `PIL.Image.Transpose`, by its number: the core does not import Pillow."""


def upright(image: Any) -> Any:
    """By its EXIF tag. Pillow's `exif_transpose` also writes the other tags back, and fails on a mistyped one."""
    image.load()  # This turns a TIFF, and drops its tag.
    return image if (turn := stored_turn(image)) is None else image.transpose(turn)


def stored_turn(image: Any) -> int | None:
    """The argument of `transpose` that its EXIF tag asks for."""
    try:
        return _TO_UPRIGHT.get(image.getexif().get(_ORIENTATION, 1))
    except (IndexError, SyntaxError) as error:
        raise ValueError("its EXIF data is damaged, so its orientation is unknown. Save it again") from error


def in_8_bits(stored: Any) -> Any:
    """The one picture of a file that Pillow has opened. It would clip deeper greys, and read a stack's first page."""
    tags = getattr(stored, "tag_v2", {})
    if tags and _is_stack(stored):
        raise ValueError("it is a stack of pages or channels. Save one picture in each file")
    if stored.mode in ("I", "F"):
        raise ValueError("its signed or 32-bit values have no fixed range. Save it with 8 or 16 bits, unsigned")
    if not stored.mode.startswith("I;16"):
        return stored
    scale = 255 / (2 ** tags.get(_BITS_PER_SAMPLE, (16,))[0] - 1)
    black, scale = (255, -scale) if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO else (0, scale)
    return stored.convert("I").point(lambda value: value * scale + black + 0.5).convert("L")


def _is_stack(tiff: Any) -> bool:
    """As against a picture with its thumbnail, its overviews or its mask."""
    size, is_stack = tiff.size, False
    with contextlib.suppress(EOFError, SyntaxError):  # No second page, or one that is no picture.
        tiff.seek(1)
        is_stack = tiff.size == size and not tiff.tag_v2.get(_SUBFILE_TYPE, 0) & _MASK
    tiff.seek(0)
    return is_stack
