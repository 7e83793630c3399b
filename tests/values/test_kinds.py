"""Reductions, points between the quarter turns, and padded batches."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from anyangle import FME, Directions, FeatureEnsemble, convert_model
from reference import turn
from zoo.parts import Segmenter


@given(st.sampled_from(["c2", "c4"]), st.integers(3, 9), st.integers(3, 9))
def test_the_median_of_an_even_number_is_the_mean_of_the_middle_two(views, height, width):
    plain, images = Segmenter(), torch.randn(2, 3, height, width)
    each = torch.stack([turn(plain(turn(images, k)), -k) for k in range(0, 4, 2 if views == "c2" else 1)])
    assert_close(FeatureEnsemble(plain, views, "median")(images), each.quantile(0.5, 0))


class BrightSpot(nn.Module):
    """Its centre as a point, and a box two pixels to each side."""

    def forward(self, images):
        weights = images[:, 0] / images.sum((2, 3), keepdim=True)[:, 0]
        y, x = ((weights.sum(axis) * (torch.arange(images.shape[4 - axis]) + 0.5)).sum(1) for axis in (2, 1))
        return torch.stack([x, y, x - 2, y - 2, x + 2, y + 2], 1)


@pytest.mark.parametrize(("views", "has_box"), [("d4", True), ("d12", False), ("c4+scale:2", False)])
def test_a_point_comes_back_to_where_it_is(views, has_box):
    images = torch.zeros(1, 1, 30, 41)
    images[..., 10:13, 24:27] = 1
    meaning = Directions(points=[(0, 1)], boxes=[(2, 3, 4, 5)] * has_box)
    found = FeatureEnsemble(BrightSpot(), views, directions=meaning)(images)[0]
    assert_close(found[: 6 if has_box else 2], BrightSpot()(images)[0, : 6 if has_box else 2], atol=0.05, rtol=0)


def test_coordinates_refuse_the_max():
    with pytest.raises(ValueError, match="'mean' or 'median'"):
        FME(reduce="max", directions=Directions(points=[(0, 1)]))


class FromTheCorner(nn.Module):
    """It counts on each image starting at the top left."""

    def forward(self, images, valid):
        return (images * valid[:, None]).cumsum(2).cumsum(3) * valid[:, None] + images[..., :1, :1] * valid[:, None]


@pytest.mark.parametrize("key", ["valid", "pixel_mask"])
def test_a_padded_batch_gives_each_image_what_it_gets_alone(key):
    class Named(FromTheCorner):
        def forward(self, images, **masks):
            return super().forward(images, masks[key])

    model = convert_model(Named(), FME(layouts={"valid": "padding"}))
    images, valid = torch.randn(2, 2, 9, 12), torch.zeros(2, 9, 12, dtype=torch.long)
    sizes = [(9, 7), (5, 12)]
    for row, (height, width) in enumerate(sizes):
        valid[row, :height, :width] = 1
    together = model(images, **{key: valid})
    for row, (height, width) in enumerate(sizes):
        image = images[row : row + 1, :, :height, :width]
        views = [turn(image, quarters) for quarters in range(4)]
        each = [turn(FromTheCorner()(view, torch.ones_like(view[:, 0])), -k) for k, view in enumerate(views)]
        assert_close(together[row : row + 1, :, :height, :width], torch.stack(each).mean(0))
