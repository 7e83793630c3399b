"""Every recipe on every model of the zoo: right, or refused with the option that helps."""

import dataclasses

import pytest
import torch

from anyangle import describe
from zoo import CASES, checks, reference
from zoo.case import MAP, Case
from zoo.checks import BATCH, TOLERANCE
from zoo.nests import call, outline, tensors
from zoo.parts import Segmenter


def each_of(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def test_the_zoo_is_large_and_seldom_needs_help():
    assert len({case.name for case in CASES}) == len(CASES) >= 100
    assert sum(not case.help for case in CASES) >= 0.95 * len(CASES)


@each_of(CASES)
@torch.no_grad()
def test_the_reference_is_exact_and_the_plain_model_is_not(case):
    host = checks.host_of(case, "fme")
    for size in case.sizes:
        arguments = case.arguments(BATCH, size)
        assert checks.turn_gap(case, reference.plain, host, arguments) > 20 * TOLERANCE
        for way in reference.ensembles(case).values():
            assert checks.turn_gap(case, way, host, arguments) < TOLERANCE / 10


@pytest.mark.parametrize("unit", ["pixels", "fraction"])
@pytest.mark.parametrize("quarters", [1, 2, 3])
def test_the_reference_moves_points_and_boxes_with_their_pixels(unit, quarters):
    def measured(image):
        y, x = image.nonzero().float().T
        found = torch.stack([x.mean() + 0.5, y.mean() + 0.5, x.min(), y.min(), x.max() + 1, y.max() + 1])
        return {"": (found / torch.tensor(image.shape[::-1]).repeat(3) if unit == "fraction" else found)[None]}

    image = torch.zeros(7, 12)
    image[1:3, 2:7] = 1
    case = Case(Segmenter, directions=({"points": [(0, 1)], "boxes": [(2, 3, 4, 5)], "unit": unit},))
    moved = reference.turn_outputs(case, measured(image), quarters, image.shape)
    torch.testing.assert_close(moved, measured(image.rot90(quarters)))


def test_the_reference_turns_tokens_as_their_map():
    def with_prefix(maps):
        return {"": torch.cat([torch.ones(1, 1, 3), maps.flatten(2).mT], 1)}

    maps, case = torch.randn(1, 3, 2, 5), Case(Segmenter, "b (h w) c", patch=4)
    turned = reference.turn_outputs(Case(Segmenter, MAP), {"": maps}, 1, (8, 20))[""]
    torch.testing.assert_close(reference.turn_outputs(case, with_prefix(maps), 1, (8, 20)), with_prefix(turned))


def test_the_references_vote_gives_a_tie_to_the_smallest_value():
    assert reference.vote(torch.tensor([[7, 7, 2, 7], [7, 2, 2, 7], [9, 4, 3, 5]]).T).tolist() == [7, 2, 3]
    assert reference.vote(torch.tensor([[1, 1, 0, 1], [1, 0, 0, 1]]).bool().T).tolist() == [True, False]


@pytest.mark.parametrize(
    ("case", "recipe"),
    [
        pytest.param(case, recipe, id=f"{recipe}-{case.name}")
        for recipe in checks.RECIPES
        for case in CASES
        if checks.suits(case, recipe)
    ],
)
def test_a_recipe_is_right(case, recipe):
    checks.assert_right(case, recipe)


@each_of(CASES)
def test_an_example_confirms_before_the_first_call(case):
    example = checks.as_example(case, case.arguments(2, case.sizes[0], seed=6))
    if case.help:
        checks.assert_refused(case, "fme", example=example)
    model = checks.converted(case, "fme", layouts=case.help, example=example)
    assert "Invariant:" in describe(model)
    checks.assert_right_at(case.sizes[-1], case, "fme", model, checks.host_of(case, "fme"))


@pytest.mark.parametrize("recipe", ["fme", "whole", "confidence"])
@each_of([case for case in CASES if case.training_outputs])
def test_outputs_that_appear_only_in_training_are_exact_and_train(case, recipe):
    model, arguments = checks.converted(case, recipe), case.arguments(BATCH, case.sizes[-1])
    call(model, arguments)

    in_training = dataclasses.replace(case, outputs=case.training_outputs)
    result = call(model.train(), arguments)
    assert outline(result) == outline(call(case.fresh(), arguments))
    assert checks.turn_gap(in_training, reference.plain, model, arguments) < TOLERANCE
    sum(output.square().mean() for output in tensors(result).values()).backward()
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []
