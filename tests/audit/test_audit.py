import copy
import json
import weakref

import numpy as np
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from sklearn.metrics import jaccard_score
from torch import nn

from anyangle import FME, Route, audit, convert_model
from anyangle._audit.control import control_image


def network(classes=4):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 6, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(24, classes))


def pooled_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 6, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 4))


def reference_turn(images, degrees):
    """SciPy's, on the canvas of the nearest quarter turn."""
    quarters = int(np.ceil((degrees - 45) / 90))
    pixels = np.rot90(images.numpy(), quarters, (2, 3))
    return torch.tensor(
        ndimage.rotate(pixels, degrees - 90 * quarters, (2, 3), reshape=False, order=1, mode="grid-constant")
    )


@settings(max_examples=20)
@given(st.integers(1, 9), st.integers(1, 5), st.sampled_from([4, 8, 12]), st.integers(5, 10), st.integers(5, 10))
@pytest.mark.parametrize("views", [None, "c2", "c4"])
def test_against_a_plain_loop(views, count, batch, angles, height, width):
    model = network().double() if views is None else convert_model(pooled_network().double(), FME(views))
    images, labels = 5 * torch.randn(count, 2, height, width).double(), torch.randint(4, (count,))
    found = audit(model, zip(images.split(batch), labels.split(batch), strict=True), angles, worst=3)

    with torch.no_grad():
        logits = torch.stack([model(reference_turn(images, 360 * step / angles)) for step in range(angles)])
    hits, agreeing = (logits.argmax(2) == labels).double(), (logits.argmax(2) == logits[0].argmax(1)).double()
    assert found.images == count
    assert found.angles == pytest.approx(np.arange(angles) * 360 / angles)
    assert found.accuracy.turned == pytest.approx(hits.mean(1).tolist())
    assert found.agreement.turned == pytest.approx(agreeing.mean(1).tolist())
    assert found.accuracy.quarter_turns == pytest.approx(hits[[angles // 4 * k for k in (1, 2, 3)]].mean().item())
    if count > 1:
        assert found.accuracy.standard_error == pytest.approx(hits.mean(0).std().item() / count**0.5, abs=1e-7)
    probabilities = logits.softmax(2)[:, range(count), labels]
    drops, worst = probabilities[0] - probabilities.mean(0), [image.index for image in found.worst]
    assert len(set(worst)) == min(3, count)
    if (views, angles) != ("c4", 4):  # There no image drops, and rounding orders them.
        assert worst == drops.argsort(descending=True)[:3].tolist()
    assert found.worst[0].probabilities == pytest.approx(probabilities[:, worst[0]].tolist(), abs=1e-5)
    curve = found.accuracy
    assert curve.turning_loss + curve.resampling_loss == pytest.approx(curve.upright - curve.mean)


class Rule(nn.Module):
    """Says class 1 where a function of the image is positive."""

    def __init__(self, function):
        super().__init__()
        self.function, self.unused = function, nn.Parameter(torch.zeros(()))

    def forward(self, images):
        value = self.function(images)
        return torch.stack([-value, value], 1)


def test_blank_corners_are_told_apart_from_turning():
    ones, labels = torch.ones(2, 1, 33, 33), torch.ones(2, dtype=torch.long)
    needs_corners = audit(Rule(lambda x: x.mean((1, 2, 3)) - 0.95), [(ones, labels)], 8).accuracy
    assert (needs_corners.resampling_loss, needs_corners.turning_loss) == (0.5, 0)

    bright_above = ones * torch.linspace(1, -1, 33)[:, None]
    needs_up = audit(Rule(lambda x: x[:, 0, 8, 16] - 0.45), [(bright_above, labels)], 8).accuracy
    assert (needs_up.resampling_loss, needs_up.turning_loss) == (0, 7 / 8)


@pytest.mark.parametrize("tilt", [-20, 12, 33])
def test_the_control_loses_what_the_turn_loses(tilt):
    ones, noise = torch.ones(1, 1, 60, 90), torch.randn(1, 1, 300, 300)
    kept = reference_turn(reference_turn(ones, tilt), -tilt)
    assert (control_image(ones, tilt) - kept).abs().mean() < 0.015
    assert (control_image(ones, -tilt) - kept).abs().mean() > 0.05
    middle = (..., slice(75, 225), slice(75, 225))
    assert control_image(noise, tilt)[middle].var().item() == pytest.approx(
        reference_turn(noise, tilt)[middle].var().item(), rel=0.04
    )


@pytest.mark.parametrize("size", [(64, 64), (40, 56), (320, 320)])
@pytest.mark.parametrize(
    ("recipe", "layer"),
    [
        (None, "conv1.0"),
        (FME(), None),
        (Route(by="confidence"), None),
        (FME(through="layer2"), "layer3.0.conv1"),
        (FME(layers="layer4"), "conv1.0"),
    ],
)
def test_the_first_layer_that_loses_equivariance(recipe, layer, size):
    model = timm.create_model("test_resnet", num_classes=5, block=timm.models.resnet.BasicBlock, zero_init_last=False)
    found = audit(convert_model(model, recipe) if recipe else model, torch.randn(1, 3, *size), 4)
    assert (found.is_invariant, found.first_inequivariant_layer) == (layer is None, layer)


def test_layers_that_keep_equivariance_are_passed_over():
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.ReLU(inplace=True), nn.AvgPool2d(2), network())
    assert audit(model, torch.randn(2, 2, 12, 12), 4).first_inequivariant_layer == "3.0"
    assert audit(model, torch.randn(2, 2, 13, 13), 4).first_inequivariant_layer == "2"


@pytest.mark.parametrize(("views", "turned"), [("c2", 16), ("c4", 4 + 3)])
def test_an_exact_model_runs_each_tilt_once(views, turned):
    model, calls = convert_model(pooled_network(), FME(views)), []
    model.register_forward_hook(lambda *_: calls.append(None))
    audit(model, [torch.randn(3, 2, 8, 8)], 16)
    counting_flops, controls, finding_the_layer = 1, 3, 2 * (views == "c2")
    assert len(calls) == counting_flops + turned + controls + finding_the_layer


def test_a_model_that_only_looks_exact_is_run_at_every_angle():
    """It reads a direction from the image only if a corner is blank."""
    model = Rule(lambda images: torch.where(images[:, 0, 0, 0] == 0, images[:, 0, 2, 4] - images[:, 0, 6, 4], 1.0))
    found = audit(model, [torch.arange(1.0, 10).view(1, 1, 9, 1).expand(1, 1, 9, 9)], 8)
    assert found.is_invariant
    assert found.agreement.turned[1::2] == [0, 1, 1, 0]


def test_the_cost():
    cost = audit(network(), torch.randn(3, 2, 8, 8), 4).cost
    assert cost.flops == 2 * (6 * 6 * 6 * 2 * 9 + 24 * 4)
    assert cost.parameters == 6 * 19 + 4 * 25
    assert 0 < cost.seconds < 1


def test_the_model_and_the_images_stay_as_they_were():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm2d(2), network()).train()
    images = torch.randn(3, 2, 8, 8)
    state, kept = copy.deepcopy(model.state_dict()), images.clone()
    found = audit(model, [images], 8)
    assert found.accuracy is None
    assert json.loads(json.dumps(found.to_dict()))["agreement"]["upright"] == 1
    assert all(module.training and not module._forward_hooks for module in model.modules())
    torch.testing.assert_close((model.state_dict(), images), (state, kept), rtol=0, atol=0)


def test_batches_are_let_go():
    alive = []

    def batches():
        for _ in range(30):
            assert sum(reference() is not None for reference in alive) <= 2
            alive.append(weakref.ref(images := torch.randn(2, 2, 6, 6)))
            yield images

    assert len(audit(network(), batches(), 4, worst=5).worst) == 5


IMAGES = torch.zeros(2, 2, 6, 6)


@pytest.mark.parametrize(
    ("model", "batches", "options", "message"),
    [
        (network(), [], {}, "no images"),
        (network(), [IMAGES], {"angles": 10}, "multiple of 4"),
        (network(), [IMAGES], {"worst": -1}, "from 0 up"),
        (network(), [(IMAGES, [0, 4])], {}, "label 4 is none"),
        (network(), [(IMAGES, torch.eye(2, 4))], {}, "one class index"),
        (network(), [(IMAGES, [0, 1]), IMAGES], {}, "Some batches"),
        (nn.Sequential(network()[0], nn.Flatten(2)), [IMAGES], {}, "needs logits"),
        (network(), [IMAGES], {"tilts": 0}, "from 1 up"),
        (Rule(lambda x: x.sum((1, 2, 3)) / 0), [IMAGES], {}, "NaN"),
    ],
)
def test_refusals(model, batches, options, message):
    with pytest.raises(ValueError, match=message):
        audit(model, batches, **options)


def test_masks_against_scikit_learn():
    torch.manual_seed(0)
    model, images = nn.Conv2d(2, 3, 3, padding=1), torch.randn(5, 2, 9, 12)
    masks = model(images + 0.3 * torch.randn_like(images)).argmax(1)
    masks[:, :2] = 255
    found, counts = audit(model, zip(images.split(2), masks.split(2), strict=True), 8), masks != 255
    answers = [model(images.rot90(turns, (2, 3))).rot90(-turns, (2, 3)).argmax(1)[counts] for turns in range(4)]
    assert found.measure == "IoU"
    assert found.accuracy.turned[::2] == pytest.approx(
        [jaccard_score(masks[counts], each, average="macro") for each in answers]
    )
    assert found.agreement.turned[::2] == pytest.approx(
        [(each == answers[0]).double().mean().item() for each in answers]
    )
    assert not found.is_invariant
    assert audit(convert_model(model, FME()), [(images, masks)], 8).is_invariant


def test_pixels_that_a_tilt_cuts_off_do_not_count():
    model, images = nn.Conv2d(1, 1, 1), torch.ones(1, 1, 40, 40)
    model.load_state_dict({"weight": torch.ones(1, 1, 1, 1), "bias": torch.tensor([-0.2])})
    found = audit(model, [(images, torch.ones(1, 40, 40, dtype=torch.long))], 8)
    assert found.accuracy.turned == found.accuracy.control == [1] * 8


def test_spread_angles_estimate_the_full_run_within_their_standard_error():
    model, gaps, errors = network(), [], []
    for _ in range(12):
        images = torch.randn(60, 2, 6, 6) * 5
        batches = [(images, model(images).argmax(1))]
        full, spread = audit(model, batches, 24, worst=0), audit(model, batches, 24, worst=0, tilts=1)
        assert spread.accuracy.turned[::6] == full.accuracy.turned[::6]
        assert spread.accuracy.standard_error > 0.8 * full.accuracy.standard_error
        gaps.append(spread.accuracy.mean - full.accuracy.mean)
        errors.append(spread.accuracy.standard_error)
    assert 0 < np.sqrt(np.mean(np.square(gaps))) < np.mean(errors)
    assert abs(np.mean(gaps)) < 3 * np.std(gaps) / 12**0.5


def test_spread_angles_take_nine_passes_and_the_worst_get_their_whole_curve():
    model, images, rows = network(), torch.randn(30, 2, 6, 6), []
    model.register_forward_hook(lambda _, args, output: rows.append(len(output)))
    found = audit(model, images.split(7), 32, worst=2, tilts=1)
    counting_flops, finding_the_layer = 1, 2
    assert sum(rows) == 30 * 9 + 2 * 32 + counting_flops + finding_the_layer
    for image in found.worst:
        assert image.probabilities == pytest.approx(audit(model, images[[image.index]], 32).worst[0].probabilities)


def test_a_routes_arithmetic_is_not_that_of_its_first_image():
    images = torch.randn(8, 2, 6, 6)
    images[0] = 1  # Its views tie, so all four run.
    plain = audit(network(), [images], 4).cost.flops
    routed = convert_model(network(), Route(by="content"), example=images)
    assert audit(routed, [images], 4).cost.flops == pytest.approx(plain * (4 + 7) / 8, rel=0.2)
