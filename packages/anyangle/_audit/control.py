"""The control of a turn: an image that suffers all that the turn does to it, but stays upright."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from anyangle._views.sets import View
from anyangle._views.warp import apply_view

# A turn samples at all fractions f between pixels, which blurs with a mean variance f·(1 − f) of 1/6. So does this.
_SHIFT = (1 - math.sqrt(1 / 3)) / 2


def control_image(images: Tensor, tilt: float) -> Tensor:
    """Blurred as much as by one interpolation, and blank where the tilt would move pixels off the canvas."""
    if not images.is_floating_point():  # A mask has no blur.
        return images
    padded = F.pad(images, (0, 1, 0, 1), mode="replicate")
    rows = torch.lerp(padded[:, :, :-1], padded[:, :, 1:], _SHIFT)
    blurred = torch.lerp(rows[..., :-1], rows[..., 1:], _SHIFT)
    return blurred * apply_view(View(tilt=-tilt), torch.ones_like(images[:1, :1]))
