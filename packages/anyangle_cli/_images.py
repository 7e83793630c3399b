"""Reading an image as a viewer would show it."""

from pathlib import Path

from PIL import Image
from pillow_heif import register_heif_opener

from anyangle.extend import in_8_bits, upright
from anyangle_cli._errors import CommandError, explained

register_heif_opener(thumbnails=False)  # Or `draft` would read the thumbnail, and never check the photo itself.

MOST_PIXELS = 80_000_000

_NOT_PICTURES = {".bin", ".bufr", ".eps", ".grib", ".h5", ".hdf", ".mpeg", ".mpg", ".ps"}
# Pillow opens MPO with its reader of JPEG, and so lists no reader for it.
SUFFIXES = {
    suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN or kind == "MPO"
} - _NOT_PICTURES | {".btf", ".geotiff", ".gtiff", ".tf8"}


def read_image(path: Path, least_side: int | None = None) -> Image.Image:
    """Upright by its EXIF tag, in 8-bit RGB, with white behind any transparency.

    With `least_side`, a large JPEG is decoded at a fraction of its size, which is many times as fast.
    """
    problem = f"Cannot read {path} as an image"
    with explained(problem):
        try:
            image = _decoded(path, least_side)
        except Image.UnidentifiedImageError as error:
            raise CommandError(f"{problem}: it is damaged, or in no format that Pillow knows") from error
        except OSError as error:
            raise CommandError(f"{problem}: {error.strerror or error}") from error
    if image.mode == "RGB":
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def _decoded(path: Path, least_side: int | None) -> Image.Image:
    # Given a path, Pillow maps a raw TIFF into memory and then garbles one that is tagged as turned.
    with path.open("rb") as file, Image.open(file) as stored:
        if stored.width * stored.height > MOST_PIXELS:
            raise ValueError(f"it has {stored.width}×{stored.height} pixels, and the limit is {MOST_PIXELS:,}")
        if least_side:
            stored.draft(None, (least_side, least_side))
        image = upright(in_8_bits(stored))
        return image.convert("RGBA" if image.has_transparency_data else "RGB")
