"""`anyangle convert`: apply recipes, calibrate, and save."""

from collections.abc import Sequence
from pathlib import Path

import typer

from anyangle import FME, FRPC, Route, describe, recorded_recipes
from anyangle.extend import HoldsRouter
from anyangle_cli._arguments import parse_recipe
from anyangle_cli._devices import default_device
from anyangle_cli._errors import CommandError, note, printable
from anyangle_cli._folders import scan
from anyangle_cli._models import check_not_source, check_runs, open_model
from anyangle_cli._models.base import Request
from anyangle_cli._output import Output
from anyangle_cli._recipes import apply_recipes, calibrate_on, lacks_router


def run_convert(
    name: str, out: Path, request: Request, recipe_texts: Sequence[str], data: Path | None, overwrite: bool
) -> None:
    check_not_source(out, name)
    output = Output.of_conversion(out, overwrite)
    output.check()
    recipes = [parse_recipe(text) for text in recipe_texts]
    model = open_model(name, request)
    model.bands = model.bands.overridden(request.bands)
    folder = data and scan(data, model.bands.stack)
    apply_recipes(model, recipes or [FME()])
    present = recorded_recipes(model.network.state_dict())
    pools = any(isinstance(recipe, FRPC) for recipe in present)
    agrees = any(isinstance(recipe, Route) and recipe.by == "agreement" for recipe in present)
    if folder and (pools or agrees or isinstance(model.network, HoldsRouter)):
        note(*folder.passed_over)
        model.network.to(default_device())
        calibrate_on(model, folder, model.bands)
    elif folder:
        typer.echo("These recipes need no calibration, so --data was not read.")
    elif lacks_router(model):
        raise CommandError("Route needs --data: a folder of upright images to fit its router on.")
    elif pools:
        typer.echo("FRPC disturbs the BatchNorm statistics after it. Pass --data to refresh them, or train the model.")
    check_runs(model)
    with output.saving() as staging:
        model.save(staging)
    typer.echo(f"{describe(model.network)}\nSaved the model in {printable(out)}")
