"""Where a view takes boxes. It is worked out in float64, and so on the CPU: not every accelerator has that type."""

from collections.abc import Callable

import torch
from torch import Tensor

PointMap = Callable[[Tensor], Tensor]
"""Of points (..., 2)."""


def _move_axes(move: PointMap, centres: Tensor, across: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    moved = move(centres)
    return moved, move(centres + across) - moved, move(centres + up) - moved


def move_boxes(move: PointMap, boxes: Tensor) -> Tensor:
    """Boxes (n, 4) as x1, y1, x2, y2. A tilted box goes around its inscribed ellipse: its corners are mostly empty."""
    low, high = boxes.cpu().double().split(2, 1)
    across, up = torch.diag_embed((high - low) / 2).unbind(1)
    centres, across, up = _move_axes(move, (low + high) / 2, across, up)
    reach = torch.hypot(across, up)
    return torch.cat((centres - reach, centres + reach), 1).to(boxes)


def move_rotated_boxes(move: PointMap, boxes: Tensor) -> Tensor:
    """Boxes (n, 5) as centre x, centre y, width, height, and degrees anticlockwise. The top stays the top."""
    centres, sizes, degrees = boxes.cpu().double().split(2, 1)
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    centres, across, up = _move_axes(move, centres, torch.cat((cos, -sin), 1), torch.cat((-sin, -cos), 1))
    sizes = sizes * torch.stack((across.norm(dim=1), up.norm(dim=1)), 1)
    degrees = (torch.atan2(-up[:, :1], -up[:, 1:]).rad2deg() + 180) % 360 - 180
    return torch.cat((centres, sizes, degrees), 1).to(boxes)
