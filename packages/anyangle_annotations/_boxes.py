"""A box in its other forms."""

from collections.abc import Sequence

import torch

from anyangle.extend import box_corners


def centred(box: Sequence[float]) -> list[float]:
    """COCO's left, top, width and height, with the centre in place of the corner."""
    left, top, width, height = box
    return [left + width / 2, top + height / 2, width, height]


def corners(box: Sequence[float]) -> list[float]:
    """Of centre x, centre y, width, height and degrees anticlockwise, as a polygon: x, y, x, y, and so on."""
    return box_corners(torch.tensor([list(box)], dtype=torch.float64)).round(decimals=9).flatten().tolist()


def turned_object(x: float, y: float, width: float, height: float, clockwise: float) -> dict[str, object]:
    """As CVAT exports a rotated box."""
    return {"bbox": [x - width / 2, y - height / 2, width, height], "attributes": {"rotation": clockwise}}


def outlined_object(polygon: Sequence[float]) -> dict[str, object]:
    xs, ys = polygon[::2], polygon[1::2]
    return {"bbox": [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)], "segmentation": [list(polygon)]}
