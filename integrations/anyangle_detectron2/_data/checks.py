"""Whether the annotations give a model what it needs. What cannot work is refused before the first step."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from detectron2.data import DatasetCatalog
from detectron2.structures import BoxMode


@dataclass(frozen=True)
class Needs:
    objects: bool = True
    masks: str | None = None
    """`"polygon"` or `"bitmask"`, for instance masks."""
    semantic: bool = False
    keypoints: int = 0
    rotated_boxes: bool = False


def check_annotations(train: Sequence[str], test: Sequence[str], needs: Needs) -> None:
    is_labelled = {name: _check(name, needs) for name in dict.fromkeys((*train, *test))}
    if train and not any(is_labelled[name] for name in train):
        raise ValueError(f"There is nothing to train on: {' and '.join(train)} has no annotations.")


def _check(dataset: str, needs: Needs) -> bool:
    """It returns whether the set has any labels."""
    records = DatasetCatalog.get(dataset)
    found = [(record, each) for record in records for each in record.get("annotations", ())]
    for record, each in found:
        if not each.get("iscrowd") and (reason := _problem(each, needs)):
            raise ValueError(f"In {dataset}, an object in {record['file_name']} {reason}.")

    objects = [(record, each) for record, each in found if not each.get("iscrowd")]
    masked = [each for _, each in found if each.get("segmentation")]
    are_all_masks_crowds = bool(masked) and all(each.get("iscrowd") for each in masked)
    if needs.objects and found and (not objects or (needs.masks and are_all_masks_crowds)):
        raise ValueError(
            f"In {dataset}, every {'mask' if objects else 'object'} is marked as a crowd or as ignored, and those are "
            "neither trained on nor scored. Set iscrowd and ignore to 0 for each single object."
        )
    if needs.semantic and masked and all(each.get("is_ignored") for each in masked):
        raise ValueError(f"In {dataset}, every mask is marked as ignored, so only the background would count.")
    log = logging.getLogger("detectron2")
    if needs.objects and len(objects) < len(found):
        log.info("In %s, %d of %d annotations are crowds or ignored.", dataset, len(found) - len(objects), len(found))

    painted = [(record, each) for record, each in found if needs.semantic and "sem_seg_file_name" not in record]
    if bare := [record for record, each in (objects if needs.masks else painted) if not each.get("segmentation")]:
        first = bare[0]["file_name"]
        if not masked:
            raise ValueError(f"In {dataset}, an object in {first} has no segmentation, nor has any other one.")
        log.warning(
            "In %s, %d objects have no mask, the first in %s. Only their boxes count.", dataset, len(bare), first
        )
    return bool(found) or any("sem_seg_file_name" in record for record in records)


def _problem(annotation: dict[str, Any], needs: Needs) -> str | None:
    if isinstance(annotation.get("segmentation"), dict) and needs.masks == "polygon":
        return "has a run-length mask, which needs INPUT.MASK_FORMAT bitmask"
    if annotation["bbox_mode"] == BoxMode.XYWHA_ABS and not needs.rotated_boxes:
        return "has a rotated box, which needs rotated_rcnn.yaml"
    if needs.keypoints and len(annotation.get("keypoints", ())) != 3 * needs.keypoints:
        return f"does not have {needs.keypoints} keypoints"
    return None
