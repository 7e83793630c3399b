"""Putting the wrapper on a detector, and taking it off."""

from collections.abc import Callable, Sequence
from typing import Any, Self, overload

from torch import Tensor, nn

from anyangle._detect.running import RoutesDetector, RunsViews
from anyangle._detect.settings import Settings
from anyangle._grafts import graft, has_graft, ungraft
from anyangle._hosts import detectors_of, refresh_host_grafts
from anyangle._hosts.detectors.base import Detectors
from anyangle._recipes import Route

type Views = str | Sequence[str] | Route


class Function(nn.Module):
    """A module around a function, to hold its router. It has no training mode."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function
        self.eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, image: Tensor) -> Any:
        return self.function(image)


@overload
def wrap_detector[Model: nn.Module](
    model: Model, views: Views = ..., reduce: str = ..., iou_threshold: float = ..., keypoint_flip: Any = ...
) -> Model: ...
@overload
def wrap_detector(
    model: Callable[[Tensor], Any],
    views: Views = ...,
    reduce: str = ...,
    iou_threshold: float = ...,
    keypoint_flip: Any = ...,
) -> nn.Module: ...
def wrap_detector(
    model: Any,
    views: Views = "c4",
    reduce: str = "weighted",
    iou_threshold: float = 0.5,
    keypoint_flip: Sequence[int] | None = None,
) -> nn.Module:
    """Make a trained detector's objects turn with its input. A model changes in place, and in eval mode only.

    It is called as before, and gives what it gave before. `revert_model` takes the wrapper off.

    Args:
        model: A detector of torchvision, Hugging Face's DETR family or Detectron2. Or a function from an image
            (channels, height, width) to a dict of `boxes`, `scores` and `labels`, and maybe `masks` and `keypoints`.
            A box is x0, y0, x1, y1 in pixels, or else centre x, centre y, width, height and degrees anticlockwise.
        views: Quarter turns, mirrors and scales, such as `"c4"`, `"d4"` or `"c4+scale:1.5"`. With a `Route`,
            only the views that it picks count, and a router runs no others. That needs `calibrate(model, batches)`.
        reduce: `"max"` gives an object its highest score in any view, and `"mean"` its mean. `"weighted"` is a mean
            in which a view counts more, the more objects the model is sure of in it. `"confidence"` is `"max"` after
            scaling down the views that the model is in more doubt about.
        iou_threshold: Above it, detections of one class in different views are one object.
        keypoint_flip: For mirrors: each keypoint's index after the flip.

    >>> import torch
    >>> def brightest_row(image):
    ...     top = image[0].sum(1).argmax().item()
    ...     return {"boxes": [[0, top, image.shape[2], top + 1]], "scores": [0.9], "labels": [0]}
    >>> image = torch.zeros(1, 4, 6).index_fill(1, torch.tensor(1), 1)
    >>> [0, 1, 6, 2] in wrap_detector(brightest_row)(image)["boxes"].tolist()
    True
    """
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(model, "_orig_mod"):
        raise TypeError(f"Wrap the detector before distributing or compiling it: this is a {type(model).__name__}.")
    if not callable(model):
        raise TypeError(f"Expected a detector or a function of an image, not a {type(model).__name__}.")
    settings = Settings.of(views, reduce, iou_threshold, keypoint_flip)
    return wrap_as(model if isinstance(model, nn.Module) else Function(model), settings)


def wrap_as[Model: nn.Module](model: Model, settings: Settings, host: Detectors | None = None) -> Model:
    """`host` says how the model is called, if its class does not."""
    host = host or detectors_of(model) or Detectors()
    if "forward" in vars(model):
        raise ValueError(
            "The model's forward was replaced on the instance, and would bypass the wrapper. Wrap it first."
        )
    if settings.mirrors and settings.keypoint_flip is None and host.has_keypoints(model):
        raise ValueError("A mirror swaps keypoints. Pass keypoint_flip: each keypoint's index in the mirror image.")
    if settings.route and settings.by == "router" and settings.route.router is None and host.backbone(model) is None:
        raise ValueError("This detector shows no backbone for a router to copy. Borrow one: Route(router='resnet18').")
    unwrap(model)
    graft(model, RunsViews, (settings, host))
    if settings.by == "router":
        graft(model, RoutesDetector, settings.route)
    refresh_host_grafts(model)
    return model


def unwrap[Model: nn.Module](model: Model) -> Model:
    """A plain model is left alone."""
    for mixin in (RunsViews, RoutesDetector):
        if has_graft(model, mixin):
            ungraft(model, mixin)
            refresh_host_grafts(model)
    return model
