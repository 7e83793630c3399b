"""Class scores, of images or of pixels, and how they compare with labels."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyangle._tensors import Pair
from anyangle._values.nests import tensors_in
from anyangle._views.grids import size_of

IGNORED = -100
"""The label of a pixel that does not count, as in torch's cross entropy."""
_USUALLY_IGNORED = 255


def first_logits(output: object) -> Tensor:
    """A model's `"logits"`, or else its first tensor."""
    output = output.get("logits", output) if isinstance(output, Mapping) else output
    if not (tensors := tensors_in(output)):
        raise ValueError(f"This needs logits, and the model gave a {type(output).__name__}.")
    return next(iter(tensors.values()))


def logits_in(output: object, size: Pair) -> Tensor:
    """Those logits, with maps at this size. A lone logit becomes two."""
    logits = first_logits(output)
    if logits.ndim not in (2, 4) or not logits.is_floating_point():
        got = f"{logits.dtype} of shape {tuple(logits.shape)}"
        raise ValueError(
            f"This needs logits (batch, classes) or (batch, classes, height, width), and the model gave {got}."
        )
    if logits.ndim == 4 and size_of(logits) != size:
        logits = F.interpolate(logits, size, mode="bilinear")
    return logits if logits.shape[1] > 1 else torch.cat([torch.zeros_like(logits), logits], 1)


def checked_labels(labels: Any, logits: Tensor) -> Tensor:
    indices, classes = torch.as_tensor(labels, device=logits.device), logits.shape[1]
    if logits.ndim == indices.ndim == 4:
        indices = indices.squeeze(1)
    if indices.shape != logits[:, 0].shape or indices.is_floating_point():
        each = f"each of {len(logits)} images" if logits.ndim == 2 else f"each pixel, {tuple(logits[:, 0].shape)}"
        raise ValueError(f"Expected one class index for {each}, not {indices.dtype} {tuple(indices.shape)}.")
    indices, is_known = indices.long(), (indices >= 0) & (indices.long() < classes)
    is_ignored = ~is_known & ((indices < 0) | (indices == _USUALLY_IGNORED)) & (logits.ndim == 4)
    if (outside := indices[~is_known & ~is_ignored]).numel():
        raise ValueError(f"The label {outside[0].item()} is none of the model's {classes} classes.")
    if logits.ndim == 4 and classes == 2 and (indices == _USUALLY_IGNORED).any() and not (indices == 1).any():
        raise ValueError("A batch's masks hold 255 and no 1. Write the second class as 1, and ignored pixels as -100.")
    return indices.masked_fill(is_ignored, IGNORED)


def matching(answers: Tensor, wanted: Tensor) -> Tensor:
    """For each image, how many answers are the wanted ones, and how many count: (batch, 2, 1)."""
    counts = [(answers == wanted) & (wanted != IGNORED), wanted != IGNORED]
    return torch.stack([each.reshape(len(each), -1).sum(1) for each in counts], 1)[..., None]


def overlaps(answers: Tensor, wanted: Tensor, classes: int) -> Tensor:
    """For each image and class, the pixels in the intersection and in the union: (batch, 2, classes)."""
    answers, wanted = answers.flatten(1), wanted.flatten(1)
    counts = wanted != IGNORED

    def by_class(labels: Tensor, marked: Tensor) -> Tensor:
        places = (
            labels.where(marked, classes) + (classes + 1) * torch.arange(len(labels), device=labels.device)[:, None]
        )
        return places.flatten().bincount(minlength=len(labels) * (classes + 1)).view(len(labels), -1)[:, :-1]

    shared = by_class(answers, answers == wanted)
    return torch.stack([shared, by_class(answers, counts) + by_class(wanted, counts) - shared], 1)


def mean_ratio(counts: Tensor) -> Tensor:
    """Of counts (..., 2, classes): the first over the second, averaged over the classes that occur."""
    return (counts[..., 0, :].double() / counts[..., 1, :]).nanmean(-1).nan_to_num(0.0)
