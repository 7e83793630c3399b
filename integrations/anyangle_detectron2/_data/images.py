"""A data set's images: where they are, what they hold, and whether all can be read."""

import logging
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from detectron2.data import DatasetCatalog
from detectron2.utils import comm
from detectron2.utils.file_io import PathManager
from PIL import Image

from anyangle.extend import in_8_bits, upright

_MOST_PROBLEMS_SHOWN = 5


def read_image(path: str) -> Image.Image:
    if not PathManager.isfile(path):
        raise ValueError(f"The image {path} does not exist. Give the images' folder, as in annotations.json::folder.")
    try:
        with PathManager.open(path, "rb") as file:
            return upright(in_8_bits(Image.open(file)))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot read {path} as an image: {error}") from error


def check_images(datasets: Iterable[str]) -> None:
    """Decode every image now, so that none can end the run hours later."""
    for name in dict.fromkeys(datasets):
        records = DatasetCatalog.get(name)
        logging.getLogger("detectron2").info("Checking the %d images of %s ...", len(records), name)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            own = [*filter(None, pool.map(_problem, records[comm.get_rank() :: comm.get_world_size()]))]
        if problems := [problem for share in comm.all_gather(own) for problem in share]:
            shown = "\n".join(problems[:_MOST_PROBLEMS_SHOWN])
            raise ValueError(f"In {name}, {len(problems)} of {len(records)} images cannot be used.\n{shown}")


def _problem(record: dict[str, Any]) -> str | None:
    path = record["file_name"]
    try:
        width, height = read_image(path).size
        sizes = {"its annotations say": (record.get("width", width), record.get("height", height))}
        if labels := record.get("sem_seg_file_name"):
            with PathManager.open(labels, "rb") as file:
                sizes[f"{labels} is"] = Image.open(file).copy().size
    except (OSError, ValueError) as error:
        return str(error)
    for each in record.get("annotations", ()):
        if isinstance(mask := each.get("segmentation"), dict) and tuple(mask["size"]) != (height, width):
            sizes["one of its masks is"] = tuple(mask["size"][::-1])
    for source, size in sizes.items():
        if size != (width, height):
            hint = " Was it labelled without its EXIF orientation?" if size == (height, width) else ""
            return f"{path} is {width}×{height}, and {source} {size[0]}×{size[1]}.{hint}"
    return None
