"""An image's own frame: the one view that it is brought to, however it arrived.

Rounding, thresholds and ties depend on the order of a computation. In its own frame, every turn of an image meets the
very same arithmetic, so even those agree.
"""

import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyangle._engine.choosing import TIE, near_best
from anyangle._engine.content import content_scores
from anyangle._values.inputs import Inputs
from anyangle._views.sets import View
from anyangle._views.warp import turn_maps


def frames_among(views: Sequence[View]) -> tuple[View, ...]:
    """The views that only mirror and turn by quarters."""
    return tuple(view for view in views if view == View(view.mirror, view.turns))


def own_frame(image: Tensor, frames: Sequence[View]) -> View:
    """Of an image (channels, height, width): the frame with the best content score. Its bytes settle a tie."""
    if len(frames) < 2:
        return View()
    is_best = near_best(content_scores(Inputs([image[None].contiguous()], {}), frames), TIE)[0]
    best = list(itertools.compress(frames, is_best.tolist()))
    return best[0] if len(best) == 1 else min(best, key=lambda view: _fingerprint(turn_maps(view, image)))


def _fingerprint(image: Tensor) -> tuple[Any, ...]:
    return image.shape, hashlib.sha256(image.detach().cpu().flatten().view(torch.uint8).numpy().data).digest()
