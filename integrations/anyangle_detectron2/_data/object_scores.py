"""Detectron2's COCO evaluators, for the annotations that they would stop at or miscount."""

import copy
from typing import Any

import numpy as np
import torch
from detectron2 import evaluation
from detectron2.evaluation.coco_evaluation import COCOevalMaxDets
from detectron2.evaluation.rotated_coco_evaluation import RotatedCOCOeval
from detectron2.structures import RotatedBoxes, pairwise_iou_rotated
from numpy.typing import NDArray

from anyangle_detectron2._data.outlines import box_as_mask, rotated_box

COCO_DETECTION_LIMIT = 100


class BoxEvaluator(evaluation.COCOEvaluator):  # type: ignore[misc]
    """Boxes, masks and keypoints. An object without a mask counts for boxes, and is ignored for masks."""

    _coco_api: Any
    _tasks: Any

    def _eval_predictions(self, predictions: list[Any], img_ids: Any = None) -> None:
        truth, tasks = self._coco_api, self._tasks
        found = [each for prediction in predictions for each in prediction["instances"]]
        try:
            for task in sorted(tasks or self._tasks_from_predictions(found)):
                self._coco_api, self._tasks = _with_masks(truth) if task == "segm" else truth, (task,)
                # The base writes the data set's category ids into what it is given.
                super()._eval_predictions([{"instances": [dict(each) for each in found]}], img_ids)
        finally:
            self._coco_api, self._tasks = truth, tasks


def _with_masks(truth: Any) -> Any:
    truth = copy.copy(truth)
    annotations = [
        each if each.get("segmentation") else {**each, "segmentation": box_as_mask(each), "iscrowd": 1}
        for each in truth.anns.values()
    ]
    truth.dataset = {**truth.dataset, "annotations": annotations}
    truth.createIndex()
    return truth


class RotatedBoxEvaluator(evaluation.RotatedCOCOEvaluator):  # type: ignore[misc]
    """The base counts 100 detections whatever its limit, and takes neither crowds nor a mix of kinds of box."""

    def _evaluate_predictions_on_coco(self, coco_gt: Any, coco_results: list[Any]) -> Any:
        for annotation in coco_gt.anns.values():
            annotation["bbox"] = rotated_box(annotation)
        scores = _RotatedScores(coco_gt, coco_gt.loadRes(coco_results), iouType="bbox")
        scores.params.maxDets = self._max_dets_per_image
        scores.evaluate()
        scores.accumulate()
        scores.summarize()
        return scores


class _RotatedScores(COCOevalMaxDets, RotatedCOCOeval):  # type: ignore[misc]
    def compute_iou_dt_gt(self, dt: list[Any], gt: list[Any], is_crowd: list[int]) -> NDArray[Any]:
        found, true = (
            RotatedBoxes(torch.tensor([rotated_box({"bbox": box}) for box in boxes]).reshape(-1, 5))
            for boxes in (dt, gt)
        )
        ious, areas = pairwise_iou_rotated(found, true), found.area()[:, None]
        # As for upright boxes, a detection matches a crowd by the share of itself that lies within it.
        shares = ious * (areas + true.area()) / (1 + ious) / areas.clamp(min=1e-9)
        return np.where(np.array(is_crowd, bool), shares.numpy(), ious.numpy())
