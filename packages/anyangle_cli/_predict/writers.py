"""Writing a map block by block: a PNG, or a tiled TIFF for a scene that has a grid or is too large for one."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from PIL import Image

from anyangle_cli._files import replacing
from anyangle_cli._images import MOST_PIXELS
from anyangle_cli._reading.coding import Coding
from anyangle_cli._reading.masks import COLOUR
from anyangle_cli._reading.rasters import open_dataset
from anyangle_cli._reading.scenes import Scene

type Write = Callable[[slice, slice, np.ndarray], None]

_BYTE = 256


class MaskStyle(NamedTuple):
    """How classes are written: in the values of the masks that the model trained on."""

    values: np.ndarray
    """For each class, and last for nodata."""
    palette: np.ndarray | None
    """(256, 3), unless the values are greys that the eye can tell apart."""

    @staticmethod
    def of(coding: Coding) -> "MaskStyle":
        has_colours = max(coding.values) >= COLOUR
        values = list(range(len(coding.values)) if has_colours else coding.values)
        is_byte = min(values) >= 0 and max(values) < _BYTE and len(values) < _BYTE
        spare = [*(() if has_colours else coding.ignored), *range(_BYTE - 1 if is_byte else _BYTE**2 - 1, 0, -1)]
        nodata = next(value for value in spare if value not in values and 0 <= value < _BYTE ** (2 - is_byte))
        dtype = np.uint8 if is_byte else np.uint16 if min(values) >= 0 and max(values) < _BYTE**2 else np.int32
        palette = None
        if is_byte and (has_colours or coding.colours or max(values) < _BYTE // 2):
            palette = np.zeros((_BYTE, 3), np.uint8)
            palette[values] = (
                _rgb(coding.values)
                if has_colours
                else _rgb(coding.colours)
                if coding.colours
                else class_colours(len(values))
            )
        return MaskStyle(np.array([*values, nodata], dtype), palette)


def _rgb(values: Sequence[int]) -> list[tuple[int, ...]]:
    return [tuple((value - COLOUR).to_bytes(3)) if value >= COLOUR else (value,) * 3 for value in values]


def class_colours(count: int) -> np.ndarray:
    """The first class is black, as a background usually is."""
    colours = colormaps["hsv"](np.arange(count) * 0.381966 % 1, bytes=True)[:, :3]
    return np.concatenate([np.zeros((1, 3), np.uint8), colours[:-1]])


def suffix_for(scene: Scene, dtype: np.dtype) -> str:
    return ".tif" if scene.grid or math.prod(scene.size) > MOST_PIXELS or dtype == np.int32 else ".png"


@contextlib.contextmanager
def writing(
    path: Path, scene: Scene, dtype: np.dtype, nodata: float, palette: np.ndarray | None = None
) -> Iterator[Write]:
    """The file appears once it is whole. A PNG holds fractions in 16 bits, where 65,535 stands for 1."""
    with replacing(path) as partial:
        if path.suffix == ".png":
            values = np.empty(scene.size, dtype)
            yield lambda rows, columns, block: np.copyto(values[rows, columns], block)
            if dtype.kind == "f":
                Image.fromarray((np.nan_to_num(values) * 65535).round().astype(np.uint16)).save(
                    partial, "PNG", compress_level=1
                )
                return
            picture = Image.fromarray(values)
            if palette is not None:
                picture.putpalette(palette.tobytes())
            picture.save(partial, "PNG", **({"transparency": int(nodata)} if (values == nodata).any() else {}))
            return
        layout = {"height": scene.size[0], "width": scene.size[1], "count": 1, "dtype": dtype, "nodata": nodata}
        storage = {"driver": "GTiff", "tiled": True, "compress": "deflate", "zlevel": 1, "bigtiff": "if_safer"}
        with open_dataset(partial.absolute(), "w", **layout, **storage, **(scene.grid or {})) as dataset:
            if palette is not None:
                dataset.write_colormap(1, dict(enumerate(map(tuple, palette.tolist()))))
            yield lambda rows, columns, block: dataset.write(
                block, 1, window=((rows.start, rows.stop), (columns.start, columns.stop))
            )
