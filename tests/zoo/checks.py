"""What it means for a converted model to be right."""

import contextlib
import inspect
import warnings

import pytest
import torch
from torch import nn

from anyangle import FME, FRPC, Directions, Route, calibrate, convert_model, describe, restore_model
from zoo import reference
from zoo.case import ANY_SIZE, SCORES, as_if_trained
from zoo.nests import call, mapped, outline, split, tensors

RECIPES = {
    "fme": FME,
    "whole": lambda **options: FME(whole=True, **options),
    "confidence": lambda **options: Route(by="confidence", **options),
    "content": lambda **options: Route(by="content", **options),
    "router": Route,
    "bare": FME,
}
BATCH = 3
TOLERANCE = 1e-4


def gap(actual, expected):
    """The largest difference, as a share of that output's scale. Integers and booleans must be equal."""
    assert {name: leaf.shape for name, leaf in actual.items()} == {name: leaf.shape for name, leaf in expected.items()}
    gaps = [
        (actual[name] - leaf).abs().max() / leaf.abs().max().clamp(min=0.1)
        if leaf.is_floating_point()
        else (actual[name] != leaf).any().float()
        for name, leaf in expected.items()
    ]
    return torch.stack(gaps).max().nan_to_num(torch.inf).item()


def one_image(values, row):
    return mapped(lambda _, tensor: tensor[row : row + 1] if tensor.shape[:1] == (BATCH,) else tensor, values)


def turn_gap(case, run, model, arguments):
    """How far `run` is from exact, at the worst of the three turns."""
    upright, size = run(case, model, arguments), reference.size_of(case, arguments)
    return max(
        gap(
            run(case, model, reference.turn_arguments(case, arguments, quarters)),
            reference.turn_outputs(case, upright, quarters, size),
        )
        for quarters in (1, 2, 3)
    )


def suits(case, recipe):
    """A router needs convolutions that run on small views."""
    if recipe != "router":
        return True
    convolutions = sum(isinstance(layer, nn.Conv2d) for layer in case.fresh().modules())
    return case.suits_router and case.sizes == ANY_SIZE and convolutions >= 2


def as_keywords(case, arguments):
    positional, keywords = split(arguments)
    return dict(zip(inspect.signature(case.fresh().forward).parameters, positional, strict=False)) | keywords


def as_example(case, arguments):
    positional, keywords = split(arguments)
    if keywords:
        return as_keywords(case, arguments)
    return positional[0] if len(positional) == 1 and isinstance(positional[0], torch.Tensor) else positional


def with_frpc(model):
    with contextlib.suppress(ValueError):  # It has no eligible layer.
        convert_model(model, FRPC())
    return model


def converted(case, recipe, *, layouts=None, **example):
    """Convert first and train second, so that a conversion must hold for weights that it never saw."""
    options = {"layouts": dict(layouts)} if layouts else {}
    if case.directions:
        options["directions"] = [Directions(**meaning) for meaning in case.directions]
    model, recipes = case.fresh(), [RECIPES[recipe](**options)]
    if recipe == "bare":
        # The bare call takes no options, so a user who needs some spells its recipes out.
        model, recipes = (with_frpc(model), recipes) if options else (model, [])

    state = {key: value.clone() for key, value in case.fresh().state_dict().items()}
    random_state = torch.get_rng_state()
    convert_model(model, *recipes, **example)
    after = model.state_dict()
    assert all(torch.equal(after[key], value) for key, value in state.items()), "converting changed the state"
    assert all(module.training for module in model.modules()), "converting changed a mode"
    assert torch.equal(torch.get_rng_state(), random_state), "converting drew random numbers"

    as_if_trained(model)
    if recipe == "router":
        batches = [case.arguments(16, (32, 32), seed) for seed in (3, 4, 5)]
        are_images = isinstance(as_example(case, batches[0]), torch.Tensor)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The router finds")  # A poor router must be exact too.
            calibrate(model, [batch[0] if are_images else as_keywords(case, batch) for batch in batches])
    return model


def host_of(case, recipe):
    """The model that the reference loops over."""
    return as_if_trained(with_frpc(case.fresh()) if recipe == "bare" else case.fresh())


def assert_routed(case, recipe, host, arguments, outputs):
    views = reference.reversed_views(case, host, arguments)
    answers = reference.routed(views)
    name, first = next(iter(outputs.items()))
    has_scores = reference.layout_of(case, name) == SCORES and first.is_floating_point() and first.shape[1] > 1
    for row in range(BATCH):
        choices = list(answers)
        if recipe == "confidence" and has_scores and not case.directions:
            entropy = reference.entropies(views)[row]
            choices = [choice for choice in choices if entropy[list(choice)].max() <= 1.01 * entropy.min()]
        own = one_image(outputs, row)
        is_found = any(gap(own, one_image(answers[choice], row)) < TOLERANCE for choice in choices)
        assert is_found, f"image {row} equals no view that the route may pick"


def assert_matches_reference(case, recipe, host, arguments, outputs):
    if recipe in ("confidence", "content", "router"):
        assert_routed(case, recipe, host, arguments, outputs)
        return
    ways = {"whole": reference.whole} if recipe == "whole" else reference.ensembles(case)
    gaps = {place: gap(outputs, way(case, host, arguments)) for place, way in ways.items()}
    assert min(gaps.values()) < TOLERANCE, f"differs from the reference: {gaps}"


@torch.no_grad()
def assert_right_at(size, case, recipe, model, host):
    arguments = case.arguments(BATCH, size)
    result = call(model, arguments)
    assert outline(result) == outline(call(host, arguments)), "the outputs' structure, types or metadata changed"
    error = turn_gap(case, reference.plain, model, arguments)
    assert error < TOLERANCE, f"not exact at {size}: {error:.2g}"
    assert_matches_reference(case, recipe, host, arguments, tensors(result))

    last = one_image(arguments, BATCH - 1)
    alone = call(model, last)
    assert outline(alone) == outline(call(host, last)), "a lone image's structure, types or metadata changed"
    assert gap(tensors(alone), one_image(tensors(result), BATCH - 1)) < TOLERANCE, "an image depends on its batch"


def assert_refused(case, recipe, **example):
    with pytest.raises((ValueError, TypeError), match="layouts"):
        call(converted(case, recipe, **example), case.arguments(BATCH, case.sizes[0]))


def assert_right(case, recipe):
    if case.help:
        assert_refused(case, recipe)
    model, host = converted(case, recipe, layouts=case.help), host_of(case, recipe)
    for size in case.sizes:
        assert_right_at(size, case, recipe, model, host)
    assert "Invariant:" in describe(model), describe(model)

    restored, arguments = restore_model(case.fresh(), model.state_dict()).eval(), case.arguments(BATCH, case.sizes[-1])
    with torch.no_grad():
        error = gap(tensors(call(restored, arguments)), tensors(call(model, arguments)))
    assert error < TOLERANCE, f"the checkpoint gives other outputs: {error:.2g}"
