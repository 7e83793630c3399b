"""Boxes, upright or rotated. They are worked out in float64, and so on the CPU: not every accelerator has that type.

An upright box is x0, y0, x1, y1. A rotated one is centre x, centre y, width, height, and degrees anticlockwise.
"""

from collections.abc import Callable

import torch
from torch import Tensor

PointMap = Callable[[Tensor], Tensor]
"""Of points (..., 2)."""


def _move_axes(move: PointMap, centres: Tensor, across: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    moved = move(centres)
    return moved, move(centres + across) - moved, move(centres + up) - moved


def move_boxes(move: PointMap, boxes: Tensor) -> Tensor:
    """Boxes (n, 4 or 5). A tilted upright box goes around its inscribed ellipse: its corners are mostly empty."""
    if boxes.shape[1] == 5:
        return _move_rotated(move, boxes)
    low, high = boxes.cpu().double().split(2, 1)
    across, up = torch.diag_embed((high - low) / 2).unbind(1)
    centres, across, up = _move_axes(move, (low + high) / 2, across, up)
    reach = torch.hypot(across, up)
    return torch.cat((centres - reach, centres + reach), 1).to(boxes)


def _move_rotated(move: PointMap, boxes: Tensor) -> Tensor:
    """The top stays the top."""
    centres, sizes, degrees = boxes.cpu().double().split(2, 1)
    across, down = axes_of(degrees[:, 0]).unbind(1)
    centres, across, up = _move_axes(move, centres, across, -down)
    sizes = sizes * torch.stack((across.norm(dim=1), up.norm(dim=1)), 1)
    degrees = (torch.atan2(-up[:, :1], -up[:, 1:]).rad2deg() + 180) % 360 - 180
    return torch.cat((centres, sizes, degrees), 1).to(boxes)


def axes_of(degrees: Tensor) -> Tensor:
    """The directions (n, 2, 2) of each rotated box's width and height."""
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    return torch.stack((cos, -sin, sin, cos), -1).unflatten(-1, (2, 2))


def box_corners(boxes: Tensor) -> Tensor:
    """(n, 4, 2), clockwise on the screen from each box's top left."""
    boxes = boxes.cpu().double()
    if boxes.shape[1] == 4:
        return boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].unflatten(1, (4, 2))
    signs = boxes.new_tensor([[-1, -1], [1, -1], [1, 1], [-1, 1]])
    return boxes[:, None, :2] + (signs * boxes[:, None, 2:4] / 2) @ axes_of(boxes[:, 4])


def enclosing_boxes(boxes: Tensor) -> Tensor:
    return torch.cat(box_corners(boxes).aminmax(dim=1), 1)


def mask_boxes(masks: Tensor) -> Tensor:
    """The boxes around masks (n, height, width), in whole pixels. An empty mask's is zero."""
    sides = [masks.any(axis).int() for axis in (1, 2)]
    ends = [*(side.argmax(1) for side in sides), *(side.shape[1] - side.flip(1).argmax(1) for side in sides)]
    return torch.stack(ends, 1) * sides[0].amax(1, keepdim=True)


def box_ious(first: Tensor, second: Tensor) -> Tensor:
    """Intersection over union, of each of the first boxes with each of the second."""
    a, b = enclosing_boxes(first), enclosing_boxes(second)
    ious = upright_ious(a[:, None], b)
    if first.shape[1] == 5:
        rows, columns = ious.nonzero().unbind(1)
        shared = _shared_areas(box_corners(first)[rows], box_corners(second)[columns])
        own, other = (boxes.cpu().double()[:, 2:4].prod(1) for boxes in (first, second))
        ious[rows, columns] = _over_union(shared, own[rows], other[columns])
    return ious


def upright_ious(first: Tensor, second: Tensor) -> Tensor:
    """Of boxes (..., 4) that broadcast against each other."""
    shared = (first[..., 2:].minimum(second[..., 2:]) - first[..., :2].maximum(second[..., :2])).clamp(min=0).prod(-1)
    return _over_union(shared, *((boxes[..., 2:] - boxes[..., :2]).prod(-1) for boxes in (first, second)))


def _over_union(shared: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return shared / (first + second - shared).clamp(min=1e-12)


def _shared_areas(first: Tensor, second: Tensor) -> Tensor:
    """Of pairs of quadrilaterals. Their intersection's outline is each one's edges within the other."""
    middle = second.mean(1, keepdim=True)
    first, second = first - middle, (second - middle) * (1 - 1e-7)  # Or an edge that they share would count twice.
    return (_swept_within(first, second) + _swept_within(second, first)).clamp(min=0)


def _swept_within(outline: Tensor, window: Tensor) -> Tensor:
    """The area that the outline's edges sweep about the origin, as far as they lie in the window."""

    def cross(a: Tensor, b: Tensor) -> Tensor:
        return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]

    steps, walls = outline.roll(-1, 1) - outline, (window.roll(-1, 1) - window)[:, None]
    depth, rate = cross(walls, outline[:, :, None] - window[:, None]), cross(walls, steps[:, :, None])
    enters = (-depth / rate).where(rate > 0, 0).amax(2).clamp(min=0)
    leaves = (-depth / rate).where(rate < 0, 1).amin(2).clamp(max=1)
    stays_out = ((rate == 0) & (depth <= 0)).any(2)
    return ((leaves - enters).clamp(min=0) * cross(outline, steps) * ~stays_out).sum(1) / 2
