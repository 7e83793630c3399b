"""Scientific and geographic rasters, through rasterio. No band is blended as transparency, and none is rounded."""

import contextlib
import functools
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from anyangle.extend import Pair
from anyangle_cli._errors import CommandError, explained
from anyangle_cli._images import MOST_PIXELS
from anyangle_cli._reading.formats import Header, raster_header
from anyangle_cli._reading.scenes import EIGHT_BITS, Scene, Stack, whole

MOST_RASTER_PIXELS = 10**11

os.environ.setdefault("GDAL_CACHEMAX", "256")  # In MB. GDAL's default is a twentieth of the machine's memory.


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    with explained(f"Cannot read {path} as an image"):
        try:
            yield
        except OSError as error:  # rasterio keeps GDAL's words in the cause.
            raise OSError(error.strerror or error.__cause__ or error) from error


def open_dataset(*args: Any, **kwargs: Any) -> Any:
    import rasterio

    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    return rasterio.open(*args, **kwargs)


def header_of(path: Path, stack: Stack | None) -> Header | None:
    with reading(path):
        status = path.stat()
        return _kept_header(path.absolute(), stack, status.st_mtime_ns, status.st_size)


@functools.lru_cache(maxsize=64)
def _kept_header(path: Path, stack: Stack | None, *stamp: int) -> Header | None:
    """Or each slice would walk the whole stack again."""
    return raster_header(path, stack)


def open_raster(path: Path, stack: Stack | None, number: int | None) -> "Raster | None":
    """None for a photo."""
    if (header := header_of(path, stack)) is None:
        return None
    with reading(path):
        return Raster(path, header, header.slices[number or 0])


def upright_array(values: np.ndarray, orientation: int) -> np.ndarray:
    """(..., height, width), by an EXIF orientation."""
    if orientation in (2, 4, 5, 7):
        values = values[..., ::-1]
    return np.rot90(values, {3: 2, 4: 2, 5: 1, 6: 3, 7: 3, 8: 1}.get(orientation, 0), (-2, -1))


class Raster(Scene):
    is_photo = False

    def __init__(self, path: Path, header: Header, offsets: Sequence[int]) -> None:
        from rasterio.enums import ColorInterp

        super().__init__(path)
        names = [f"GTIFF_DIR:off:{offset}:{path.absolute()}" if offset else path.absolute() for offset in offsets]
        self.pages = [open_dataset(name, driver=header.driver) for name in names]
        first, self.header, self.orientation = self.pages[0], header, header.orientation
        self.dtype, self.nodata = np.dtype(first.dtypes[0]), first.nodata
        if self.dtype.kind not in "uif":
            raise ValueError(f"its values are {self.dtype}. Save their magnitude, or each part as a band")
        if header.driver == "PNG" and self.dtype != np.uint8:
            with Image.open(path) as stored:
                self.orientation = stored.getexif().get(274, 1)
        if math.prod(first.shape) > (limit := MOST_RASTER_PIXELS if self.orientation == 1 else MOST_PIXELS):
            raise ValueError(f"it has {first.width}×{first.height} pixels, and the limit is {limit:,}")
        self.count, tags = len(self.pages) * first.count, list(first.colorinterp)
        self.kind = EIGHT_BITS if self.dtype == np.uint8 else "floating-point" if self.dtype.kind == "f" else "integer"
        self.top = {"u": 2 ** (header.bits or 8 * self.dtype.itemsize) - 1, "f": 1}.get(self.dtype.kind)
        self.has_alpha = len(self.pages) == 1 and tags[-1] == ColorInterp.alpha
        colours = [ColorInterp.red, ColorInterp.green, ColorInterp.blue]
        self.rgb = [tags.index(colour) for colour in colours] if {*colours} <= {*tags} else None
        self.palette = None
        if tags == [ColorInterp.palette] and len(self.pages) == 1 and not header.is_inverted:
            self.palette = np.array([colour[:3] for _, colour in sorted(first.colormap(1).items())], np.float32).T
            self.count, self.kind, self.top = 3, EIGHT_BITS, 255
        self.grid = _grid_of(first)

    @property
    def size(self) -> Pair:
        return self.pages[0].shape[:: -1 if self.orientation in (5, 6, 7, 8) else 1]

    def close(self) -> None:
        for page in self.pages:
            page.close()

    def read(self, rows: slice, columns: slice, bands: Sequence[int]) -> np.ndarray:
        if self.palette is None:
            return self.stored(rows, columns, bands, inverts=self.header.is_inverted)
        indices = self.stored(rows, columns, [0])[0]
        return np.where(np.isnan(indices), indices, self.palette[list(bands)][:, np.nan_to_num(indices).astype(int)])

    def stored(
        self, rows: slice, columns: slice, bands: Sequence[int], marks_nodata: bool = True, inverts: bool = False
    ) -> np.ndarray:
        """The file's own numbers, as `read` lays them out."""
        window = (rows, columns) if self.orientation == 1 else whole(self.pages[0].shape)
        span, each = tuple((part.start, part.stop) for part in window), self.pages[0].count
        if len(self.pages) == 1:
            reads = [(self.pages[0], [band + 1 for band in bands])]
        else:
            reads = [(self.pages[band // each], [band % each + 1]) for band in bands]
        with reading(self.path):
            values = np.concatenate([page.read(indexes, window=span, out_dtype=np.float32) for page, indexes in reads])
            values = self.top - values if inverts and self.dtype.kind == "u" else values
            flags = {flag.name for flag in self.pages[0].mask_flag_enums[0]}
            if marks_nodata and not flags & {"all_valid", "alpha"}:
                is_void = np.concatenate([page.read_masks(indexes, window=span) == 0 for page, indexes in reads])
                # Where nodata is 0, a 0 in only some bands is a dark pixel.
                np.copyto(values, np.nan, where=is_void.all(0) if self.nodata == 0 else is_void)
        if self.dtype.kind == "f":
            values[np.isinf(values)] = np.nan
        return values if self.orientation == 1 else upright_array(values, self.orientation)[:, rows, columns].copy()


def _grid_of(dataset: Any) -> dict[str, Any] | None:
    points, points_crs = dataset.gcps
    if not dataset.transform.is_identity or dataset.crs:
        return {"crs": dataset.crs, "transform": dataset.transform}
    if points:
        return {"crs": points_crs, "gcps": points}
    return {"rpcs": dataset.rpcs} if dataset.rpcs else None


def slice_names(root: Path, file: str) -> list[str]:
    """A file that cannot be read keeps its name, and gets its error when its turn comes."""
    try:
        header = header_of(root / file, "slices")
    except CommandError:
        return [file]
    count = len(header.slices) if header else 1
    return [f"{file}#{number:0{len(str(count))}}" for number in range(1, count + 1)] if count > 1 else [file]
