"""An annotation's box in its other forms."""

from typing import Any

from detectron2.structures import BoxMode

from anyangle_annotations import corners


def rotated_box(annotation: dict[str, Any]) -> list[float]:
    """Centre x, centre y, width, height, and degrees anticlockwise, whichever kind of box the object has."""
    box = annotation.get("rotated_bbox", annotation["bbox"])
    if len(box) == 5:
        return list(box)
    left, top, width, height = BoxMode.convert(box, annotation.get("bbox_mode", BoxMode.XYWH_ABS), BoxMode.XYWH_ABS)
    return [left + width / 2, top + height / 2, width, height, 0.0]


def box_as_mask(annotation: dict[str, Any]) -> list[list[float]]:
    return [corners(rotated_box(annotation))]
