"""An annotation's box in its other forms."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from detectron2.structures import BoxMode


def rotated_box(annotation: dict[str, Any]) -> list[float]:
    """Centre x, centre y, width, height, and degrees anticlockwise, whichever kind of box the object has."""
    box = annotation.get("rotated_bbox", annotation["bbox"])
    if len(box) == 5:
        return list(box)
    left, top, width, height = BoxMode.convert(box, annotation.get("bbox_mode", BoxMode.XYWH_ABS), BoxMode.XYWH_ABS)
    return [left + width / 2, top + height / 2, width, height, 0.0]


def corners(box: Sequence[float]) -> list[float]:
    """Of a rotated box, as a polygon: x, y, x, y, and so on."""
    x, y, width, height, degrees = box
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    offsets = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * [width / 2, height / 2]
    return np.round(offsets @ [[cos, -sin], [sin, cos]] + [x, y], 9).ravel().tolist()


def box_as_mask(annotation: dict[str, Any]) -> list[list[float]]:
    return [corners(rotated_box(annotation))]
