"""A user's own state dict, as training scripts save it. No pickled code runs."""

import pickle
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from anyangle import restore_model
from anyangle.extend import RECORD_KEY, listing
from anyangle_cli._errors import explained
from anyangle_cli._models.base import Model

type Weights = dict[str, Tensor]

_USUAL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network")
_WRAPPERS = ("module", "_orig_mod", "_forward_module")


class _Inert:
    """Stands in for each class and function that a checkpoint names, such as those of its hyperparameters."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _InertDict:
    def __new__(cls, *args: Any) -> Any:
        return OrderedDict()


def read_weights(path: Path) -> Weights:
    with explained(f"Cannot read the weights {path}"):
        with path.open("rb") as file:
            if file.read(9)[8:] == b"{":
                return load_file(path)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        # torch keeps one name for each class.
        stand_ins: Any = [
            (type("Inert", (_InertDict if name.lower().endswith("dict") else _Inert,), {}), name) for name in names
        ]
        try:
            with torch.serialization.safe_globals(stand_ins):
                return _state_dict(torch.load(path, map_location="cpu", weights_only=True))
        except pickle.UnpicklingError as error:
            raise ValueError("it is damaged, or would run pickled code. Save model.state_dict() alone.") from error


def _state_dict(saved: object) -> Weights:
    if not isinstance(saved, Mapping):
        raise ValueError("it holds a pickled model or other object, which would run code. Save model.state_dict().")
    if saved and all(isinstance(value, Tensor) for value in saved.values()):
        return dict(saved)
    nested = [
        key
        for key, value in saved.items()
        if isinstance(value, Mapping) and value and all(isinstance(each, Tensor) for each in value.values())
    ]
    if not (chosen := [key for key in _USUAL_KEYS if key in saved][:1] or nested) or chosen[1:]:
        raise ValueError(f"its keys are {listing(saved)}. Save the model's state dict alone, or under 'state_dict'.")
    return _state_dict(saved[chosen[0]])


def _as_the_models(weights: Weights, own: Mapping[str, Tensor]) -> Weights:
    """Without the names that DDP and `torch.compile` put in, or the attribute that held it in a LightningModule."""
    strangers = {*_WRAPPERS} - {part for key in own for part in key.split(".")}
    weights = {
        ".".join(part for part in key.split(".") if part not in strangers): each for key, each in weights.items()
    }
    prefixes = Counter(
        key[:place]
        for key in weights
        for place in range(len(key))
        if key[place - 1 : place] in ("", ".") and key[place:] in own
    )
    prefix = min(prefixes, key=lambda each: (-prefixes[each], len(each)), default="")
    return {key.removeprefix(prefix): each for key, each in weights.items()}


def with_weights(model: Model, weights: Weights, path: Path) -> Model:
    """The head and the first layer take the shapes that the weights have. Any other misfit is an error."""
    weights = _as_the_models(weights, model.network.state_dict())
    own = model.network.state_dict()
    if resized := [
        key
        for key, each in own.items()
        if key in weights and each.ndim and "anyangle_" not in key and len(each) != len(weights[key])
    ]:
        # A detector's head has several rows for each class.
        wider, key = model.with_classes(model.labels.count + 1).network.state_dict(), resized[-1]
        if rows := len(wider[key]) - len(own[key]):
            model = model.with_classes(max(1, model.labels.count + (len(weights[key]) - len(own[key])) // rows))
    fit_channels(model, weights)
    with explained(f"{path} does not fit {model.name or 'the model'}"):
        load_whole(model, weights)
    return model


def fit_channels(model: Model, weights: Weights) -> None:
    first = next(
        (key for key, each in model.network.named_parameters() if key.endswith("weight") and each.ndim == 4), ""
    )
    if first in weights and model.network.get_parameter(first).shape[1] == model.channels and weights[first].ndim == 4:
        model.set_channels(weights[first].shape[1])


def load_whole(model: Model, weights: Weights) -> None:
    if RECORD_KEY in weights:
        restore_model(model.network, weights)
        return
    own = {key: each for key, each in model.network.state_dict().items() if "anyangle_" not in key}
    problems = {
        "it lacks": [key for key in own if key not in weights and not key.endswith("num_batches_tracked")],
        "the model has no use for": [
            key
            for key in weights
            if key not in own and "anyangle_" not in key and not key.endswith("num_batches_tracked")
        ],
        "these have another shape:": [key for key in own if key in weights and weights[key].shape != own[key].shape],
    }
    if found := [
        f"{problem} {listing(keys[:3])}{f' and {len(keys) - 3} more' * (len(keys) > 3)}"
        for problem, keys in problems.items()
        if keys
    ]:
        raise ValueError("; ".join(found) + ".")
    model.network.load_state_dict(
        own | {key: each for key, each in weights.items() if key in own or "anyangle_" in key}
    )
