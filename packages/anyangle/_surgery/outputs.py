"""A model's outputs for each view, and what is known of how they turn."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from anyangle._detect.running import RunsViews, is_detector
from anyangle._engine.choosing import in_order
from anyangle._engine.frames import frames_among
from anyangle._engine.run import Engine, Run
from anyangle._hosts import host_of, takes_any_layout
from anyangle._hosts.base import WHOLE
from anyangle._recipes import FME
from anyangle._rerouting.stand_ins import without_entries
from anyangle._surgery.calibrate import in_eval_mode
from anyangle._surgery.converted import forward_signature, views_plan_of
from anyangle._surgery.plan_views import forward_engine
from anyangle._values.inputs import as_inputs
from anyangle._values.layouts import CHANNELS_FIRST, parse_layouts
from anyangle._values.nests import replaced
from anyangle._views.sets import View, parse_views, views_name


def engine_of(model: nn.Module) -> Engine:
    """For the outputs of `forward`: as its conversion reads them, or else by its host's word and their axes."""
    if (plan := views_plan_of(model)) is not None:
        engine = forward_engine(model, plan)
        return replace(engine, found=engine.found | {"*": (*engine.found.get("*", ()), *CHANNELS_FIRST["*"])})
    found = parse_layouts(host_of(model).layouts(model))
    found |= {"*": (*found.get("*", ()), *CHANNELS_FIRST["*"])}
    return Engine(
        parse_views("c4"), signature=forward_signature(model), found=found, takes_any_layout=takes_any_layout(model)
    )


@torch.no_grad()
def view_outputs(model: nn.Module, images: Any, views: str | Sequence[str] | None = None) -> Any:
    """The plain model's outputs for each view, reversed, with the views as a first axis. It runs in eval mode.

    Their spread shows how far an answer depends on the orientation. Cells that a tilted view never saw are NaN.

    Args:
        images: Preprocessed, as for the model itself, or a tuple of its arguments or a dict of its keywords.
        views: By default those of the model's `FME` or `Route`, or else `"c4"`. The image itself comes first.

    >>> outputs = view_outputs(nn.Conv2d(3, 2, 3, padding=1), torch.rand(1, 3, 8, 5))
    >>> outputs.shape, outputs.softmax(2).std(0).shape
    (torch.Size([4, 1, 2, 8, 5]), torch.Size([1, 2, 8, 5]))
    """
    if not isinstance(model, nn.Module) or is_detector(model):
        raise TypeError(f"view_outputs needs a model that gives scores or maps, not a {type(model).__name__}.")
    with in_eval_mode(model):
        inputs = as_inputs(images, forward_signature(model))
        if (plan := views_plan_of(model)) is not None and plan.cover.is_pending:
            inputs.with_tensors(torch.clone).call(model)  # It confirms the outputs' layouts.
        engine = engine_of(model)
        engine = engine if views is None else replace(engine, views=parse_views(views_name(views)))
        run = Run(engine, _without_ensemble(model), inputs, model)
        pieces = in_order(run)

    def stacked(key: str) -> Tensor:
        outputs = [piece.outputs[key] for piece in pieces]
        for place, piece in enumerate(pieces):
            if key in piece.seen:
                if not outputs[place].is_floating_point():
                    raise ValueError(f"The output {key!r} holds integers, so it cannot mark a tilted view's corners.")
                outputs[place] = outputs[place].masked_fill(~piece.seen[key], math.nan)
        return torch.stack(outputs)

    return replaced(run.nest, {key: stacked(key) for key in run.layouts})


def _without_ensemble(model: nn.Module) -> nn.Module:
    plan = views_plan_of(model)
    return without_entries(model, {edit.name for edit in plan.edits}) if plan else model


def exact_frames(model: object) -> tuple[View, ...]:
    """The mirrors and quarter turns under which a model's outputs turn with the image, as plain maps do."""
    if isinstance(model, RunsViews):
        return frames_among(parse_views(model._anyangle_wrapper.views))
    if (plan := views_plan_of(model)) is None or plan.cover.align == "host":
        return ()
    is_partial = any(getattr(plan.recipe, option, None) for option in ("through", "layers", "directions"))
    return () if is_partial else frames_among(parse_views(plan.recipe.views))


def is_mean_of_views(model: nn.Module) -> bool:
    """Whether its outputs are the mean of `view_outputs`."""
    plan = views_plan_of(model)
    return (
        plan is not None and isinstance(plan.recipe, FME) and (plan.cover.place, plan.cover.reduce) == (WHOLE, "mean")
    )
