"""Checkpoints that anyangle 0.1.0 wrote open with the outputs that they had."""

import json
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load, load_file, save

from anyangle import convert_model, recorded_recipes, restore_model
from surgery.format1.hosts import FIXTURES, path_of
from zoo.nests import tensors

pytestmark = pytest.mark.parametrize("name", FIXTURES)


class Saved(NamedTuple):
    state: dict
    images: torch.Tensor
    outputs: dict

    @property
    def record(self):
        return json.loads(bytes(self.state["anyangle_record"].tolist()))


@pytest.fixture
def saved(name):
    contents = load_file(path_of(name))

    def under(prefix):
        return {key.removeprefix(prefix): value for key, value in contents.items() if key.startswith(prefix)}

    return Saved(under("state."), contents["input"].float(), under("output."))


@torch.no_grad()
def assert_as_saved(model, saved):
    torch.testing.assert_close(tensors(model.eval()(saved.images)), saved.outputs, rtol=1e-4, atol=1e-4)
    # Split dropout leaves no mark on the outputs in eval mode.
    kinds = {type(recipe).__name__ for recipe in recorded_recipes(model.state_dict())}
    assert kinds == {recipe["recipe"] for recipe in saved.record["recipes"]}


def restored(name, state):
    return restore_model(FIXTURES[name].host(), state)


def converted_and_loaded(name, state):
    model = convert_model(FIXTURES[name].host(), *FIXTURES[name].recipes)
    model.load_state_dict(state)
    return model


OPENINGS = pytest.mark.parametrize("opened", [restored, converted_and_loaded])


@torch.no_grad()
def test_the_file_has_format_1_and_outputs_that_the_plain_host_does_not_give(name, saved):
    assert saved.record["format"] == 1
    plain = FIXTURES[name].host().eval()
    assert not plain.load_state_dict(saved.state, strict=False).missing_keys
    outputs = tensors(plain(saved.images))
    differs = any(not torch.allclose(outputs[key], value, rtol=0, atol=2e-3) for key, value in saved.outputs.items())
    assert differs == (name != "sdropout")


@OPENINGS
def test_it_opens_with_the_outputs_that_it_had(name, saved, opened):
    assert_as_saved(opened(name, saved.state), saved)


@OPENINGS
@pytest.mark.parametrize("opened_again", [restored, converted_and_loaded])
def test_it_keeps_them_when_saved_again(name, saved, opened, opened_again):
    state = {key: value.contiguous() for key, value in opened(name, saved.state).state_dict().items()}
    assert_as_saved(opened_again(name, load(save(state))), saved)
