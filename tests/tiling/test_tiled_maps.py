"""`tiled` on maps, and `view_outputs`."""

import itertools

import numpy as np
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from anyangle import FME, Directions, Route, convert_model, tiled, view_outputs
from anyangle._tiling import maps
from anyangle.extend import Tiles


def segmenter():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 4, 5, padding=2), nn.Tanh(), nn.Conv2d(4, 3, 3, padding=1))


@given(st.integers(1, 300), st.integers(2, 64), st.sampled_from([0, 0.1, 0.25, 0.5, 0.9]))
def test_tiles_lie_alike_from_both_ends_and_overlap_as_asked(length, size, overlap):
    starts = Tiles(size, overlap).starts(length)
    assert starts == [length - size - start for start in reversed(starts)]
    assert starts[0] <= 0
    assert starts[-1] + size >= length
    assert all(b - a <= max(1, size * (1 - overlap)) for a, b in itertools.pairwise(starts))
    assert len(starts) <= 3 + max(0, length - size) // max(1, int(size * (1 - overlap)))


def plain_tiling(model, images, size, overlap):
    height, width = images.shape[2:]
    padded = torch.tensor(np.pad(images.numpy(), [(0, 0), (0, 0), (size, size), (size, size)], "symmetric"))
    ramp = torch.tensor([min(place + 1, size - place) for place in range(size)])
    total, weight = torch.zeros(len(images), 3, *padded.shape[2:]), torch.zeros(padded.shape[2:])
    for top, left in itertools.product(Tiles(size, overlap).starts(height), Tiles(size, overlap).starts(width)):
        window = ..., slice(size + top, 2 * size + top), slice(size + left, 2 * size + left)
        total[window] += model(padded[window]).detach() * ramp[:, None] * ramp
        weight[window] += ramp[:, None] * ramp
    return (total / weight)[..., size:-size, size:-size]


@settings(max_examples=25)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(7, 16), st.sampled_from([0, 0.25, 0.6]))
def test_against_a_plain_loop(height, width, size, overlap):
    model, images = segmenter(), torch.randn(2, 2, height, width)
    assert_close(tiled(model, images, size, overlap), plain_tiling(model, images, size, overlap))


@pytest.mark.parametrize("recipe", [FME(), FME("d4"), Route(by="content")], ids=str)
@pytest.mark.parametrize("size", [(41, 58), (58, 17), (13, 12), (16, 29)])
def test_the_result_turns_with_the_image_to_the_bit(recipe, size):
    model, images = convert_model(segmenter(), recipe), torch.randn(1, 2, *size)
    upright = tiled(model, images, 16)
    assert_close(upright, plain_tiling(model.eval(), images, 16, 0.25))
    for turns in (1, 2, 3):
        assert torch.equal(tiled(model, images.rot90(turns, (2, 3)), 16), upright.rot90(turns, (2, 3)))


@pytest.mark.parametrize("overlap", [0, 0.25, 0.7])
def test_a_wide_scene_is_cut_into_bands_that_leave_no_trace(overlap, monkeypatch):
    model, images = segmenter(), torch.randn(1, 2, 20, 330)
    whole, waiting = tiled(model, images, 8, overlap), []
    monkeypatch.setattr(maps, "MOST_PENDING_BYTES", 1)
    add = maps._Pending.add
    monkeypatch.setattr(maps._Pending, "add", lambda self, *args: waiting.append(len(self.sums)) or add(self, *args))
    assert torch.equal(tiled(model, images, 8, overlap), whole)
    most, waiting[:] = max(waiting), []
    tiled(model, torch.randn(1, 2, 20, 700), 8, overlap)
    assert max(waiting) <= 1.3 * most


def test_nests_layouts_and_strides():
    class Several(nn.Module):
        def forward(self, images):
            return {"same": images * 2, "more": (images[:, 0], None, nn.functional.avg_pool2d(images, 2))}

    images = torch.linspace(0, 1, 50).expand(1, 2, 37, 50)
    found = tiled(Several(), images, 16)
    assert_close(found["same"], images * 2)
    assert_close(found["more"][:2], (images[:, 0], None))
    assert_close(found["more"][2], images, atol=0.011, rtol=0)
    assert_close(tiled(torch.sin, images, 16), images.sin())


def test_vectors_keep_their_directions():
    model = convert_model(segmenter(), FME(directions=Directions(vectors=[(0, 1)]))).eval()
    images = torch.randn(1, 2, 30, 21)
    assert_close(tiled(model, images, 16), plain_tiling(model, images, 16, 0.25))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda x: x.mean((2, 3)), {}, "no map of a square tile"),
        (lambda x: x.permute(0, 2, 3, 1), {}, "no map of a square tile"),
        (lambda x: x.argmax(1), {}, "cannot be blended"),
        (torch.sin, {"overlap": 64}, "fraction of the tile"),
        (torch.sin, {"size": 0.5}, "whole number"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(ValueError, match=message):
        tiled(model, torch.zeros(1, 2, 20, 20), **{"size": 8, **options})


@pytest.mark.parametrize("recipe", [None, FME("d4"), Route(by="content")], ids=str)
def test_view_outputs_are_the_plain_models(recipe):
    plain, images = segmenter(), torch.randn(2, 2, 9, 14)
    outputs = view_outputs(convert_model(segmenter(), recipe) if recipe else plain, images)
    assert len(outputs) == (8 if recipe == FME("d4") else 4)
    for turns in range(4):
        assert_close(outputs[turns], plain(images.rot90(turns, (2, 3))).rot90(-turns, (2, 3)))


def test_view_outputs_pass_by_an_ensemble_inside_the_model():
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = timm.create_model("test_resnet", num_classes=0), nn.Linear(96, 2)

        def forward(self, images):
            return {"logits": self.head(self.body(images))}

    model, images = Own().eval(), torch.randn(1, 3, 32, 40)
    expected = torch.stack([model(images.rot90(turns, (2, 3)))["logits"] for turns in range(4)])
    assert_close(view_outputs(convert_model(model, FME()).train(), images)["logits"], expected)
    assert model.training


def test_a_tilted_view_has_no_corners():
    outputs = view_outputs(nn.Identity(), torch.ones(1, 1, 15, 15), "c8")
    assert outputs[:, 0, 0, 0, 0].isnan().tolist() == [False, True] * 4
    assert_close(outputs[:, 0, 0, 7, 7], torch.ones(8))
