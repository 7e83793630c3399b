"""Reading an image as a viewer would show it."""

from pathlib import Path

from PIL import ExifTags, Image
from pillow_heif import register_heif_opener

from anyangle._pictures import in_8_bits
from anyangle_cli._errors import CommandError, explained

register_heif_opener(thumbnails=False)  # Or `draft` would read the thumbnail, and never check the photo itself.

MOST_PIXELS = 80_000_000

_NOT_PICTURES = {".bin", ".bufr", ".eps", ".grib", ".h5", ".hdf", ".mpeg", ".mpg", ".ps"}
# Pillow opens MPO with its reader of JPEG, and so lists no reader for it.
SUFFIXES = {
    suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN or kind == "MPO"
} - _NOT_PICTURES

_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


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
        image = _upright(in_8_bits(stored))
        return image.convert("RGBA" if image.has_transparency_data else "RGB")


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also writes every other tag back, and fails on any that has the wrong type."""
    image.load()  # This turns a TIFF, and drops its tag.
    try:
        turn = _TO_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (IndexError, SyntaxError) as error:
        raise ValueError("its EXIF data is damaged, so its orientation is unknown. Save it again") from error
    return image if turn is None else image.transpose(turn)
