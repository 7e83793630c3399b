"""COCO's average precision of boxes, by pycocotools."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor

from anyangle_cli._audit.truth import Truth

_USUAL_LIMIT = 100


class Detections(NamedTuple):
    boxes: Tensor
    labels: Tensor
    scores: Tensor


def average_precision(images: Sequence[tuple[Truth, Detections]]) -> float:
    """Over the classes that occur, and over IoU from 0.5 to 0.95. Over 100 detections count where more are true."""
    labels = sorted({label for truth, _ in images for label in truth.labels.tolist()})

    def data_set(side: int, field: str) -> Any:
        coco, rows = COCO(), list[dict[str, Any]]()
        for number, pair in enumerate(images):
            for (x0, y0, x1, y1), label, value in zip(*(each.tolist() for each in pair[side]), strict=True):
                box = {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": max(0, (x1 - x0) * (y1 - y0))}
                rows.append({"id": len(rows) + 1, "image_id": number, "category_id": label, field: value, **box})
        listed = {
            "images": [{"id": each} for each in range(len(images))],
            "categories": [{"id": each} for each in labels],
        }
        coco.dataset = {"annotations": rows, **listed}
        coco.createIndex()
        return coco

    if not labels:
        return 0.0
    with contextlib.redirect_stdout(io.StringIO()):
        scorer = COCOeval(data_set(0, "iscrowd"), data_set(1, "score"), "bbox")
        scorer.params.areaRng, scorer.params.areaRngLbl = [[0, float("inf")]], ["all"]
        most = max(len(truth.labels) for truth, _ in images)
        scorer.params.maxDets = [_USUAL_LIMIT if most <= _USUAL_LIMIT else 2 * most]
        scorer.evaluate()
        scorer.accumulate()
    precision = scorer.eval["precision"]
    return float(precision[precision >= 0].mean()) if (precision >= 0).any() else 0.0
