"""The ensemble as a layer: its formula, its views and its alignments."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from timm.layers import Conv2dSame
from torch import nn
from torch.testing import assert_close

import reference
from anyangle import FME, FeatureEnsemble, FRPCConv2d, register_view
from anyangle._engine import run as running
from anyangle._views.grids import Axis
from anyangle._views.warp import resample
from reference import turn
from support import gradients

register_view("negative", torch.neg)
register_view("transpose", lambda images: images.mT, lambda maps: maps.mT)
register_view("in_place", lambda images: images.mul_(2))


def backbone():
    return (
        nn.Sequential(nn.Conv2d(2, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 3, 3, 2, 1)).double().eval()
    )


def images_of(*size):
    return torch.randn(2, 2, *size, dtype=torch.float64)


sizes = st.tuples(st.integers(5, 24), st.integers(5, 24))
reductions = st.sampled_from(["max", "mean"])
SETS = {"c2": ((0, 2), (False,)), "c4": ((0, 1, 2, 3), (False,)), "flip": ((0,), (False, True))}
SETS["d4"] = SETS["c4+flip"] = ((0, 1, 2, 3), (False, True))


@given(size=sizes, views=st.sampled_from(list(SETS)), reduce=reductions, one_at_a_time=st.booleans())
def test_matches_the_papers_formula(size, views, reduce, one_at_a_time):
    plain, images = backbone(), images_of(*size)
    layer = FeatureEnsemble(copy.deepcopy(plain), views, reduce)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(running, "MOST_STACKED_PIXELS", 0 if one_at_a_time else 1 << 30)
        actual = layer(images)
    expected = reference.ensemble(plain, images, reduce, *SETS[views])
    assert_close(actual, expected)
    actual.square().sum().backward()
    expected.square().sum().backward()
    assert_close(gradients(layer.backbone), gradients(plain))


@given(
    size=sizes,
    turns=st.sampled_from(["c4", "d4", "c8", "c12", "d8", "c3+c4"]),
    extra=st.sampled_from(
        ["", "+scale:0.6,1.5", "+brightness:0.5+contrast:2", "+saturation:0", "+transpose", "+negative"]
    ),
    reduce=reductions,
    align=st.sampled_from(["none", "centre"]),
    quarters=st.integers(1, 3),
)
def test_maps_are_equivariant(size, turns, extra, reduce, align, quarters):
    layer, images = FeatureEnsemble(backbone(), turns + extra, reduce, align), images_of(*size)
    maps = layer(images)
    assert maps.shape == layer.backbone(images).shape
    assert maps.isfinite().all()
    assert_close(layer(turn(images, quarters)), turn(maps, quarters))
    if turns.startswith("d"):
        assert_close(layer(images.flip(3)), maps.flip(3))


@pytest.mark.parametrize(("size", "batches"), [((300, 300), [8]), ((300, 310), [4, 4])])
def test_views_of_one_shape_share_a_batchnorm_batch(size, batches):
    plain, images = backbone().train(), images_of(*size)
    layer = FeatureEnsemble(copy.deepcopy(plain))
    seen = []
    layer.backbone[1].register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    layer(images)
    for group in [(0, 1, 2, 3)] if len(batches) == 1 else [(0, 2), (1, 3)]:
        plain(torch.cat([turn(images, quarters) for quarters in group]))
    assert seen == batches
    assert_close(layer.backbone.state_dict(), plain.state_dict())


def test_photometric_and_own_views_follow_their_definitions():
    plain, images = backbone(), images_of(9, 12)
    grey, level = images.mean(1, keepdim=True), images.mean((1, 2, 3), keepdim=True)
    for views, other in {
        "brightness:-0.5": plain(images - 0.5),
        "contrast:2": plain(2 * images - level),
        "saturation:0.5": plain((images + grey) / 2),
        "negative": plain(-images),
        "transpose": plain(images.mT).mT,
        "in_place": plain(2 * images),
        "scale:2": F.avg_pool2d(plain(F.interpolate(images[..., :8, :], scale_factor=2.0, mode="bilinear")), 2),
    }.items():
        given_images = images[..., :8, :] if views == "scale:2" else images
        assert_close(FeatureEnsemble(plain, views, "mean")(given_images), (plain(given_images) + other) / 2)


@pytest.mark.parametrize("reduce", ["max", "mean"])
@pytest.mark.parametrize("size", [(21, 21), (15, 31)])
def test_corners_that_a_view_never_saw_take_no_part(reduce, size):
    class Lookout(nn.Module):
        """Reports 1 on the image itself and 3 on its tilted views, whose corners are blank."""

        def forward(self, x):
            return (3 - 2 * x[:, :, :1, :1].gt(0.5).to(x)).expand_as(x)

    maps = FeatureEnsemble(Lookout(), "c8", reduce)(torch.ones(1, 1, *size))[0, 0]
    assert_close(maps[[0, 0, -1, -1], [0, -1, 0, -1]], torch.ones(4))
    assert maps[size[0] // 2, size[1] // 2].item() == pytest.approx(3 if reduce == "max" else 2)


def blob(size, centre, width=5.0):
    rows, columns = (torch.arange(length, dtype=torch.float64) - at for length, at in zip(size, centre, strict=True))
    return torch.exp(-(rows[:, None] ** 2 + columns**2) / (2 * width**2))[None, None]


def centre_of(maps):
    mass = maps[0, 0] / maps.sum()
    return torch.stack([(mass.sum(1 - axis) * torch.arange(mass.shape[axis])).sum() for axis in (0, 1)])


def averaging(*layers):
    """Symmetric filters, so that a blob stays where it is."""
    network = nn.Sequential(*layers).double()
    for conv in network.modules():
        if isinstance(conv, nn.Conv2d):
            nn.init.constant_(conv.weight, 1 / conv.weight.numel())
            conv.bias = None
    return network


NETWORKS = {
    "odd kernels": lambda: averaging(nn.Conv2d(1, 1, 7, 2, 3), nn.AvgPool2d(3, 2, 1), nn.Conv2d(1, 1, 3, 2, 1)),
    "patches": lambda: averaging(nn.Conv2d(1, 1, 4, 4), nn.Conv2d(1, 1, 3, 1, "same"), nn.Conv2d(1, 1, 2, 2)),
    "mixed": lambda: averaging(
        nn.Conv2d(1, 1, 3, 2, 1), nn.Conv2d(1, 1, 3), nn.AvgPool2d(2), nn.AvgPool2d(3, 2, ceil_mode=True)
    ),
    "same padding": lambda: averaging(*[Conv2dSame(1, 1, 3, 2) for _ in range(3)]),
    "max pool": lambda: averaging(nn.MaxPool2d(3, 2, 1), nn.Conv2d(1, 1, 3, 2, 2, dilation=2), nn.AvgPool2d(2)),
    "pooled filters": lambda: averaging(*[FRPCConv2d(1, 1, 3, 2, 1, rotate=1, flip=0) for _ in range(3)]),
}


def reversed_views(network, images, views, align):
    """Each view's own map after the reverse."""
    maps = []

    def keep(*args, reverse=running.reverse_view):
        maps.append(reverse(*args)[0])
        return reverse(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(running, "reverse_view", keep)
        FeatureEnsemble(network, views, align=align)(images)
    return maps


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("size", [(192, 192), (193, 193), (187, 206)])
@pytest.mark.parametrize("views", ["d4", "c12", "c4+scale:0.75,1.5", "c2+transpose"])
def test_a_blob_lands_on_one_place_in_every_aligned_view(name, size, views):
    network, centre = NETWORKS[name](), torch.tensor([80.0, 110.0], dtype=torch.float64)
    images = blob(size, centre, width=14.0)  # Wider than a cell of the smallest view, or its centre would alias.
    host = centre_of(network(images))
    for maps in reversed_views(network, images, views, "host"):
        assert_close(centre_of(maps), host, atol=0.03, rtol=0)
    for maps in reversed_views(network, images, views, "centre"):
        symmetric = (centre - (torch.tensor(size) - 1) / 2) / 8 + (torch.tensor(maps.shape[2:]) - 1) / 2
        assert_close(centre_of(maps), symmetric, atol=0.03, rtol=0)


@given(
    cells=st.tuples(*[st.integers(1, 6)] * 4),
    shifts=st.tuples(*[st.integers(-40, 40)] * 2),
    layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_a_shift_of_the_cells_interpolates_linearly_and_repeats_the_border(cells, shifts, layout):
    maps = torch.randn(2, 3, *cells[:2]).contiguous(memory_format=layout)
    source, target = [Axis(count, 8, 0) for count in cells[:2]], [Axis(cells[2 + i], 8, shifts[i] / 2) for i in (0, 1)]
    blends = []
    for old, new in zip(source, target, strict=True):
        places = torch.arange(new.cells) - (new.cells - 1) / 2 + new.shift / 8 + (old.cells - 1) / 2
        blends.append((1 - (places.clamp(0, old.cells - 1)[:, None] - torch.arange(old.cells)).abs()).relu())
    for dtype in (torch.float32, torch.float64):
        assert_close(resample(maps.to(dtype), tuple(source), tuple(target)).float(), blends[0] @ maps @ blends[1].T)


def test_the_papers_formula_is_not_aligned():
    upright, _, upside_down, _ = reversed_views(NETWORKS["odd kernels"](), blob((64, 64), (25, 40)), "c4", "none")
    assert_close(centre_of(upright) - centre_of(upside_down), torch.full((2,), 7 / 8).double(), atol=0.01, rtol=0)


def test_host_alignment_is_exact_where_the_grid_is_symmetric():
    plain, images = backbone(), images_of(13, 21)
    assert_close(FeatureEnsemble(plain, align="host")(images), reference.ensemble(plain, images))


def test_nested_outputs_and_further_arguments():
    class Several(nn.Module):
        def forward(self, x, shift, *, gain):
            maps = F.avg_pool2d(x, 3, 2) * gain + shift[:, None, None, None]
            return {"maps": [maps], "corner": x[:, :, 0, 0], "note": None}

    images, shift = images_of(7, 10), torch.tensor([1.0, 5.0])
    output = FeatureEnsemble(Several())(images, shift, gain=2)
    assert_close(output["maps"], [reference.ensemble(lambda x: Several()(x, shift, gain=2)["maps"][0], images)])
    assert_close(output["corner"], images[:, :, [0, 0, -1, -1], [0, -1, 0, -1]].amax(2))
    assert output["note"] is None
    with pytest.raises(ValueError, match="second map"):
        FeatureEnsemble(Several())(images, images[..., ::2], gain=1)


def test_a_backbone_that_works_in_place_spoils_no_view(monkeypatch):
    monkeypatch.setattr(running, "MOST_STACKED_PIXELS", 0)
    images = images_of(6, 6)
    kept = images.clone()
    assert_close(
        FeatureEnsemble(nn.LeakyReLU(0.5, inplace=True).eval(), reduce="mean")(images), F.leaky_relu(kept, 0.5)
    )
    assert torch.equal(images, kept)


@pytest.mark.parametrize("views", ["c4", "c8+scale:0.5"])
def test_images_do_not_mix(views):
    layer, images = FeatureEnsemble(backbone(), views, align="centre"), images_of(10, 12)
    assert layer(images[:0]).shape == (0, 3, 3, 3)
    expected = layer(images[1:])
    images[0] = torch.nan
    assert_close(layer(images)[1:], expected)


@pytest.mark.parametrize(
    ("views", "message"),
    [
        ("c44x", "Unknown view 'c44x'.*'d4'.*register_view"),
        ("flp", "Did you mean 'flip'"),
        ("c0", "Unknown view"),
        ("c4+", "Unknown view ''"),
        ("scale", "needs numbers"),
        ("scale:nan", "needs numbers"),
        ("scale:-1", "must lie from"),
        ("c1000000000", "limit is 360"),
        ([], "must be a name"),
        (4, "must be a name"),
    ],
)
def test_bad_views(views, message):
    with pytest.raises(ValueError, match=message):
        FME(views=views)


@pytest.mark.parametrize(("name", "message"), [("c5", "built-in"), ("contrast", "built-in"), ("a+b", "letter")])
def test_bad_names_for_views(name, message):
    with pytest.raises(ValueError, match=message):
        register_view(name, torch.neg)


@pytest.mark.parametrize(
    ("network", "shape", "message"),
    [
        (nn.Identity(), (3, 8, 8), r"4 dimensions.*\(3, 8, 8\).*image\[None\]"),
        (nn.Flatten(2), (1, 3, 8, 8), r"shape \(4, 3, 64\)"),
        (nn.AvgPool2d((2, 1)), (1, 3, 8, 8), "differ in shape"),
        (nn.Flatten(0), (1, 3, 8, 8), "for a batch of 4 views"),
    ],
)
def test_bad_shapes(network, shape, message):
    with pytest.raises(ValueError, match=message):
        FeatureEnsemble(network)(torch.randn(shape))
