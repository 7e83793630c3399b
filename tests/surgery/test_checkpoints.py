import copy
import io
import json

import pytest
import safetensors.torch
import torch
from torch import nn

from anyangle import (
    FME,
    FRPC,
    RPC,
    FRPCConv2d,
    SDropout,
    convert_model,
    describe,
    recorded_recipes,
    restore_model,
)
from support import small_resnet, snapshot, train_steps, unchanged

RECIPES = (FME(views="c2"), FRPC(), SDropout())
KINDS = "layer4.1.conv2.anyangle_kinds"


def converted(*recipes):
    return convert_model(small_resnet(drop_rate=0.2), *(recipes or RECIPES))


def assert_same_outputs(model, other):
    images = torch.randn(2, 3, 40, 33)
    assert torch.equal(model(images), other(images))


def as_record(data):
    return torch.tensor(list(json.dumps(data).encode()), dtype=torch.uint8)


@pytest.mark.parametrize("is_nested", [False, True])
def test_plain_into_converted_equals_converting_after_loading(is_nested):
    wrap = nn.Sequential if is_nested else lambda model: model
    source, model = small_resnet(drop_rate=0.2), converted()
    state, first_choice = wrap(source).state_dict(), model.state_dict()[KINDS].clone()
    keys = list(state)
    wrap(model).load_state_dict(state, strict=True)
    assert list(state) == keys
    assert snapshot(model) == snapshot(convert_model(source, *RECIPES))
    assert not torch.equal(model.state_dict()[KINDS], first_choice)
    assert_same_outputs(model, source)


def test_a_partial_load_keeps_the_choice_of_filters():
    model = converted()
    nn.init.normal_(model.layer4[1].conv2.weight)
    with unchanged(model):
        model.load_state_dict({"fc.bias": model.fc.bias.detach()}, strict=False)


