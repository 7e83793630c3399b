"""Reading an image as a viewer would show it."""

from pathlib import Path

from PIL import Image, ImageOps

from anyangle._pictures import in_8_bits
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
            image = ImageOps.exif_transpose(in_8_bits(stored))
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    except Image.UnidentifiedImageError as error:
        raise CommandError(f"Cannot read {path} as an image: it is in no format that Pillow knows") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise CommandError(f"Cannot read {path} as an image: {getattr(error, 'strerror', None) or error}") from error
    if image.mode == "RGB":
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
