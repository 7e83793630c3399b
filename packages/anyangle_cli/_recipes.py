"""Applying the user's recipes to a model, and calibrating it on a folder."""

import random
from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from anyangle import FME, Recipe, Route, calibrate, convert_model, recorded_recipes, wrap_detector
from anyangle.extend import MOST_IMAGES, HoldsRouter, has_router
from anyangle_cli._crops import CropExamples, covering
from anyangle_cli._detecting import detector_input
from anyangle_cli._errors import explained
from anyangle_cli._examples import FileExamples
from anyangle_cli._folders import Folder
from anyangle_cli._models.base import Model
from anyangle_cli._progress import shown
from anyangle_cli._reading.bands import Bands, Scaled
from anyangle_cli._reading.pairs import Pairs, checked_pairs
from anyangle_cli._reading.scenes import opened
from anyangle_cli._training.batches import HeldOutBatches

_BATCHES = {"classes": 32, "masks": 8}
_MOST_FOR_A_DETECTOR = 400


def apply_recipes(model: Model, recipes: Sequence[Recipe]) -> None:
    """Those that the model has already stay as they are. On a detector, `FME` and `Route` stand for the wrapper."""
    present = recorded_recipes(model.network.state_dict())
    wrapping = [recipe for recipe in recipes if model.task == "objects" and isinstance(recipe, FME | Route)]
    with explained(f"Cannot convert {model.name}"):
        if wrapping[1:]:
            raise ValueError("FME and Route are alternatives, and a model takes one.")
        if new := [recipe for recipe in recipes if recipe not in present and recipe not in wrapping]:
            convert_model(model.network, *new)
        for recipe in wrapping:
            if isinstance(recipe, Route):
                if recipe != getattr(model.network, "_anyangle_route", None):
                    wrap_detector(model.network, recipe)
            elif isinstance(recipe, FME):
                if recipe != FME(recipe.views, recipe.reduce):
                    raise ValueError("on a detector, FME takes only views and reduce.")
                options: dict[str, Any] = {} if recipe.reduce == "auto" else {"reduce": recipe.reduce}
                wrap_detector(model.network, recipe.views, **options)


def has_views(network: nn.Module) -> bool:
    return any(isinstance(recipe, FME | Route) for recipe in recorded_recipes(network.state_dict()))


def lacks_router(model: Model) -> bool:
    return isinstance(model.network, HoldsRouter) and not has_router(model.network)


def calibrate_on(model: Model, folder: Folder, bands: Bands) -> None:
    with explained(f"Cannot calibrate {model.name}"):
        calibrate(model.network, shown(sampled(model, folder, bands, MOST_IMAGES), "calibrating"))


def sampled(model: Model, folder: Folder, bands: Bands, most: int) -> Iterable[Any]:
    """Batches of images, shuffled, since a batch of one class would give skewed BatchNorm statistics."""
    generator = random.Random(0)
    files = generator.sample(folder.files, min(len(folder.files), most))
    if model.task == "objects":
        return (model.batch_of(_detector_image(model, folder, file, bands)) for file in files[:_MOST_FOR_A_DETECTOR])
    examples: Any = (
        FileExamples.of(folder.root, files, None, model.config, bands=bands) if model.task == "classes" else None
    )
    if examples is None:
        pairs, side = Pairs(folder, None, {}, bands.stack), model.config["input_size"][1]
        crops = covering(checked_pairs(pairs, files)[0], side)
        examples = CropExamples(pairs, generator.sample(crops, min(len(crops), most)), side, model.config, bands, None)
    return (images for images, _ in HeldOutBatches(examples, _BATCHES[model.task]).read())


def _detector_image(model: Model, folder: Folder, file: str, bands: Bands) -> Any:
    with opened(folder.root, file, bands.stack) as scene:
        return detector_input(model, Scaled(scene, bands, model.channels).whole()).to(model.device)
