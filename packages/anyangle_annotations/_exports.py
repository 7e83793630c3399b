"""From COCO files as labelling tools export them to the strict form that Detectron2 and pycocotools read."""

import contextlib
import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools import mask as rle

from anyangle_annotations._boxes import centred, corners

Entry = dict[str, Any]

_PIXELS_OF_ROUNDING = 1.5


def tidy(data: Entry) -> None:
    """In place. An image's size stays None where the file has none."""
    data.setdefault("info", {})
    known = {}
    for kind, field, needed in (("images", "image_id", "file_name"), ("categories", "category_id", "name")):
        known[field] = {entry["id"]: entry[needed] for entry in data[kind]}
        if not data[kind] or len(known[field]) < len(data[kind]):
            raise ValueError(f"two of its {kind} share an id" if data[kind] else f"it has no {kind}")
    data["categories"].sort(key=lambda category: category["id"])
    for category in data["categories"]:
        if category["name"] is None:
            raise ValueError(f"category {category['id']} has no name")
        category["name"] = str(category["name"])  # The evaluator would fail on a digit, once the run is over.
    for image in data["images"]:
        size = _numbers([image.get("height") or 0, image.get("width") or 0], f"the size of {image['file_name']}")
        height, width = (int(side) or None for side in size)
        image.update(file_name=image["file_name"].replace("\\", "/"), height=height, width=width)

    annotations = data.get("annotations", ())
    if brushed := sum(map(_is_brushed, annotations)):
        logging.getLogger("detectron2").info("%d masks from CVAT are read as objects, not as crowds.", brushed)
    unmarked = [0] * max((len(annotation.get("keypoints") or ()) for annotation in annotations), default=0)
    for number, annotation in enumerate(annotations, 1):
        for field, ids in known.items():
            if annotation[field] not in ids:
                raise ValueError(f"annotation {number} has the unknown {field} {annotation[field]!r}")
        annotation["id"] = number  # pycocotools never counts a match with id 0.
        _tidy_object(annotation, f"annotation {number}")
        if keypoints := _numbers(annotation.get("keypoints") or unmarked, f"the keypoints of annotation {number}"):
            annotation.update(keypoints=keypoints, num_keypoints=sum(seen > 0 for seen in keypoints[2::3]))


def _tidy_object(annotation: Entry, what: str) -> None:
    box = _numbers(annotation["bbox"], f"the bbox of {what}")
    if len(box) not in (4, 5):
        raise ValueError(f"{what} has a bbox of {len(box)} numbers, not 4 or 5")
    is_crowd = _is_set(annotation.get("iscrowd")) and not _is_brushed(annotation)
    # A crowd is COCO's way to ignore an object: it is not trained on, and to find it is neither right nor wrong.
    is_ignored = _is_set(annotation.pop("ignore", 0))
    annotation.update(bbox=box, iscrowd=int(is_crowd or is_ignored), is_ignored=is_ignored)
    annotation["area"] = float(annotation.get("area") or box[2] * box[3])
    if mask := _mask(annotation.pop("segmentation", None), f"the segmentation of {what}"):
        annotation["segmentation"] = mask
    (clockwise,) = _numbers([_attributes(annotation).get("rotation") or 0], f"the rotation of {what}")
    if clockwise % 360 and len(box) == 5:
        raise ValueError(f"{what} has two angles, in its bbox and in its attributes")
    # A turned ellipse is exported as a mask, with the box around that mask.
    if clockwise % 360 and not (mask and np.allclose(_extent(mask), box, rtol=0, atol=_PIXELS_OF_ROUNDING)):
        annotation["rotated_bbox"] = [*centred(box), (180 - clockwise) % 360 - 180]


def enclose_turned_boxes(data: Entry) -> None:
    """Make the `bbox` of each turned box the upright one around it, as far as that lies in the image."""
    sizes = {image["id"]: (image["width"], image["height"]) for image in data["images"]}
    for annotation in data.get("annotations", ()):
        if "rotated_bbox" in annotation:
            points = np.reshape(corners(annotation["rotated_bbox"]), (-1, 2)).clip(0, sizes[annotation["image_id"]])
            annotation["bbox"] = _extent([points.ravel().tolist()])


def grouping_ids(data: Entry) -> set[Any]:
    """Of the categories that have no objects and are the supercategory of others, as Roboflow's first one."""
    categories, used = data["categories"], {annotation["category_id"] for annotation in data.get("annotations", ())}
    parents = {category.get("supercategory") for category in categories}
    return {
        category["id"]
        for category in categories
        # COCO's person is its own supercategory, and a class.
        if category["id"] not in used and category["name"] in parents - {category.get("supercategory")}
    }


def _attributes(annotation: Entry) -> Entry:
    return attributes if isinstance(attributes := annotation.get("attributes"), dict) else {}


def _is_brushed(annotation: Entry) -> bool:
    """CVAT, known by its attribute `occluded`, marks every painted mask as a crowd."""
    attributes, is_painted = _attributes(annotation), isinstance(annotation.get("segmentation"), dict)
    is_marked = _is_set(annotation.get("iscrowd")) and not _is_set(attributes.get("is_crowd"))
    return is_painted and is_marked and "occluded" in attributes


def _is_set(flag: Any) -> bool:
    return bool(int(flag or 0))


def _mask(segmentation: Any, what: str) -> Any:
    """Run lengths, or the polygons that have an inside."""
    if not segmentation:
        return None
    if isinstance(segmentation, dict):
        return {"size": [int(side) for side in segmentation["size"]], "counts": segmentation["counts"]}
    polygons = [
        _numbers(part, what) for part in (segmentation if isinstance(segmentation[0], list) else [segmentation])
    ]
    if any(len(polygon) % 2 and len(polygon) > 6 for polygon in polygons):
        raise ValueError(f"{what} has a polygon with an odd count of numbers")
    return [polygon for polygon in polygons if len(polygon) >= 6]


def _extent(mask: Any) -> list[float]:
    if isinstance(mask, dict):
        return rle.toBbox(rle.frPyObjects(mask, *mask["size"]) if isinstance(mask["counts"], list) else mask).tolist()
    points = np.concatenate(mask).reshape(-1, 2)
    return [*points.min(0).tolist(), *np.ptp(points, axis=0).tolist()]


def _numbers(values: Sequence[Any], what: str) -> list[float]:
    with contextlib.suppress(TypeError, ValueError):
        numbers = [float(value) for value in values]
        if all(map(math.isfinite, numbers)):
            return numbers
    raise ValueError(f"{what} must be finite numbers, not {values}")
