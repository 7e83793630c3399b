"""One fixed, cheap score of a turned image. The same view then wins however the image arrived."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from anyangle._values.inputs import Inputs, without_metadata
from anyangle._views.sets import View
from anyangle._views.warp import apply_view

_LIGHT = 1.0, math.tan(math.pi / 8)
"""How it falls from the top, and from the left. Half way between two mirror lines, it tells all eight views apart."""
_SCALE = 1000
"""It makes `TIE` a millionth of the image's range, which is still far above the rounding of such a mean."""


@torch.no_grad()
def content_scores(inputs: Inputs, views: Sequence[View]) -> Tensor:
    """How far each view's brightness falls away from the top (batch, views), against the image's own range.

    It is linear in the pixels, so noise and JPEG's errors average out. Each view is turned first and scored second,
    which makes even the rounding the same at every turn.
    """
    grey = without_metadata(inputs.images).float().mean(1, keepdim=True)
    # Unlike a mean, these come out the same in any order.
    low, high = grey.amin((2, 3), keepdim=True), grey.amax((2, 3), keepdim=True)
    grey = grey - (low + high) / 2
    height, width = grey.shape[2:]
    lights = [_light(height, width, grey), _light(width, height, grey)]
    falls = [(apply_view(view, grey).contiguous() * lights[view.turns % 2]).mean((2, 3)) for view in views]
    return _SCALE * torch.cat(falls, 1) / (high - low + 1e-30)[:, 0, 0]


def _light(height: int, width: int, like: Tensor) -> Tensor:
    down, across = (
        torch.linspace(limit, -limit, length, device=like.device)
        for limit, length in zip(_LIGHT, (height, width), strict=True)
    )
    return down[:, None] + across
