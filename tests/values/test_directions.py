"""Outputs that have a direction. A network that is right in every view must come out of the ensemble unchanged."""

import json

import pytest
import torch
import torch.nn.functional as F
import yaml
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from anyangle import FME, Directions, FeatureEnsemble, Recipe, Route, convert_model, register_view, restore_model
from reference import turn
from support import small_resnet

register_view("mirrored_by_hand", lambda images: images.flip(3), lambda maps: maps.flip(3))
RIGHT, UP, LEFT, DOWN = range(4)
COMPASS = Directions(mirror=[(RIGHT, LEFT)], quarter_turn=[(RIGHT, UP, LEFT, DOWN), (4, 5)])


def slope(images):
    """(x, y) towards the brighter side, with y down."""
    padded = F.pad(images[:, :1], (1, 1, 1, 1), mode="replicate")
    return torch.cat(
        [padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2], padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]], 1
    )


def compass(images):
    x, y = slope(images).unbind(1)
    return torch.stack([x, -y, -x, y, x.abs(), y.abs()], 1)


class Network(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, images):
        return self.function(images)


@pytest.mark.parametrize("recipe", [FME(reduce="max"), FME(reduce="mean"), Route(by="confidence")])
@pytest.mark.parametrize("views", ["c2", "c4", "d4"])
def test_vectors_and_classes_come_back_as_the_image_has_them(recipe, views):
    def outputs(images):
        normals = torch.cat([images[:, 1:2], slope(images) * torch.tensor([1, -1]).view(2, 1, 1)], 1)
        return {
            "flow": slope(images),
            "normals": normals,
            "sides": compass(images),
            "side": compass(images).mean((2, 3)),
            "grey": images,
        }

    directions = [
        Directions(vectors=[(0, 1)], output="flow"),
        Directions(vectors=[(1, 2, 0)], y_axis="up", output="normals"),
        *({**vars(COMPASS), "output": key} for key in ("sides", "side")),
    ]
    recipe = Recipe.from_dict({**recipe.to_dict(), "views": views, "directions": directions})
    images = torch.randn(2, 3, 7, 10)
    assert_close(convert_model(Network(outputs), recipe)(images), outputs(images))


@pytest.mark.parametrize("reduce", ["max", "mean"])
def test_tilted_views_turn_vectors_by_their_angle(reduce):
    ramp = (0.3 * torch.arange(21.0) - 0.7 * torch.arange(21.0)[:, None])[None, None]
    merged = FeatureEnsemble(Network(slope), "d12", reduce, directions=Directions(vectors=[(0, 1)]))(ramp)
    assert_close(merged[0, :, 10, 10], torch.tensor([0.6, -1.4]), atol=1e-4, rtol=0)


def test_a_half_turn_swaps_its_pairs():
    images, directions = torch.randn(1, 1, 5, 6), Directions(half_turn=[(RIGHT, LEFT), (UP, DOWN)])
    assert_close(FeatureEnsemble(Network(compass), "c2", directions=directions)(images), compass(images))


@given(
    size=st.tuples(st.integers(3, 9), st.integers(3, 9)),
    reduce=st.sampled_from(["max", "mean"]),
    is_blank=st.booleans(),
)
def test_any_networks_vectors_turn_with_the_image(size, reduce, is_blank):
    # On a blank image, the views' vectors tie in length.
    network, images = nn.Conv2d(3, 3, 3, padding=1).double(), torch.randn(2, 3, *size).double() * (not is_blank)
    model = FeatureEnsemble(network, "d4", reduce, directions=Directions(vectors=[(0, 1)]))
    x, y, other = model(images).unbind(1)
    assert_close(model(turn(images)), turn(torch.stack([y, -x, other], 1)))
    assert_close(model(images.flip(3)), torch.stack([-x, y, other], 1).flip(3))


def test_the_maximum_takes_the_longest_vector_whole_and_trains_through_it():
    network, images = nn.Conv2d(3, 2, 3, padding=1), torch.randn(2, 3, 6, 5)
    each = [
        torch.view_as_complex(turn(network(turn(images, k)), -k).movedim(1, 3).contiguous()) * 1j**k for k in range(4)
    ]
    longest = torch.stack(each).gather(0, torch.stack(each).abs().argmax(0, keepdim=True))[0]
    outputs = (
        FeatureEnsemble(network, directions=Directions(vectors=[(0, 1)]))(images),
        torch.view_as_real(longest).movedim(3, 1),
    )
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(output.square().sum(), network.weight) for output in outputs))


@torch.no_grad()
def test_a_classifier_swaps_its_classes_and_saves_that():
    recipe, images = FME("d4", directions=Directions(mirror=[(0, 3)])), torch.randn(2, 3, 40, 33)
    model = convert_model(small_resnet(), recipe)
    assert_close(model(turn(images).flip(3)), model(images)[:, [3, 1, 2, 0, 4]], atol=1e-4, rtol=0)
    assert_close(restore_model(small_resnet(), model.state_dict())(images), model(images))
    assert Recipe.from_dict(yaml.safe_load(yaml.safe_dump(recipe.to_dict()))) == recipe
    assert "directions" not in json.dumps(FME().to_dict())
    with pytest.raises(RuntimeError, match="directions"):
        convert_model(small_resnet(), FME("d4")).load_state_dict(model.state_dict())


def run(directions, function=compass):
    return FeatureEnsemble(Network(function), directions=directions)(torch.randn(1, 1, 4, 4))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Directions(), "no channel"),
        (lambda: Directions(mirror=(0, 1)), r"as in \[\(0, 1\)\]"),
        (lambda: Directions(quarter_turn=[(0, 1, 2)]), "2 or 4"),
        (lambda: Directions(mirror=[(0, 1), (1, 2)]), "twice"),
        (lambda: Directions(mirror=[(0, 1)], vectors=[(1, 2)]), "two meanings"),
        (lambda: FME("d4", directions=Directions(quarter_turn=[(0, 1, 2, 3)])), "disagree"),
        (lambda: FME("c4", directions=Directions(half_turn=[(6, 9)])), "views='c2'"),
        (lambda: FME("c8", directions=COMPASS), "between the quarter turns"),
        (lambda: FME("scale:2", directions={"vectors": [(0, 1)]}), "Scaled views"),
        (lambda: FME("mirrored_by_hand", directions=COMPASS), "registered view"),
        (lambda: FME(through="layer3", directions=COMPASS), "leave outside"),
        (lambda: FME(directions={"vector": [(0, 1)]}), "Did you mean 'vectors'"),
        (lambda: FME(directions=[COMPASS, COMPASS]), "output of their own"),
        (lambda: run(COMPASS, slope), "channel 5"),
        (lambda: run(Directions(mirror=[(0, 1)], output="flow")), "output 'flow'"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
