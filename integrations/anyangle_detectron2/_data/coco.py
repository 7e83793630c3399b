"""Data sets that are named by their path."""

import atexit
import functools
import itertools
import json
import os
import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import load_coco_json
from detectron2.data.detection_utils import create_keypoint_hflip_indices
from detectron2.structures import BoxMode
from detectron2.utils.file_io import PathManager

from anyangle.extend import listing
from anyangle_annotations import grouping_ids, is_annotations, read_annotations
from anyangle_detectron2._data.images import read_image

_SIDES = {"left": "right", "Left": "Right", "LEFT": "RIGHT", "l": "r", "L": "R"}
_LEFT = re.compile(r"left|Left|LEFT|(?<![A-Za-z])[lL](?![a-z])")


def register_dataset(name: str) -> str:
    """Register `"annotations.json::image_folder"` under that name, and return it. A known name is left alone.

    The annotations may also be a folder of Pascal VOC or YOLO files, or a list in VOC's `ImageSets`.
    Without a folder, the images are looked for beside the annotations, and where labelling tools export them.
    """
    if name not in DatasetCatalog:
        _register(name, Counter())
    return name


def keep_classes(name: str, classes: Counter[str]) -> None:
    """Of a registered file's categories that only group others, make those classes that are among these."""
    metadata = MetadataCatalog.get(name)
    if (listed := metadata.get("categories")) is not None:
        names = [label for (label, _), is_kept in zip(listed, _kept(listed, classes), strict=True) if is_kept]
        if names != metadata.thing_classes:
            _register(name, classes)


def _kept(listed: list[tuple[str, bool]], classes: Counter[str]) -> list[bool]:
    # Roboflow's group may have the name of one of its members.
    spare = classes - Counter(name for name, is_group in listed if not is_group)
    return [not is_group or name in spare for name, is_group in listed]


def _register(name: str, classes: Counter[str]) -> None:
    path, _, folder = name.partition("::")
    data = _read(path, folder)
    groups = grouping_ids(data)
    listed = [(category["name"], category["id"] in groups) for category in data["categories"]]
    categories = data["categories"] = list(itertools.compress(data["categories"], _kept(listed, classes)))
    # pycocotools reads files only, and trips on much that labelling tools write.
    with tempfile.NamedTemporaryFile("w", suffix=".json", delete=False) as clean:
        json.dump(data, clean)
    atexit.register(os.remove, clean.name)

    names = [category["name"] for category in categories]
    classes_by_id = {category["id"]: index for index, category in enumerate(categories)}
    fields = {
        "json_file": clean.name,
        "image_root": folder or os.path.dirname(path),  # noqa: PTH120
        "evaluator_type": "coco",
        "categories": listed,
        "thing_classes": names,
        "thing_dataset_id_to_contiguous_id": classes_by_id,
        "stuff_classes": ["background", *names],
        **_keypoint_metadata(categories),
    }
    vars(MetadataCatalog.get(name)).update(fields)  # Its `set` refuses to replace a value.
    DatasetCatalog.pop(name, None)
    DatasetCatalog.register(name, functools.partial(_records, clean.name, classes_by_id))


def names_annotations(name: str) -> bool:
    path = name.partition("::")[0]
    return PathManager.isfile(path) or is_annotations(path)


def _read(path: str, folder: str) -> dict[str, Any]:
    if not names_annotations(path):
        raise ValueError(
            f"The data set {path!r} is neither a registered name nor a file of COCO annotations, nor a folder of "
            "Pascal VOC or YOLO ones."
        )
    local = PathManager.get_local_path(path)
    return read_annotations(path, folder, lambda image: read_image(image).size[::-1], PathManager.isfile, local)


def _records(json_file: str, classes_by_id: dict[Any, int]) -> list[dict[str, Any]]:
    # Given the set's name, it maps the ids itself, and warns at every call unless they count from 1.
    records = load_coco_json(json_file, "", extra_annotation_keys=["rotated_bbox", "is_ignored"])
    for record in records:
        for annotation in record["annotations"]:
            annotation["category_id"] = classes_by_id[annotation["category_id"]]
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
        if names_annotations(name):
            register_dataset(name)
        if MetadataCatalog.get(name).get("keypoint_flip_map") is not None:
            return create_keypoint_hflip_indices(name)
    raise ValueError(
        f"A mirror swaps keypoints, and no data set says which ({listing(datasets)}). "
        "Name them left and right, or give the category a keypoint_flip_map: a list of pairs of names."
    )
