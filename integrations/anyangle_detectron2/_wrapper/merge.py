"""Merging the outputs of an image's views, and how much each view counts."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from detectron2.modeling.meta_arch.panoptic_fpn import PanopticFPN, combine_semantic_and_instance_outputs
from torch import Tensor, nn

from anyangle.extend import TIE
from anyangle_detectron2._wrapper.instances import Limits, merge_instances, scores_of
from anyangle_detectron2._wrapper.outputs import INSTANCE_KEYS, Output

REDUCTIONS = ("confidence", "mean", "max")


def _log_weight(output: Output) -> float:
    """A model is in more doubt about a view unlike those it trained on. The constants come from validation scenes."""
    # Panoptic-DeepLab gives no list of segments, and leaves its instances out where it finds none.
    is_bottom_up = "panoptic_seg" in output and output["panoptic_seg"][1] is None
    if "instances" in output and not is_bottom_up:
        scores = scores_of(output["instances"]).clamp(0, 1)
        sure, doubtful = scores.square().sum().item(), (scores * (1 - scores)).sum().item()
        # The added doubt keeps one lucky detection from outweighing many good ones.
        return 4 * math.log((sure + 1e-3) / (doubtful + 0.25))
    if "sem_seg" in output:
        doubt = 1 - output["sem_seg"].float().softmax(0).amax(0)
        return -16 * math.log(doubt.mean().item() + 1e-9)
    return 0.0


def surest(outputs: Iterable[Output]) -> list[Output]:
    """The view that the model is surest of, and any that tie with it."""
    kept: list[tuple[float, Output]] = []
    for output in outputs:
        kept.append((_log_weight(output), output))
        best = max(weight for weight, _ in kept)
        kept = [pair for pair in kept if not best - pair[0] > TIE]
    return [output for _, output in kept]


def merge_outputs(outputs: Iterable[Output], model: nn.Module, reduce: str, iou_threshold: float) -> Output:
    """Semantic maps are large, so they merge as the views come."""
    views: list[Output] = []
    log_weights: list[float] = []
    semantic: Tensor | None = None
    for output in outputs:
        log_weights.append(_log_weight(output) if reduce == "confidence" else 0.0)
        weights = torch.tensor(log_weights, dtype=torch.float64).softmax(0)
        views.append(output)
        if (maps := output.pop("sem_seg", None)) is not None:
            if semantic is None:
                semantic = maps
            else:
                semantic = semantic.maximum(maps) if reduce == "max" else semantic.lerp(maps, weights[-1].item())

    merged = dict(views[int(weights.argmax())])  # Segments from different views cannot be averaged.
    for key in INSTANCE_KEYS:
        if not (found := [view[key] for view in views if key in view]):
            continue
        instances = [view.get(key, found[0][:0]) for view in views]
        limits = _limits(model) if key == "instances" else Limits(0.0, 0)
        # The surest view keeps its scores, or an object that only one view finds would fall below the threshold.
        relative = weights if reduce == "mean" else weights / weights.max()
        merged[key] = merge_instances(instances, relative, reduce == "mean", iou_threshold, limits)
    if semantic is not None:
        merged["sem_seg"] = semantic
    if isinstance(model, PanopticFPN):
        merged["panoptic_seg"] = _combine(model, merged)
    return merged


def _limits(model: nn.Module) -> Limits:
    def last(*names: str) -> Any:
        values = [vars(module)[name] for module in model.modules() for name in names if name in vars(module)]
        return max(values[-1], 0) if values else 0

    return Limits(last("test_score_thresh"), last("test_topk_per_image", "max_detections_per_image"))


def _combine(model: Any, output: Output) -> Any:
    return combine_semantic_and_instance_outputs(
        output["instances"],
        output["sem_seg"].argmax(0),
        model.combine_overlap_thresh,
        model.combine_stuff_area_thresh,
        model.combine_instances_score_thresh,
    )