def through_torch(state):
    torch.save(state, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


STORES = {
    "torch": through_torch,
    "safetensors": lambda state: safetensors.torch.load(safetensors.torch.save(state)),
    "averaged as floats": lambda state: {key: value.double() for key, value in state.items()},
}


@pytest.mark.parametrize("store", STORES)
def test_converted_into_the_same_recipes_keeps_the_saved_choice(store):
    source, model = converted(), converted()
    nn.init.normal_(source.layer4[1].conv2.weight, std=0.05)  # Its filters would now be chosen differently.
    model.load_state_dict(STORES[store](train_steps(source).state_dict()), strict=True)
    assert snapshot(model) == snapshot(source)
    assert_same_outputs(model, source)


@pytest.mark.parametrize(
    ("recipes", "message"),
    [
        ((FME(), FRPC(), SDropout()), "FME's views is 'c2' in the checkpoint and 'c4' in the model"),
        ((FME(views="c2"), RPC(), SDropout()), "rotate is 0.25 .* 0.5 in the model.*flip is 0.25"),
        ((FME(views="c2"), FRPC()), "only the checkpoint has SDropout"),
    ],
)
@pytest.mark.parametrize("strict", [True, False])
def test_converted_into_other_recipes_names_the_difference(recipes, message, strict):
    model = converted(*recipes)
    with unchanged(model), pytest.raises(RuntimeError, match=message):
        model.load_state_dict(converted().state_dict(), strict=strict)


@pytest.mark.parametrize("recipe", RECIPES)
def test_converted_into_plain_fails_on_the_record(recipe):
    with pytest.raises(RuntimeError, match=r"Unexpected key.*anyangle_record"):
        small_resnet().load_state_dict(converted(recipe).state_dict())


@pytest.mark.parametrize("is_plain", [False, True])
@pytest.mark.parametrize("assign", [False, True])
def test_loading_into_a_model_built_on_meta(is_plain, assign):
    source = small_resnet(drop_rate=0.2) if is_plain else train_steps(converted())
    with torch.device("meta"):
        model = converted()
    (model if assign else model.to_empty(device="cpu")).load_state_dict(source.state_dict(), assign=assign)
    assert snapshot(model) == snapshot(convert_model(source, *RECIPES) if is_plain else source)


@pytest.mark.parametrize("start", ["plain", "other recipes", "meta"])
def test_restore(start):
    source = train_steps(converted())
    with torch.device("meta" if start == "meta" else "cpu"):
        model = small_resnet() if start != "other recipes" else convert_model(small_resnet(), RPC(layers="layer1.*"))
    assert restore_model(model, source.state_dict()) is model
    assert snapshot(model) == snapshot(source)
    assert model.drop_rate == 0.2
    assert_same_outputs(model, source)


def test_restoring_a_plain_checkpoint_gives_a_plain_model():
    source = small_resnet(drop_rate=0.2)
    assert snapshot(restore_model(converted(), source.state_dict())) == snapshot(source)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.pop("fc.bias"), "Missing keys: 'fc.bias'"),
        (lambda state: state.pop(KINDS), "Missing keys: 'layer4.1.conv2.anyangle_kinds'"),
        (lambda state: state.update(extra=torch.zeros(1)), "Unexpected keys: 'extra'"),
        (lambda state: state.update({"fc.bias": torch.zeros(9)}), "another shape: 'fc.bias'"),
        (lambda state: state[KINDS].fill_(1), "32 turned, 0 flipped"),
        (lambda state: state[KINDS].fill_(9), r"not \[9\]"),
        (lambda state: state["anyangle_record"][-5:].zero_(), "damaged"),
        (lambda state: state.update(anyangle_record=as_record([1])), "damaged"),
        (lambda state: state.update(anyangle_record=as_record({"format": 3})), "format 3.*Upgrade"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(damage, message):
    state, model = copy.deepcopy(converted().state_dict()), small_resnet()
    damage(state)
    with unchanged(model), pytest.raises((RuntimeError, ValueError), match=message):
        restore_model(model, state)


def test_a_converted_checkpoint_without_its_choice_of_filters_is_refused():
    model, state = converted(), converted().state_dict()
    del state[KINDS]
    with unchanged(model), pytest.raises(RuntimeError, match="lacks"):
        model.load_state_dict(state)


def test_hand_built_layers_check_their_fractions():
    with pytest.raises(RuntimeError, match=r"2 turned, 2 flipped.*4 turned, 2 flipped"):
        FRPCConv2d(2, 8, 3, rotate=0.5).load_state_dict(FRPCConv2d(2, 8, 3).state_dict())


def test_format_1_keeps_opening():
    """The checkpoint and its outputs are literals. Never regenerate them from the code."""
    recipes = [
        {"recipe": "FME", "views": "c4", "reduce": "max", "through": None, "layers": None, "align": "auto"},
        {"recipe": "FRPC", "rotate": 0.25, "flip": 0.5, "layers": None, "select": "isotropic", "seed": 0},
        {"recipe": "SDropout", "p": None, "layers": None},
    ]
    weight = torch.zeros(4, 1, 3, 3)
    weight[:, 0, 0, 1] = 1  # Reads the pixel above the centre.
    state = {
        "anyangle_record": as_record({"format": 1, "recipes": recipes, "rates": {"3": 0.25}}),
        "0.weight": weight,
        "0.anyangle_kinds": torch.tensor([3, 0, 1, 2], dtype=torch.uint8),
        "4.weight": torch.eye(4),
    }
    layers = nn.Conv2d(1, 4, 3, bias=False), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0)
    model = restore_model(nn.Sequential(*layers, nn.Linear(4, 4, bias=False)), state).eval()
    assert all(torch.equal(value, state[key]) for key, value in model.state_dict().items() if key != "anyangle_record")
    assert (
        recorded_recipes(state)
        == recorded_recipes(model.state_dict())
        == (FME(reduce="max"), FRPC(flip=0.5), SDropout())
    )
    assert "p=0.25" in describe(model)
    image = torch.arange(9.0).view(1, 1, 3, 3)
    torch.testing.assert_close(model[0](image).flatten(), torch.tensor([7.0, 1, 8, 1]))
    torch.testing.assert_close(model(image).flatten(), torch.tensor([7.0, 7, 8, 7]))
