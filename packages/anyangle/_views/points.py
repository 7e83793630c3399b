"""Where a view takes points. They are (x, y) from the image's top left corner, and pixel i covers [i, i + 1)."""

import math

import torch
from torch import Tensor

from anyangle._tensors import Pair
from anyangle._views.sets import View


def inverse(view: View) -> View:
    """Of the view's mirror and quarter turns."""
    return View(view.mirror, view.turns if view.mirror else -view.turns % 4)


def move_points(view: View, size: Pair, points: Tensor) -> Tensor:
    """Points (..., 2), from an image of this size to its view, before any scaling."""
    (height, width), (x, y) = size, points.unbind(-1)
    if view.mirror:
        x = width - x
    for _ in range(view.turns):
        x, y, height, width = y, width - x, width, height
    if view.tilt:
        cos, sin = math.cos(math.radians(view.tilt)), math.sin(math.radians(view.tilt))
        x, y = x - width / 2, y - height / 2
        x, y = x * cos + y * sin + width / 2, y * cos - x * sin + height / 2
    return torch.stack((x, y), -1)


def return_points(view: View, size: Pair, points: Tensor) -> Tensor:
    """Undo `move_points`. `size` is that of the view."""
    return move_points(inverse(view), size, move_points(View(tilt=-view.tilt), size, points))
