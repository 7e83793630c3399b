"""The wrapper: a mixin on the detector's own class, so that its keys and its checkpoints stay as they are."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from detectron2.modeling import BaseKeypointRCNNHead
from detectron2.structures import Instances
from torch import Tensor, nn

from anyangle import Route
from anyangle.extend import (
    TIE,
    Engine,
    Graft,
    HoldsRouter,
    Inputs,
    Pair,
    Run,
    Turnable,
    View,
    check_choice,
    check_fraction,
    content_scores,
    graft,
    has_graft,
    inverse,
    near_best,
    parse_views,
    router_of,
    scaled_size,
    size_in_view,
    size_of,
    ungraft,
    views_name,
)
from anyangle_detectron2._convert import bottom_up
from anyangle_detectron2._wrapper.merge import REDUCTIONS, merge_outputs, surest
from anyangle_detectron2._wrapper.outputs import Output, turn_instances, turn_maps, turn_output

Input = dict[str, Any]


def wrap_detector[Model: nn.Module](
    model: Model,
    views: str | Sequence[str] | Route = "c4",
    reduce: str = "confidence",
    iou_threshold: float = 0.5,
    keypoint_flip: Sequence[int] | None = None,
) -> Model:
    """Make a trained Detectron2 model's outputs turn with its input. It changes in place, and in eval mode only.

    Args:
        views: Quarter turns, mirrors and scales, such as `"c4"`, `"d4"` or `"c4+scale:1.5"`. With a `Route`,
            only the views that it picks count, and a router runs no others. That needs `calibrate(model, batches)`.
        reduce: `"max"` gives an object its highest score in any view, and `"mean"` its mean. `"confidence"` is
            `"max"` after scaling down the views that the model is less sure of.
        iou_threshold: Above it, detections of one class in different views are one object.
        keypoint_flip: For mirrors: each keypoint's index after the flip, as Detectron2's
            `create_keypoint_hflip_indices(dataset)` gives it.
    """
    if not isinstance(model, nn.Module) or isinstance(model, nn.parallel.DistributedDataParallel):
        raise TypeError(f"Expected a Detectron2 model, such as predictor.model, not a {type(model).__name__}.")
    route = views if isinstance(views, Route) else None
    views = views.views if isinstance(views, Route) else views
    if route is not None and (route.align != "auto" or route.directions or route.layouts):
        raise ValueError(
            "The wrapper reverses no feature maps, so the Route's align or directions or layouts would be ignored."
        )
    if route is not None and route.by == "agreement":
        raise ValueError("Route(by='agreement') needs class scores, and a detector gives objects. Use by='content'.")
    has_router = route is not None and route.by == "router"
    if has_router:
        bottom_up(model)
    parsed = parse_views(views_name(views))
    if any(view != View(view.mirror, view.turns, scale=view.scale) for view in parsed):
        raise ValueError(f"The wrapper takes quarter turns, mirrors and scales, and {views!r} holds other views.")
    check_choice("reduce", reduce, REDUCTIONS)
    check_fraction("iou_threshold", iou_threshold)
    if keypoint_flip is None and needs_keypoint_flip(model, views):
        raise ValueError("A mirror swaps keypoints. Pass keypoint_flip=create_keypoint_hflip_indices(dataset).")
    if keypoint_flip is not None:
        keypoint_flip = tuple(map(int, keypoint_flip))
        if not any(view.mirror for view in parsed):
            raise ValueError(f"keypoint_flip would be ignored: {views!r} holds no mirror.")
        if any(keypoint_flip[other : other + 1] != (index,) for index, other in enumerate(keypoint_flip)):
            raise ValueError(f"keypoint_flip must swap indices in pairs, and {list(keypoint_flip)} does not.")
    unwrap_detector(model)
    graft(model, RunsViews, _Settings(parsed, route.by if route else None, reduce, iou_threshold, keypoint_flip))
    if has_router:
        graft(model, RoutesDetector, route)
    return model


def unwrap_detector[Model: nn.Module](model: Model) -> Model:
    """Undo `wrap_detector` in place. A plain model is left alone."""
    for mixin in (RunsViews, RoutesDetector):
        if has_graft(model, mixin):
            ungraft(model, mixin)
    return model


def needs_keypoint_flip(model: nn.Module, views: str | Sequence[str]) -> bool:
    has_keypoints = any(isinstance(module, BaseKeypointRCNNHead) for module in model.modules())
    return has_keypoints and any(view.mirror for view in parse_views(views_name(views)))


@dataclass(frozen=True)
class _Settings:
    views: tuple[View, ...]
    routed_by: str | None
    reduce: str
    iou_threshold: float
    keypoint_flip: tuple[int, ...] | None


class RoutesDetector(HoldsRouter):
    pixel_mean: Tensor
    pixel_std: Tensor

    def routed_network(self) -> nn.Module:
        return bottom_up(self)

    def routed_images(self, batches: Iterable[Any]) -> Iterator[Tensor]:
        for batch in batches:
            if not isinstance(batch, list | tuple) or not all(isinstance(each, dict) for each in batch):
                raise TypeError("A detector's batch is a list of dicts with an 'image', as its data loader gives.")
            for each in batch:
                yield ((each["image"].to(self.pixel_mean.device) - self.pixel_mean) / self.pixel_std)[None]


class RunsViews(Graft):
    _anyangle_wrapper: _Settings

    @staticmethod
    def attach(module: Any, settings: _Settings) -> None:
        module._anyangle_wrapper = settings

    @staticmethod
    def detach(module: Any) -> None:
        del module._anyangle_wrapper

    def forward(self, batched_inputs: list[Input]) -> Any:
        plain = super().forward
        if self.training:
            return plain(batched_inputs)
        # One by one, since padding to a batch's size would make an image's result depend on the others.
        return [self._predict(plain, each) for each in batched_inputs]

    def _predict(self, plain: Callable[..., Any], inputs: Input) -> Output:
        settings = self._anyangle_wrapper
        # Thresholds and ties make a merge depend on its frame and its order. So every turn of an image is first
        # brought to the same one, and meets the very same arithmetic.
        frames = [view for view in settings.views if view.scale == 1]
        frame = min(frames, key=lambda view: _fingerprint(turn_maps(view, inputs["image"])))
        image = turn_maps(frame, inputs["image"])
        fields = _Fields(inputs, size_of(inputs["image"])).in_view(frame)
        views: Iterable[View] = settings.views
        if isinstance(self, RoutesDetector):
            chosen = router_of(self).chosen(Inputs([next(self.routed_images([[{"image": image}]]))], {}))
            views = itertools.compress(views, chosen[0].tolist())
        elif settings.routed_by == "content":
            chosen = near_best(content_scores(Inputs([image[None]], {}), settings.views), TIE)
            views = itertools.compress(views, chosen[0].tolist())

        def network(images: Tensor, fields: _Fields) -> _Found:
            return _Found(plain([fields.values | {"image": images[0]}])[0], settings.keypoint_flip)

        is_scaled = len(frames) < len(settings.views)
        run = Run(
            Engine(settings.views),
            network,
            Inputs([image[None].float() if is_scaled else image[None], fields], {}),
            self,
        )
        outputs: Iterable[Output] = (piece.outputs[""] for piece in run.pieces([(view, None) for view in views]))
        if settings.routed_by == "confidence":
            outputs = surest(outputs)
        merged = merge_outputs(outputs, self, settings.reduce, settings.iou_threshold)
        return turn_output(inverse(frame), merged, settings.keypoint_flip)


def _fingerprint(image: Tensor) -> tuple[Any, ...]:
    return image.shape, hashlib.sha256(image.detach().cpu().flatten().view(torch.uint8).numpy().data).digest()


class _Fields(Turnable):
    """What a detector takes beside an image of this size."""

    def __init__(self, values: Input, image_size: Pair) -> None:
        self.values, self.image_size = values, image_size

    def in_view(self, view: View) -> "_Fields":
        values, turned = self.values, size_in_view(view, self.image_size)
        scaled = scaled_size(turned, view)
        height, width = size_in_view(
            view, (values.get("height", self.image_size[0]), values.get("width", self.image_size[1]))
        )
        changes = {"height": height, "width": width}
        if "proposals" in values:
            proposals = turn_instances(view, values["proposals"])
            proposals.proposal_boxes.scale(scaled[1] / turned[1], scaled[0] / turned[0])
            changes["proposals"] = Instances(scaled, **proposals.get_fields())
        return _Fields(values | changes, scaled)


class _Found(Turnable):
    def __init__(self, output: Output, keypoint_flip: Sequence[int] | None) -> None:
        self.output, self.keypoint_flip = output, keypoint_flip

    def reversed(self, view: View) -> Output:
        return turn_output(inverse(view), self.output, self.keypoint_flip)
