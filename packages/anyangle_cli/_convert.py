"""`anyangle convert`: apply recipes, calibrate, and save."""

import random
from collections.abc import Sequence
from pathlib import Path

import typer
from torch import nn

from anyangle import FME, FRPC, Recipe, Route, calibrate, convert_model, describe, recorded_recipes
from anyangle.extend import MOST_IMAGES
from anyangle_cli._arguments import parse_options, parse_recipe
from anyangle_cli._errors import CommandError, explained, note, printable
from anyangle_cli._examples import FileExamples
from anyangle_cli._folders import Folder, scan
from anyangle_cli._models import check_not_source, check_runs, data_config, default_device, open_model, save_model
from anyangle_cli._output import Output
from anyangle_cli._progress import shown
from anyangle_cli._training.batches import HeldOutBatches

_BATCH = 32


def run_convert(
    name: str,
    out: Path,
    recipe_texts: Sequence[str],
    data: Path | None,
    size: int | None,
    model_options: Sequence[str],
    overwrite: bool,
) -> None:
    check_not_source(out, name)
    output = Output.of_conversion(out, overwrite)
    output.check()
    recipes, folder = [parse_recipe(text) for text in recipe_texts], data and scan(data)
    model = open_model(name, size, parse_options(model_options))
    apply_recipes(model, name, recipes or [FME()])
    pools = any(isinstance(recipe, FRPC) for recipe in recorded_recipes(model.state_dict()))
    if folder and (pools or has_router(model, "agreement")):
        note(*folder.passed_over)
        calibrate_on(model.to(default_device()), name, folder)
    elif folder:
        typer.echo("These recipes need no calibration, so --data was not read.")
    elif has_router(model) and any(isinstance(recipe, Route) for recipe in recipes):
        raise CommandError("Route needs --data: a folder of upright images to fit its router on.")
    elif pools:
        typer.echo("FRPC disturbs the BatchNorm statistics after it. Pass --data to refresh them, or train the model.")
    check_runs(model, name)
    with output.saving() as staging:
        save_model(model, staging)
    typer.echo(f"{describe(model)}\nSaved the model in {printable(out)}")


def apply_recipes(model: nn.Module, name: str, recipes: Sequence[Recipe]) -> None:
    """Those that the model has already stay as they are, with their filters and router."""
    present = recorded_recipes(model.state_dict())
    if new := [recipe for recipe in recipes if recipe not in present]:
        with explained(f"Cannot convert {name}"):
            convert_model(model, *new)


def has_router(model: nn.Module, *other_ways: str) -> bool:
    ways = ("router", *other_ways)
    return any(isinstance(recipe, Route) and recipe.by in ways for recipe in recorded_recipes(model.state_dict()))


def calibrate_on(model: nn.Module, name: str, folder: Folder) -> None:
    batches = sampled(model, folder, MOST_IMAGES)
    with explained(f"Cannot calibrate {name}"):
        calibrate(model, shown(batches.read(), "calibrating"))


def sampled(model: nn.Module, folder: Folder, most: int) -> HeldOutBatches:
    """Shuffled, since a batch of one class would give skewed BatchNorm statistics."""
    files = random.Random(0).sample(folder.files, min(len(folder.files), most))
    return HeldOutBatches(FileExamples.of(folder.root, files, None, data_config(model)), _BATCH)
