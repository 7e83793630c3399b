"""From a data set's record to a model's input, for every task."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from detectron2.data import detection_utils as utils
from detectron2.data import transforms
from detectron2.structures import Instances, polygons_to_bitmask
from detectron2.utils.file_io import PathManager
from numpy.typing import NDArray
from PIL import Image
from pycocotools import mask as rle

from anyangle.extend import Pair, move_boxes
from anyangle_detectron2._data.images import read_image
from anyangle_detectron2._data.outlines import box_as_mask, rotated_box

Record = dict[str, Any]


@dataclass
class RotationMapper:
    """Detectron2's `DatasetMapper`, with what turned images and rotated boxes need.

    Args:
        masks: `"polygon"` or `"bitmask"` to train on instance masks.
        keypoint_flip: For each keypoint, the one that it becomes in a mirror.
        semantic: Whether to train on semantic labels. A record without a file of them gets its masks painted.
        ignore_value: The semantic label of an ignored object, and within the box of one that has no mask.
    """

    is_train: bool
    augmentations: Sequence[Any]
    image_format: str
    masks: str | None = None
    keypoints: bool = False
    keypoint_flip: Sequence[int] | None = None
    rotated_boxes: bool = False
    semantic: bool = False
    proposal_topk: int | None = None
    ignore_value: int = 255

    def __call__(self, record: Record) -> Record:
        record = copy.deepcopy(record)
        image = utils.convert_PIL_to_numpy(read_image(record["file_name"]), self.image_format)
        utils.check_image_size(record, image)
        inputs = transforms.AugInput(
            image, sem_seg=semantic_labels(record, self.ignore_value) if self.semantic and self.is_train else None
        )
        transform = transforms.AugmentationList(list(self.augmentations))(inputs)
        size = inputs.image.shape[:2]
        record["image"] = torch.from_numpy(inputs.image.transpose(2, 0, 1).copy())
        if self.proposal_topk is not None:
            utils.transform_proposals(record, size, transform, proposal_topk=self.proposal_topk)
        annotations = record.pop("annotations", None)
        if not self.is_train:
            return record
        record["height"], record["width"] = size  # Batches are grouped by these, and a turn swaps them.
        if inputs.sem_seg is not None:
            record["sem_seg"] = torch.from_numpy(inputs.sem_seg.astype(np.int64))
        if annotations is not None:
            objects = [annotation for annotation in annotations if not annotation.get("iscrowd")]
            make = _rotated_instances if self.rotated_boxes else self._instances
            record["instances"] = make(objects, transform, size)
        return record

    def _instances(self, objects: list[Record], transform: Any, size: Pair) -> Instances:
        is_tilted = any(getattr(step, "degrees", 0) % 90 for step in transform.transforms)
        is_cropped = any(isinstance(step, transforms.CropTransform) for step in transform.transforms)
        has_mask = torch.tensor([bool(each.get("segmentation")) for each in objects], dtype=torch.bool)
        has_outline = has_mask | torch.tensor(["rotated_bbox" in each for each in objects], dtype=torch.bool)
        # Only its outline tells the box of an object that is tilted or cut.
        boxes_from_outlines = (is_tilted or is_cropped) and bool(has_outline.any())
        for each in objects:
            if self.masks or boxes_from_outlines:
                each["segmentation"] = each.get("segmentation") or box_as_mask(each)
            else:
                each.pop("segmentation", None)
            if not self.keypoints:
                each.pop("keypoints", None)
            utils.transform_instance_annotations(each, transform, size, keypoint_hflip_indices=self.keypoint_flip)
        instances = utils.annotations_to_instances(objects, size, self.masks or "bitmask")
        if boxes_from_outlines:
            instances.gt_boxes.tensor[has_outline] = instances.gt_masks.get_bounding_boxes().tensor[has_outline]
            instances.gt_boxes.clip(size)
            if not self.masks:
                instances.remove("gt_masks")
        if self.masks:
            instances.gt_has_mask = has_mask  # The mask loss passes over the others, whose masks are their boxes.
        return utils.filter_empty_instances(instances)


def _rotated_instances(objects: list[Record], transform: Any, size: Pair) -> Instances:
    boxes = torch.tensor([rotated_box(each) for each in objects], dtype=torch.float64)
    boxes = move_boxes(
        lambda points: torch.as_tensor(transform.apply_coords(points.numpy().copy())), boxes.reshape(-1, 5)
    )
    inside = [
        {**each, "bbox": box}
        for each, box in zip(objects, boxes.tolist(), strict=True)
        if 0 <= box[0] <= size[1] and 0 <= box[1] <= size[0]
    ]
    return utils.filter_empty_instances(utils.annotations_to_instances_rotated(inside, size))


def semantic_labels(record: Record, ignore_value: int = 255) -> NDArray[Any]:
    """From the record's file of labels, or else from its masks: 0 is the background, and small ones lie on top."""
    if "sem_seg_file_name" in record:
        with PathManager.open(record["sem_seg_file_name"], "rb") as file:
            return _resizable(np.asarray(Image.open(file)))
    size = record["height"], record["width"]
    masks = [
        (polygons_to_bitmask(mask, *size) if isinstance(mask, list) else rle.decode(mask) > 0, each)
        for each in record["annotations"]
        if (mask := each.get("segmentation"))
    ]
    labels = np.zeros(size, np.int32)
    for each in record["annotations"]:
        if not each.get("segmentation"):
            labels[polygons_to_bitmask(box_as_mask(each), *size)] = ignore_value
    for mask, each in sorted(masks, key=lambda pair: -pair[0].sum()):
        labels[mask] = ignore_value if each.get("is_ignored") else each["category_id"] + 1
    return _resizable(labels)


def _resizable(labels: NDArray[Any]) -> NDArray[Any]:
    """Detectron2 resizes no wide integers."""
    return labels.astype(np.uint8 if labels.min() >= 0 and labels.max() < 256 else np.float32)
