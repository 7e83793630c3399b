"""Opening a model by its name or its folder. Each host is imported only when it is named."""

import difflib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from timm.models import is_model, list_models

from anyangle import from_pretrained
from anyangle.extend import WRAPPER_KEY, WrapperSettings, wrap_as
from anyangle_cli._errors import CommandError, explained
from anyangle_cli._labels import read_class_names
from anyangle_cli._models.base import Model, Request
from anyangle_cli._models.detectron2 import Detectron2Model
from anyangle_cli._models.timm import TimmModel
from anyangle_cli._models.torchvision import KEY, TorchvisionModel
from anyangle_cli._models.weights import Weights, fit_channels, load_whole, read_weights, with_weights
from anyangle_cli._ownership import CONFIG, OUR_KEY, WEIGHTS

_RUN_CONFIG = "config.yaml"


def open_model(name: str, request: Request, is_to_train: bool = False) -> Model:
    """In eval mode, on the CPU."""
    if Path(name, _RUN_CONFIG).is_file() and not folder_of(name):
        with explained(f"Cannot open the model {name}"):
            model: Model = Detectron2Model(Path(name), request.weights)
    else:
        weights = read_weights(request.weights) if request.weights else None
        with explained(f"Cannot open the model {name}"):
            folder = folder_of(name)
            model = _saved(folder, request) if folder else _named(name, request, weights, is_to_train)
        if request.weights and weights:
            model.name = name
            model = with_weights(model, weights, request.weights)
    model.name = name
    model.network.eval()
    if request.classes:
        model.name_classes(read_class_names(request.classes), request.classes)
    if request.size:
        model.set_size(request.size)
    for key, values in (("mean", request.mean), ("std", request.std)):
        if values and len(values) not in (1, model.channels):
            raise CommandError(f"--{key} has {len(values)} values, and {name} takes {model.channels} channels.")
        if values:
            model.config = {**model.config, key: tuple(values) * (model.channels // len(values))}
    return model


def folder_of(name: str) -> Path | None:
    """The saved folder that a name stands for. One that is named like a timm model comes before that model."""
    folder = Path(name.removeprefix("local-dir:"))
    return folder if (folder / CONFIG).is_file() else None


def _named(name: str, request: Request, weights: Weights | None, is_to_train: bool) -> Model:
    host, _, rest = name.partition(":")
    options, pretrained = request.options, request.pretrained and weights is None
    if host == "smp":
        from anyangle_cli._models.smp import SmpModel

        if pretrained and not is_to_train:
            raise CommandError(f"{name} has an untrained decoder. Train it, or pass your own --weights.")
        return SmpModel.named(rest, options, pretrained, weights)
    if host == "hf":
        from anyangle_cli._models.hugging_face import HuggingFaceModel

        return HuggingFaceModel.named(rest, options, pretrained, is_to_train)
    if host == "torchvision":
        return TorchvisionModel(rest, options, pretrained, weights)
    if is_model(name) or host == "hf-hub":
        return TimmModel(name, options, pretrained)
    if Path(name).is_file():
        raise CommandError(f"{name} is a file. Name its architecture as the model, and pass --weights {name}.")
    if Path(name).exists():
        raise CommandError(f"{name} is no saved model, which is a folder with a {CONFIG} or a {_RUN_CONFIG}.")
    close = difflib.get_close_matches(name, list_models(), n=1)
    guess = f" Did you mean {close[0]}?" if close else " Other hosts' names start with smp:, hf: or torchvision:."
    raise CommandError(f"Unknown model {name}: it is neither a timm name nor a saved folder.{guess}")


def _saved(folder: Path, request: Request) -> Model:
    config: Mapping[str, Any] = json.loads((folder / CONFIG).read_bytes())
    model: Model
    is_timms = not {KEY, "_model_class", "architectures"} & config.keys() or "pretrained_cfg" in config
    if is_timms:
        model = TimmModel(f"local-dir:{folder}", request.options, request.pretrained)
    elif request.options or not request.pretrained:
        raise CommandError(f"--model-option and --no-pretrained go with a model's name, and {folder} is a saved one.")
    elif KEY in config:
        weights = load_file(folder / WEIGHTS)
        model = TorchvisionModel(config[KEY], config["options"], pretrained=False, keys=weights)
        fit_channels(model, weights)
        if wrapper := config[OUR_KEY].get(WRAPPER_KEY):
            wrap_as(model.network, WrapperSettings.from_dict(wrapper))
        load_whole(model, weights)
    elif "_model_class" in config:
        from anyangle_cli._models.smp import SmpModel

        model = SmpModel(from_pretrained(folder))
    else:
        from anyangle_cli._models.hugging_face import HuggingFaceModel, processor_of

        model = HuggingFaceModel(from_pretrained(folder), None if OUR_KEY in config else processor_of(str(folder)))
    model.take_notes(config.get(OUR_KEY, {}))
    return model


@torch.no_grad()
def check_runs(model: Model) -> None:
    if model.task != "objects":
        shape = model.config["input_size"]
        with explained(f"{model.name} does not run on images of {shape[1]}×{shape[2]}"):
            model.logits(torch.zeros(2 if model.task == "classes" else 1, *shape, device=model.device))


def check_not_source(out: Path, source: str) -> None:
    if (folder := folder_of(source)) and out.exists() and folder.samefile(out):
        raise CommandError(f"--out is the folder of the model itself, {out}. Choose another.")
