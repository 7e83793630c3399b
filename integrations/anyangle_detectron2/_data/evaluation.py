"""Semantic scores. Detectron2's own evaluator needs a file of labels for each image, and fails on today's NumPy."""

from typing import Any

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm

from anyangle_detectron2._data.mapper import semantic_labels


class SemanticEvaluator(DatasetEvaluator):  # type: ignore[misc]
    """Each class's IoU, their mean, and the pixel accuracy, in percent."""

    def __init__(self, dataset: str, ignore_value: int) -> None:
        self.records = {record["file_name"]: record for record in DatasetCatalog.get(dataset)}
        self.names = MetadataCatalog.get(dataset).stuff_classes
        self.ignore_value = ignore_value

    def reset(self) -> None:
        self.confusion = np.zeros((len(self.names), len(self.names)), np.int64)

    def process(self, inputs: list[Any], outputs: list[Any]) -> None:
        for given, output in zip(inputs, outputs, strict=True):
            truth = semantic_labels(self.records[given["file_name"]], self.ignore_value).astype(np.int64)
            pairs = (truth * len(self.names) + output["sem_seg"].argmax(0).cpu().numpy())[truth != self.ignore_value]
            self.confusion += np.bincount(pairs, minlength=self.confusion.size).reshape(self.confusion.shape)

    def evaluate(self) -> dict[str, Any]:
        confusion = np.sum(comm.all_gather(self.confusion), axis=0)
        right, present = confusion.diagonal(), confusion.sum(1) > 0
        ious = 100 * right[present] / (confusion.sum(0) + confusion.sum(1) - right)[present]
        by_class = {f"IoU-{name}": float(iou) for name, iou in zip(np.array(self.names)[present], ious, strict=True)}
        return {"sem_seg": {"mIoU": float(ious.mean()), "pACC": float(100 * right.sum() / confusion.sum()), **by_class}}
