"""The wrapper is a mixin on the detector's own class, so that its keys and its checkpoints stay as they are."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from anyangle._detect.settings import Settings
from anyangle._engine.choosing import TIE, near_best
from anyangle._engine.content import content_scores
from anyangle._engine.frames import frames_among, own_frame
from anyangle._engine.run import Engine, Run
from anyangle._grafts import Graft
from anyangle._hosts import detectors_of
from anyangle._hosts.detectors.base import Detectors, Parts, Shot
from anyangle._objects.values import MAIN, Found, Objects
from anyangle._objects.weighing import merge_views, surest
from anyangle._operations import count_operations
from anyangle._route.holder import HoldsRouter, router_of
from anyangle._values.inputs import Inputs
from anyangle._views.sets import View, parse_views
from anyangle._views.warp import turn_maps

_UNSEEN_OPERATIONS = 10**11
"""What a detector that does not run in torch is taken to cost: about as much as DETR on a small photo."""


class RunsViews(Graft):
    _anyangle_wrapper: Settings
    _anyangle_detectors: Detectors

    def __init_subclass__(cls) -> None:
        @functools.wraps(super(RunsViews, cls).forward)  # Trainers read the signature.
        def forward(self: RunsViews, *args: Any, **kwargs: Any) -> Any:
            return self._on_views(*args, **kwargs)

        cls.forward = forward

    @staticmethod
    def attach(module: Any, settings: tuple[Settings, Detectors]) -> None:
        module._anyangle_wrapper, module._anyangle_detectors = settings

    @staticmethod
    def detach(module: Any) -> None:
        del module._anyangle_wrapper, module._anyangle_detectors

    def _plain(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)

    def _on_views(self, *args: Any, **kwargs: Any) -> Any:
        if self.training:
            return self._plain(*args, **kwargs)
        shots = self._anyangle_detectors.shots(*args, **kwargs)
        # One by one, since padding to a batch's size would make an image's result depend on the others.
        return self._anyangle_detectors.output(self, [self._merged(shot) for shot in shots], shots)

    def _merged(self, shot: Shot) -> Parts:
        settings, host = self._anyangle_wrapper, self._anyangle_detectors
        views = parse_views(settings.views)
        frame = own_frame(shot.image, frames_among(views))
        image, request = turn_maps(frame, shot.image), shot.request.in_view(frame)

        def network(images: Tensor, request: Any) -> Found:
            given = images[0] if shot.image.is_floating_point() else images[0].round().to(shot.image.dtype)
            return Found(host.detect(self, self._plain, Shot(given, request)), settings.keypoint_flip)

        run = Run(Engine(views), network, Inputs([image[None].to(_float_type(image)), request], {}), self)
        choice = [(view, None) for view in itertools.compress(views, self._chosen(image, views))]
        found: Iterable[Parts] = (piece.outputs[""].parts for piece in run.pieces(choice))
        found = surest(found, settings.reduce) if settings.by == "confidence" else found
        merged = host.completed(self, merge_views(found, settings.reduce, settings.iou_threshold, host.limits(self)))
        return Found(merged, settings.keypoint_flip).reversed(frame).parts

    def _chosen(self, image: Tensor, views: tuple[View, ...]) -> list[bool]:
        if self._anyangle_wrapper.by == "router":
            normalised = self._anyangle_detectors.normalised(self, image)
            return router_of(self).chosen(Inputs([normalised[None]], {}))[0].tolist()
        if self._anyangle_wrapper.by == "content":
            return near_best(content_scores(Inputs([image[None]], {}), views), TIE)[0].tolist()
        return [True] * len(views)


def _float_type(image: Tensor) -> torch.dtype:
    return image.dtype if image.is_floating_point() else torch.float32


class RoutesDetector(HoldsRouter):
    _anyangle_detectors: Detectors
    _plain: Callable[..., Any]

    def routed_network(self) -> nn.Module:
        backbone = self._anyangle_detectors.backbone(self)
        return self if backbone is None else backbone

    def routed_images(self, batches: Iterable[Any]) -> Iterator[Tensor]:
        for batch in batches:
            for shot in self._anyangle_detectors.batch_shots(batch):
                yield self._anyangle_detectors.normalised(self, shot.image)[None]

    def operations_on(self, batch: Any) -> int | None:
        """A borrowed router's cost is counted against the whole detector, and a copied one's against the backbone."""
        if self._anyangle_route.router is None:
            return None
        host = self._anyangle_detectors
        shot = host.batch_shots(batch)[0]
        return (
            count_operations(host.detect, self, self._plain, shot._replace(image=shot.image.clone()))
            or _UNSEEN_OPERATIONS
        )


def is_detector(model: object) -> bool:
    return isinstance(model, RunsViews) or (isinstance(model, nn.Module) and detectors_of(model) is not None)


def parts_in(model: nn.Module, image: Tensor) -> Parts:
    """What a detector, wrapped or plain, finds in one image (channels, height, width) as its host takes it."""
    if isinstance(model, RunsViews):
        return model._merged(model._anyangle_detectors.alone(image))
    host = detectors_of(model) or Detectors()
    return host.detect(model, model, host.alone(image))


def objects_in(model: nn.Module, image: Tensor) -> Objects:
    if MAIN not in (parts := parts_in(model, image)):
        raise ValueError(f"This {type(model).__name__} gives {', '.join(parts)}, and no objects.")
    return parts[MAIN]
