"""Which way up a routed model finds each image."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anyangle._checks import check_images
from anyangle._recipes import Route
from anyangle._route.router import turn_probabilities
from anyangle._surgery.calibrate import in_eval_mode
from anyangle._surgery.converted import converted_within
from anyangle._surgery.router_holder import HoldsRouter, router_of
from anyangle._surgery.stand_ins import ENTRIES_ATTRIBUTE


class Orientation(NamedTuple):
    degrees: Tensor
    """How far each image is turned anticlockwise from upright, from 0 up to 360."""
    confidence: Tensor
    """From 0 to 1. A router's is a probability, fitted on held-out images."""


def orientation(model: nn.Module, images: Any) -> Orientation:
    """The turn of each image, as a model converted with `Route` sees it.

    `image.rot90(-int(degrees) // 90, (-2, -1))` or Pillow's `photo.rotate(-degrees, expand=True)` sets it upright.

    Args:
        images: Preprocessed, as for the model itself.
    """
    holder = next((module for module in model.modules() if isinstance(module, HoldsRouter)), None)
    if holder is not None:
        score: Any = router_of(holder)
        batches, views = holder._routed_images([images]), score.views
    else:
        routed = [each for each in converted_within(model).values() if Route in each._anyangle_plans]
        if not routed:
            raise ValueError("orientation needs a routed model. Call convert_model(model, Route()) and calibrate it.")
        entry = getattr(routed[0], ENTRIES_ATTRIBUTE)["forward"]
        batches, views, score = [images], entry.ensemble.views, functools.partial(entry.sureness, routed[0])
    scores = [torch.empty(0, len(views))]
    with in_eval_mode(model):
        for batch in batches:
            check_images(batch)
            scores += [score(batch).cpu()] if len(batch) else []
    degrees, probabilities = turn_probabilities(torch.cat(scores), views)
    confidence, best = probabilities.max(1)
    if confidence.isnan().any():
        raise ValueError(f"Images {confidence.isnan().nonzero()[:, 0].tolist()} hold NaN or infinite values.")
    return Orientation(degrees[best], confidence)
