"""Showing a model unlabelled images, for its router and for the norms after its FRPC layers."""

import contextlib
import itertools
import logging
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from anyangle._batches import checked_batches
from anyangle._checks import listing
from anyangle._conv.layer import PoolsFilters
from anyangle._engine.agreement import all_class_scores, tuned_threshold
from anyangle._engine.content import content_scores
from anyangle._recipes import Route
from anyangle._route import fit
from anyangle._route.holder import HoldsRouter, router_of, set_router, summarise_router
from anyangle._route.routed import plain_run
from anyangle._surgery.converted import converted_within, forward_signature, route_of
from anyangle._surgery.norms import refresh_norms
from anyangle._surgery.plan_views import forward_engine
from anyangle._values.inputs import Inputs


def calibrate[Model: nn.Module](model: Model, batches: Iterable[Any]) -> Model:
    """From unlabelled images, fit the model's router or tune its agreement, and refresh the norms after FRPC.

    No weight and no other statistic changes. Reverting or replacing the FRPC recipe brings the old statistics
    back, unless the model has trained since. On an error, the model stays as it was.

    The router's held-out accuracy goes to the `anyangle` logger, and `describe` shows it. A warning says if the
    images have no "up" to find.

    Args:
        batches: Preprocessed images (batch, channels, height, width), `(images, labels)` pairs, or dicts of
            keywords, as from a `DataLoader`. They are read once. About a hundred are enough for FRPC.
            A router needs a few hundred upright ones, and stops reading at 2,000.
    """
    converted = converted_within(model)
    pooled: list[nn.Module] = [layer for layer in model.modules() if isinstance(layer, PoolsFilters)]
    holders = {name: module for name, module in model.named_modules() if isinstance(module, HoldsRouter)}
    if not (converted or pooled or holders):
        raise ValueError(f"This {type(model).__name__} has nothing to calibrate. Call convert_model first.")
    agreeing = {name: each for name, each in converted.items() if getattr(route_of(each), "by", "") == "agreement"}
    if len(holders | agreeing) > 1:
        raise ValueError(f"{listing(holders | agreeing)} each have a router. Calibrate them one by one.")
    holder = next(iter(holders.values()), None)
    network = next(iter(agreeing.values()), model) if holder is None else holder.routed_network()
    sample: list[Any] = []
    if holder is not None and not isinstance(batches, torch.Tensor):
        sample = list(itertools.islice(batches := iter(batches), 1))
        batches = itertools.chain(sample, batches)
    checked = checked_batches(
        batches if holder is None else holder.routed_images(batches), network, forward_signature(network)
    )
    images: Iterator[Inputs] = (batch for batch, _ in checked)
    first = next(images, None)
    if first is None:
        raise ValueError("calibrate got no images: batches is empty.")
    images = itertools.chain([first], images)

    with torch.no_grad(), in_eval_mode(model), contextlib.ExitStack() as undo:
        if holder is not None:
            shown = _at_most(fit.MOST_IMAGES, images)
            if pooled:
                shown, images = itertools.tee(shown)
            undo.callback(set_router, holder, holder._anyangle_router)
            set_router(
                holder,
                fit.fit_router(
                    network, shown, holder._anyangle_route, holder.operations_on(sample[0] if sample else batches)
                ),
            )
            _report(holder)
        if agreeing:  # It goes last, since it depends on the norms.
            images = iter(kept := list(_at_most(fit.MOST_IMAGES, images)))
            if (count := sum(batch.count for batch in kept)) < fit.FEWEST_IMAGES:
                raise ValueError(
                    f"calibrate got {count} images. Agreement needs {fit.FEWEST_IMAGES}, and a few hundred to be good."
                )
        if pooled:
            owners = (each for each in converted.values() if any(layer in pooled for layer in each.modules()))
            refresh_norms(network, pooled, images, next(owners, None))
        if agreeing:
            _tune_agreement(network, kept)
        undo.pop_all()
    return model


def _tune_agreement(model: Any, batches: list[Inputs]) -> None:
    batches[0].with_tensors(torch.clone).call(model)  # It confirms the outputs' layouts.
    plan = model._anyangle_plans[Route]
    engine = forward_engine(model, plan)
    logits = torch.cat([all_class_scores(plain_run(model, engine, batch)).cpu() for batch in batches])
    if not logits.isfinite().all():
        raise ValueError("The model's scores on these images are NaN or overflow. Check their preprocessing.")
    content = torch.cat([content_scores(batch, engine.views).cpu() for batch in batches])
    threshold, passes, matched = tuned_threshold(content, logits, plan.recipe.cost)
    model._set_cover(replace(plan.cover, threshold=threshold), None)
    message = "Agreement takes %.2f passes, and gives the answer of all views for %.1f%% of these images."
    logging.getLogger("anyangle").info(message, passes, 100 * matched)


def _report(holder: HoldsRouter) -> None:
    logging.getLogger("anyangle").info("The router %s.", summarise_router(holder))
    router = router_of(holder)
    accuracy, chance = router.settings.held_out_accuracy, 1 / sum(not view.mirror for view in router.views)
    if accuracy < chance + (1 - chance) / 4:
        warnings.warn(
            f"The router finds the turn of only {accuracy:.0%} of held-out images, where chance is {chance:.0%}. "
            "They seem to have no natural 'up', as with cells or aerial tiles, or they are not all upright. "
            "The model is still invariant, but for such images Route(by='agreement') is the better choice if it gives "
            "class scores. Otherwise FME merges all views, and Route(by='content') takes one pass.",
            stacklevel=3,
        )


def _at_most(count: int, batches: Iterable[Inputs]) -> Iterator[Inputs]:
    for images in batches:
        yield images.rows(slice(count))
        if (count := count - images.count) <= 0:
            return


@contextlib.contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode
