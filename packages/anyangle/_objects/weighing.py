"""How much each view counts, and the merging of all that a detector found in them."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from anyangle._engine.choosing import TIE
from anyangle._objects.merge import Limits, merge_objects
from anyangle._objects.values import MAIN, Objects

REDUCTIONS = ("weighted", "confidence", "mean", "max")

type Parts = Mapping[str, Any]


def _log_weight(parts: Parts, reduce: str) -> float:
    """A model is in more doubt about a view unlike those it trained on. The constants come from validation scenes."""
    # Panoptic-DeepLab gives no list of segments, and leaves its objects out where it finds none.
    is_bottom_up = any(isinstance(part, tuple) and part[1] is None for part in parts.values())
    if MAIN in parts and not is_bottom_up:
        scores = parts[MAIN].scores.clamp(0, 1)
        if reduce == "weighted":  # About the count of objects that it is very sure of.
            return 4 * math.log(scores.pow(8).sum().item() + 1e-3)
        sure, doubtful = scores.square().sum().item(), (scores * (1 - scores)).sum().item()
        # The added doubt keeps one lucky detection from outweighing many good ones.
        return 4 * math.log((sure + 1e-3) / (doubtful + 0.25))
    for part in parts.values():
        if isinstance(part, Tensor):
            return -16 * math.log((1 - part.float().softmax(0).amax(0)).mean().item() + 1e-9)
    return 0.0


def surest(views: Iterable[Parts], reduce: str) -> list[Parts]:
    """The view that the model is surest of, and any that tie with it."""
    kept: list[tuple[float, Parts]] = []
    for parts in views:
        kept.append((_log_weight(parts, reduce), parts))
        best = max(weight for weight, _ in kept)
        kept = [pair for pair in kept if not best - pair[0] > TIE]
    return [parts for _, parts in kept]


def merge_views(found: Iterable[Parts], reduce: str, iou_threshold: float, limits: Limits) -> dict[str, Any]:
    """Maps of class scores are large, so they merge as the views come."""
    views: list[Parts] = []
    log_weights: list[float] = []
    maps: dict[str, Tensor] = {}
    for parts in found:
        log_weights.append(0.0 if reduce in ("mean", "max") else _log_weight(parts, reduce))
        weights = torch.tensor(log_weights, dtype=torch.float64).softmax(0)
        views.append({name: part for name, part in parts.items() if not isinstance(part, Tensor)})
        for name in parts.keys() - views[-1].keys():
            old, new = maps.get(name), parts[name]
            maps[name] = (
                new if old is None else old.maximum(new) if reduce == "max" else old.lerp(new, weights[-1].item())
            )

    merged = {**views[int(weights.argmax())], **maps}  # Segments from different views cannot be averaged.
    # The surest view keeps its scores, or an object that only one view finds would fall below the threshold.
    sums = reduce in ("weighted", "mean")
    relative = weights if sums else weights / weights.max()
    for name, some in {
        name: part for view in views for name, part in view.items() if isinstance(part, Objects)
    }.items():
        objects = [view.get(name, some.rows(slice(0))) for view in views]
        own_limits = limits if name == MAIN else Limits(0.0, 0)
        merged[name] = merge_objects(objects, relative, sums, iou_threshold, own_limits)
    return merged
