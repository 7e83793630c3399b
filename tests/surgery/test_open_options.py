"""What the user left open, the checkpoint decides. What the user stated must match."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from anyangle import FME, FRPC, Route, SDropout, convert_model, recorded_recipes, restore_model, revert_model
from support import small_resnet, small_sequential, turn_error, unchanged
from zoo.parts import Classifier, Segmenter
from zoo.several_inputs import WithATable

IMAGES = torch.randn(2, 3, 18, 26, generator=torch.Generator().manual_seed(0))


def kinds(model):
    return [type(recipe) for recipe in recorded_recipes(model.state_dict())]


@pytest.mark.parametrize(
    ("build", "saved", "asked"),
    [
        (Segmenter, [FME(reduce="max")], [FME()]),
        (Segmenter, [FME()], [FME(reduce="mean", whole=True, align="none")]),
        (Classifier, [FME(whole=True, reduce="median")], [FME()]),
        (small_sequential, [FRPC()], []),
        (small_sequential, [Route(by="confidence"), SDropout(0.4)], []),
        (small_sequential, [FME(views="d4"), FRPC(rotate=0.5, layers="0")], []),
    ],
)
def test_a_checkpoint_opens_with_the_outputs_that_it_had(build, saved, asked):
    trained, model = convert_model(build(), *saved).eval(), convert_model(build(), *asked).eval()
    model.load_state_dict(trained.state_dict())
    assert_close(model(IMAGES), trained(IMAGES))
    assert_close(restore_model(build(), model.state_dict()).eval()(IMAGES), trained(IMAGES))


@pytest.mark.parametrize(
    ("saved", "asked", "message"),
    [
        (FME(), FME(reduce="mean"), "reduce is 'max' in the checkpoint and 'mean'"),
        (FME(), FME(whole=True), "whole is False"),
        (FME(views="d4"), FME(), "views is 'd4'"),
        (FME(methods=["embed"]), FME(), "methods"),
    ],
)
def test_a_stated_option_must_match(saved, asked, message):
    model = convert_model(Classifier(), asked)
    with unchanged(model), pytest.raises(RuntimeError, match=message):
        model.load_state_dict(convert_model(Classifier(), saved).state_dict())


def test_an_option_stays_open_for_the_next_checkpoint():
    model = convert_model(Segmenter(), FME())
    for reduce in ("max", "median"):
        trained = convert_model(Segmenter(), FME(reduce=reduce))
        model.load_state_dict(trained.state_dict())
        assert_close(model(IMAGES), trained(IMAGES))


def test_a_checkpoint_confirms_a_pending_model_and_a_pending_checkpoint_changes_no_place():
    inputs, pending = (IMAGES, torch.randn(2, 4)), convert_model(WithATable(), FME())
    used = copy.deepcopy(pending)
    expected = used(*inputs)
    assert_close(restore_model(WithATable(), pending.state_dict())(*inputs), expected)
    used.load_state_dict(pending.state_dict())
    pending.load_state_dict(used.state_dict())
    assert torch.equal(pending.anyangle_record, used.anyangle_record)
    assert_close(pending(*inputs), expected)


def test_a_place_that_the_model_lacks_is_refused():
    other = nn.Sequential(nn.Conv2d(3, 8, 3))
    with unchanged(other), pytest.raises(RuntimeError, match="saved at 'body'"):
        restore_model(other, convert_model(Classifier(), FME()).state_dict())


def test_the_bare_call_applies_what_the_model_has_layers_for():
    assert kinds(convert_model(small_sequential())) == [FME, FRPC, SDropout]
    assert kinds(model := convert_model(small_resnet())) == [FME, FRPC]
    assert turn_error(model, IMAGES) < 1e-5
    assert kinds(convert_model(nn.Conv2d(3, 2, 2))) == [FME]


def test_a_route_replaces_only_an_fme_that_was_never_named():
    model = restore_model(small_sequential(), convert_model(small_sequential()).state_dict())
    assert kinds(convert_model(model, Route(by="confidence"))) == [Route, FRPC, SDropout]
    assert kinds(convert_model(model)) == [Route, FRPC, SDropout]
    with pytest.raises(ValueError, match="alternatives"):
        convert_model(convert_model(small_sequential(), FME()), Route())


@pytest.mark.parametrize("is_parametrised_first", [False, True])
def test_reverting_survives_a_parametrisation(is_parametrised_first):
    model = Classifier()
    expected = model(IMAGES)
    steps = [lambda: convert_model(model), lambda: nn.utils.parametrizations.weight_norm(model.body[2])]
    for step in steps[:: -1 if is_parametrised_first else 1]:
        step()
    assert turn_error(model, IMAGES) < 1e-6
    assert_close(revert_model(model)(IMAGES), expected)
    nn.utils.parametrize.remove_parametrizations(model.body[2], "weight")
    assert type(model.body[2]) is nn.Conv2d


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_cast_by_type_leaves_our_integers(dtype):
    model = convert_model(Classifier()).type(dtype)
    assert model(IMAGES.to(dtype)).dtype == dtype
    assert {value.dtype for key, value in model.state_dict().items() if "anyangle" in key} == {torch.uint8}
