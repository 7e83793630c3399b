"""One reader of annotated objects, for the command and for Detectron2: COCO JSON, Pascal VOC and YOLO."""

from anyangle_annotations._boxes import corners
from anyangle_annotations._exports import grouping_ids
from anyangle_annotations._read import is_annotations, read_annotations

__all__ = ["corners", "grouping_ids", "is_annotations", "read_annotations"]
