"""COCO-format data sets, named by their path."""

import atexit
import contextlib
import functools
import json
import math
import os
import re
import tempfile
from collections.abc import Sequence
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import load_coco_json
from detectron2.data.detection_utils import create_keypoint_hflip_indices
from detectron2.structures import BoxMode
from detectron2.utils.file_io import PathManager

from anyangle._checks import listing

_SIDES = {"left": "right", "Left": "Right", "LEFT": "RIGHT", "l": "r", "L": "R"}
_LEFT = re.compile(r"left|Left|LEFT|(?<![A-Za-z])[lL](?![a-z])")


def register_dataset(name: str) -> str:
    """Register `"annotations.json::image_folder"` under that name, and return it. A known name is left alone.

    Without a folder, the images' file names start from the folder of the annotations.
    """
    if name in DatasetCatalog:
        return name
    path, _, folder = name.partition("::")
    folder = folder or os.path.dirname(path)  # noqa: PTH120 (pathlib would break iopath's prefixes)
    data = _read(path)
    # pycocotools reads files only, and trips on much that labelling tools write.
    with tempfile.NamedTemporaryFile("w", suffix=".json", delete=False) as clean:
        json.dump(data, clean)
    atexit.register(os.remove, clean.name)

    categories = sorted(data["categories"], key=lambda category: category["id"])
    names = [category["name"] for category in categories]
    MetadataCatalog.get(name).set(
        json_file=clean.name,
        image_root=folder,
        evaluator_type="coco",
        thing_classes=names,
        thing_dataset_id_to_contiguous_id={category["id"]: index for index, category in enumerate(categories)},
        stuff_classes=["background", *names],
        **_keypoint_metadata(categories),
    )
    DatasetCatalog.register(name, functools.partial(_records, clean.name, folder, name))
    return name


def _read(path: str) -> dict[str, Any]:
    if not PathManager.isfile(path):
        raise ValueError(f"The data set {path!r} is neither a registered name nor a file of COCO annotations.")
    try:
        with PathManager.open(path, "rb") as file:
            data = json.load(file)
        _tidy(data)
    except KeyError as error:
        raise ValueError(f"{path} is not in COCO format: the field {error} is missing.") from error
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not in COCO format: {error}.") from error
    return data


def _tidy(data: dict[str, Any]) -> None:
    data.setdefault("info", {})
    known = {}
    for kind, field, needed in (
        ("images", "image_id", ("file_name", "height", "width")),
        ("categories", "category_id", ("name",)),
    ):
        entries = [(entry["id"], *(entry[key] for key in needed)) for entry in data[kind]]
        known[field] = {entry[0] for entry in entries}
        if not entries or len(known[field]) < len(entries):
            raise ValueError(f"two of its {kind} share an id" if entries else f"it has no {kind}")
    for image in data["images"]:
        height, width = _numbers([image["height"], image["width"]], f"the size of {image['file_name']}")
        image.update(file_name=image["file_name"].replace("\\", "/"), height=int(height), width=int(width))
    annotations = data.get("annotations", ())
    unmarked = [0] * max((len(annotation.get("keypoints") or ()) for annotation in annotations), default=0)
    for number, annotation in enumerate(annotations, 1):
        for field, ids in known.items():
            if annotation[field] not in ids:
                raise ValueError(f"annotation {number} has the unknown {field} {annotation[field]!r}")
        box = _numbers(annotation["bbox"], f"the bbox of annotation {number}")
        if len(box) not in (4, 5):
            raise ValueError(f"annotation {number} has a bbox of {len(box)} numbers, not 4 or 5")
        # pycocotools never counts a match with id 0.
        annotation.update(id=number, bbox=box, iscrowd=int(annotation.get("iscrowd") or 0))
        annotation["area"] = float(annotation.get("area") or box[2] * box[3])
        if keypoints := _numbers(annotation.get("keypoints") or unmarked, f"the keypoints of annotation {number}"):
            annotation.update(keypoints=keypoints, num_keypoints=sum(seen > 0 for seen in keypoints[2::3]))


def _numbers(values: Sequence[Any], what: str) -> list[float]:
    with contextlib.suppress(TypeError, ValueError):
        numbers = [float(value) for value in values]
        if all(map(math.isfinite, numbers)):
            return numbers
    raise ValueError(f"{what} must be finite numbers, not {values}")


def _records(json_file: str, folder: str, name: str) -> list[dict[str, Any]]:
    records = load_coco_json(json_file, folder, name)
    for record in records:
        for annotation in record["annotations"]:
            if len(annotation["bbox"]) == 5:
                annotation["bbox_mode"] = BoxMode.XYWHA_ABS
    return records


def _keypoint_metadata(categories: list[dict[str, Any]]) -> dict[str, Any]:
    category = next((category for category in categories if category.get("keypoints")), None)
    if category is None:
        return {}
    names = category["keypoints"]
    mirrored = {name: _LEFT.sub(lambda side: _SIDES[side[0]], name) for name in names}
    pairs = [(left, right) for left, right in mirrored.items() if left != right and right in names]
    if "keypoint_flip_map" in category:
        pairs = [tuple(pair) for pair in category["keypoint_flip_map"]]
    elif not pairs:  # Nothing tells which points swap, if any.
        return {"keypoint_names": names}
    return {"keypoint_names": names, "keypoint_flip_map": pairs}


def keypoint_flip_of(datasets: Sequence[str]) -> list[int]:
    """For each keypoint, the one that it becomes in a mirror."""
    for name in datasets:
        if PathManager.isfile(name.partition("::")[0]):
            register_dataset(name)
        if MetadataCatalog.get(name).get("keypoint_flip_map") is not None:
            return create_keypoint_hflip_indices(name)
    raise ValueError(
        f"A mirror swaps keypoints, and no data set says which ({listing(datasets)}). "
        "Name them left and right, or give the category a keypoint_flip_map: a list of pairs of names."
    )
