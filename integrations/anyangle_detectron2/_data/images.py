"""A data set's images: where they are, what they hold, and whether all can be read."""

# pathlib would break iopath's prefixes.
# ruff: noqa: PTH100, PTH112, PTH117, PTH118, PTH119, PTH120, PTH122

import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import parse_qs, unquote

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


def usual_folders(annotations: str) -> list[str]:
    """Beside the file (Roboflow), in images/ (Label Studio), in ../images/ (CVAT) or in ../train2017/ (COCO)."""
    folder, name = os.path.split(annotations)
    folders = [folder, os.path.join(folder, "images")]
    if os.path.basename(os.path.abspath(folder)) == "annotations":
        root = os.path.dirname(folder) if "://" in folder else os.path.join(folder, os.pardir)
        subset = re.sub(r"^(instances|person_keypoints)_", "", os.path.splitext(name)[0])
        folders += [os.path.join(root, "images", subset), os.path.join(root, "images"), os.path.join(root, subset)]
    return folders


def find_images(names: Iterable[str], folders: Sequence[str]) -> dict[str, str]:
    """The path for each file name. A name that leads nowhere starts from the first folder."""
    paths = {name: _find(name, folders) for name in names}
    owners: dict[str, str] = {}
    for name, path in paths.items():
        owner = owners.setdefault(os.path.normpath(path), name)
        if os.path.normpath(owner) != os.path.normpath(name):
            raise ValueError(f"The images {owner} and {name} both lead to {path}. Keep them in folders of those names.")
    return paths


def _find(name: str, folders: Sequence[str]) -> str:
    is_web_address = name.startswith(("http://", "https://"))  # iopath would download it.
    written = os.path.join(folders[0] or ("." if is_web_address else ""), name)
    if PathManager.isfile(written):
        return written
    # With its folder in place, the file is just missing, and one of its name elsewhere is another image.
    if "/" in name.removeprefix("./") and not os.path.isabs(name) and os.path.isdir(os.path.dirname(written)):
        return written
    for ending in _endings(name):
        found = [path for folder in folders if PathManager.isfile(path := os.path.join(folder, ending))]
        if len(found) > 1:
            raise ValueError(
                f"The image {name} may be {' or '.join(found)}. Say which, as in annotations.json::folder."
            )
        if found:
            return found[0]
    return written


def _endings(name: str) -> Iterator[str]:
    """Of a path or address on the labelling server, the longest first."""
    address, _, query = name.partition("?")
    decoded = parse_qs(query).get("d", [unquote(address)])[0]  # Label Studio serves local files as ?d=path.
    for spelling in dict.fromkeys((name, decoded)):
        parts = [part for part in spelling.split("/") if part not in ("", ".", "..")]
        yield from ("/".join(parts[start:]) for start in range(len(parts)))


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
