"""An image's true objects, as each view shows them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from pycocotools import mask as rle
from torch import Tensor

from anyangle.extend import Pair, View, box_corners, enclosing_boxes, move_boxes, move_points, size_in_view

_LEAST_SEEN = 0.5
"""Of an object's area. With less of it on the canvas, to find it is neither right nor wrong."""
_ACROSS = 48
"""Points across a shape, by which the part of it that a tilt cuts off is judged."""

MASKS, ROTATED, ELLIPSES = "masks", "rotated boxes", "the ellipses inside their boxes"


class Truth(NamedTuple):
    boxes: Tensor
    labels: Tensor
    is_ignored: Tensor


class Shape(NamedTuple):
    box: Tensor
    label: int
    is_ignored: bool
    source: str
    inside: Tensor
    """Points that are spread evenly over it."""
    outline: Tensor


def shape_in_box(box: Tensor, label: int, is_ignored: bool = False) -> Shape:
    """A rotated box is the object's own shape. An upright one holds a rounder object, whose corners are empty."""
    corners, steps = box_corners(box[None])[0], (torch.arange(_ACROSS, dtype=torch.float64) + 0.5) / _ACROSS * 2 - 1
    inside, angles = torch.cartesian_prod(steps, steps), torch.arange(360, dtype=torch.float64).deg2rad()
    middle, axes = corners.mean(0), torch.stack([corners[1] - corners[0], corners[3] - corners[0]]) / 2
    if len(box) == 5:
        return Shape(enclosing_boxes(box[None])[0], label, is_ignored, ROTATED, middle + inside @ axes, corners)
    inside, outline = inside[inside.norm(dim=1) <= 1], torch.stack([angles.cos(), angles.sin()], 1)
    return Shape(box.double(), label, is_ignored, ELLIPSES, middle + inside @ axes, middle + outline @ axes)


def shape_of(annotation: Mapping[str, Any], label: int, size: Pair) -> Shape:
    box = torch.tensor(annotation.get("rotated_bbox", annotation["bbox"]), dtype=torch.float64)
    box = box if len(box) == 5 else torch.cat([box[:2], box[:2] + box[2:]])
    shape = shape_in_box(box, label, bool(annotation["iscrowd"]))
    if not (given := annotation.get("segmentation")):
        return shape
    is_packed = isinstance(given, dict) and not isinstance(given["counts"], list)
    packed = given if is_packed else rle.frPyObjects(given, *size)
    pixels = rle.decode(rle.merge(packed) if isinstance(packed, list) else packed).astype(bool)
    if not len(inside := torch.from_numpy(np.argwhere(pixels)[:, ::-1] + 0.5)):
        return shape
    rows, columns = np.diff(np.pad(pixels, ((0, 0), (1, 1)))).nonzero()
    outline = torch.from_numpy(np.stack([np.tile(columns, 2), np.concatenate([rows, rows + 1])], 1)).double()
    return shape._replace(source=MASKS, inside=inside[:: 1 + len(inside) // _ACROSS**2], outline=outline)


def truth_in(view: View, shapes: Sequence[Shape], size: Pair, is_control: bool = False) -> Truth:
    """A control's objects stay upright, and lose what the view would cut off."""
    canvas, boxes, labels, ignored = torch.tensor(size_in_view(view, size)[::-1]), [], [], []
    for shape in shapes:
        points = torch.cat([shape.inside, shape.outline])
        moved = move_points(view, size, points)
        is_seen = ((moved >= 0) & (moved <= canvas)).all(1) | (not view.tilt)
        if not is_seen.any():
            continue
        if not view.tilt or (is_control and is_seen.all()):
            boxes.append(
                move_boxes(lambda each: move_points(View() if is_control else view, size, each), shape.box[None])[0]
            )
        else:
            boxes.append(torch.cat((points if is_control else moved)[is_seen].aminmax(dim=0)))
        labels.append(shape.label)
        ignored.append(shape.is_ignored or bool(is_seen[: len(shape.inside)].double().mean() < _LEAST_SEEN))
    stacked = torch.stack(boxes) if boxes else torch.zeros(0, 4)
    return Truth(stacked.float(), torch.tensor(labels, dtype=torch.long), torch.tensor(ignored, dtype=torch.bool))
