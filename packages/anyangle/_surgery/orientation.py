"""Which way up a routed model finds each image."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anyangle._detect.running import RunsViews
from anyangle._engine.choosing import in_order, sureness
from anyangle._engine.content import content_scores
from anyangle._engine.run import Engine
from anyangle._recipes import Route
from anyangle._route.holder import HoldsRouter, router_of
from anyangle._route.routed import plain_run
from anyangle._route.router import turn_probabilities
from anyangle._surgery.calibrate import in_eval_mode
from anyangle._surgery.converted import converted_within, forward_signature, route_of
from anyangle._surgery.plan_views import forward_engine
from anyangle._values.inputs import Inputs, as_inputs


class Orientation(NamedTuple):
    degrees: Tensor
    """How far each image is turned anticlockwise from upright, from 0 up to 360."""
    confidence: Tensor
    """From 0 to 1. A router's is a probability, fitted on held-out images."""


def orientation(model: nn.Module, images: Any) -> Orientation:
    """The turn of each image, as a model converted with `Route` sees it.

    `image.rot90(-int(degrees) // 90, (-2, -1))` or Pillow's `photo.rotate(-degrees, expand=True)` sets it upright.

    With `by="content"` or `"agreement"` it is the turn from the first view that runs, which need not be upright.

    Args:
        images: Preprocessed, as for the model itself, or a tuple of its arguments or a dict of its keywords.
    """
    holder = next((module for module in model.modules() if isinstance(module, HoldsRouter)), None)
    if holder is not None:
        score: Any = router_of(holder)
        network, batches, views = holder.routed_network(), holder.routed_images([images]), score.views
    elif any(isinstance(module, RunsViews) for module in model.modules()):
        raise ValueError("For a detector, orientation needs a router. Wrap it with Route(router='resnet18').")
    else:
        routed = [each for each in converted_within(model).values() if Route in each._anyangle_plans]
        if not routed:
            raise ValueError("orientation needs a routed model. Call convert_model(model, Route()) and calibrate it.")
        network, batches = routed[0], [images]
        if routed[0]._anyangle_plans[Route].cover.is_pending:  # type: ignore[union-attr]
            with torch.no_grad(), in_eval_mode(model):
                as_inputs(images, forward_signature(network)).call(network)
        engine = forward_engine(network, routed[0]._anyangle_plans[Route])
        views, score = engine.views, functools.partial(_scores, network, engine, route_of(routed[0]).by)
    scores = [torch.empty(0, len(views))]
    with in_eval_mode(model):
        for batch in batches:
            inputs = as_inputs(batch, forward_signature(network))
            scores += [score(inputs).cpu()] if inputs.count else []
    degrees, probabilities = turn_probabilities(torch.cat(scores), views)
    confidence, best = probabilities.max(1)
    if confidence.isnan().any():
        raise ValueError(f"Images {confidence.isnan().nonzero()[:, 0].tolist()} hold NaN or infinite values.")
    return Orientation(degrees[best], confidence)


@torch.no_grad()
def _scores(model: nn.Module, engine: Engine, by: str, inputs: Inputs) -> Tensor:
    if by != "confidence":
        return content_scores(inputs, engine.views)
    run = plain_run(model, engine, inputs)
    return sureness(run, in_order(run))
