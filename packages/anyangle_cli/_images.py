"""Reading an image as a viewer would show it."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from anyangle_cli._errors import CommandError

MOST_PIXELS = 80_000_000


def read_image(path: Path, least_side: int | None = None) -> Image.Image:
    """Upright by its EXIF tag, in 8-bit RGB, with white behind any transparency.

    With `least_side`, a large JPEG is decoded at a fraction of its size, which is many times as fast.
    """
    try:
        # Given a path, Pillow maps a raw TIFF into memory and then garbles one that is tagged as turned.
        with path.open("rb") as file, Image.open(file) as stored:
            if stored.width * stored.height > MOST_PIXELS:
                raise ValueError(f"it has {stored.width}×{stored.height} pixels, and the limit is {MOST_PIXELS:,}")
            if least_side:
                stored.draft(None, (least_side, least_side))
            image = _as_8_bits(ImageOps.exif_transpose(stored))
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    except Image.UnidentifiedImageError as error:
        raise CommandError(f"Cannot read {path} as an image: it is in no format that Pillow knows") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise CommandError(f"Cannot read {path} as an image: {getattr(error, 'strerror', None) or error}") from error
    if image.mode == "RGB":
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def _as_8_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip deeper greys to 255."""
    if image.mode.startswith("I;16"):
        return Image.fromarray((np.asarray(image) / np.float32(257)).round().astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no fixed range. Save it with 8 or 16 bits")
    return image
