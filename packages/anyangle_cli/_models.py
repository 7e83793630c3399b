"""Opening a model by its timm name or its folder, and saving one so that timm opens it."""

import difflib
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import resolve_model_data_config
from timm.layers import to_2tuple
from timm.models import is_model, list_models
from timm.models._hub import save_for_hf
from torch import nn

import anyangle_timm  # noqa: F401
from anyangle_cli._errors import CommandError, explained
from anyangle_cli._ownership import CONFIG


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def open_model(
    name: str, size: int | None = None, options: Mapping[str, Any] | None = None, pretrained: bool = True
) -> nn.Module:
    """In eval mode, on the CPU. `size` replaces the side of the input that the model's config names."""
    source = _timm_source(name)
    with explained(f"Cannot open the model {name}"):
        model: Any = timm.create_model(source, pretrained=pretrained, **(options or {})).eval()
    # timm saves drop rates only when it is handed them.
    model.arguments_to_save = {**model.pretrained_model_args, **(options or {})}
    _describe_input(model, size)
    return model


def _describe_input(model: Any, size: int | None) -> None:
    """timm's config keeps the pretrained input, whatever `in_chans` and `img_size` the model was built with."""
    config, arguments = data_config(model), model.arguments_to_save
    channels, side = arguments.get("in_chans", config["input_size"][0]), size or arguments.get("img_size")
    cfg = model.pretrained_cfg = {**model.pretrained_cfg, "input_size": (channels, *config["input_size"][1:])}
    if side:
        cfg.update(input_size=(channels, *to_2tuple(side)), test_input_size=None)
    for key in ("mean", "std"):
        if len(config[key]) != channels:
            cfg[key] = (statistics.fmean(config[key]),) * channels


def folder_of(name: str) -> Path | None:
    """The saved folder that a name stands for. One that is named like a timm model comes before that model."""
    folder = Path(name.removeprefix("local-dir:"))
    return folder if (folder / CONFIG).is_file() else None


def _timm_source(name: str) -> str:
    if folder := folder_of(name):
        return f"local-dir:{folder}"
    if is_model(name) or name.startswith("hf-hub:"):
        return name
    if Path(name).exists():
        raise CommandError(f"{name} is no saved model, which is a folder with a {CONFIG}.")
    close = difflib.get_close_matches(name, list_models(), n=1)
    guess = f" Did you mean {close[0]}?" if close else ""
    raise CommandError(f"Unknown model {name}: it is neither a timm name nor a saved folder.{guess}")


def data_config(model: nn.Module) -> dict[str, Any]:
    return dict(resolve_model_data_config(model))


@torch.no_grad()
def check_runs(model: nn.Module, name: str) -> None:
    shape = data_config(model)["input_size"]
    with explained(f"{name} does not run on images of {shape[1]}×{shape[2]}"):
        model(torch.zeros(2, *shape, device=next(model.parameters()).device))


def check_not_source(out: Path, source: str) -> None:
    if (folder := folder_of(source)) and out.exists() and folder.samefile(out):
        raise CommandError(f"--out is the folder of the model itself, {out}. Choose another.")


def save_model(model: Any, folder: Path) -> None:
    model.cpu().to(memory_format=torch.contiguous_format)
    labels = {key: model.pretrained_cfg.get(key) for key in ("label_names", "label_descriptions")}
    arguments = {key: value for key, value in model.arguments_to_save.items() if key != "num_classes"}
    with explained("Cannot save the model"):
        save_for_hf(model, str(folder), labels, arguments, safe_serialization=True)
