"""Recipes for `features_only` models, which rename a classifier's modules and drop its head."""

import fnmatch
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor, nn

from anyangle import FME, FRPC, Recipe, Route, convert_model
from anyangle.extend import KINDS_KEY


def _renamed(name: str, names: Sequence[str]) -> str | None:
    """Extractors flatten top-level containers, or hold the whole model under one name."""
    candidates = (name, name.replace(".", "_", 1), f"model.{name}", f"body.{name}", f"graph_module.{name}")
    return next((candidate for candidate in candidates if fnmatch.filter(names, candidate)), None)


def for_extractor(recipe: Recipe, extractor: nn.Module) -> Recipe:
    """Let a recipe name modules as the classifier does."""
    names = [name for name, _ in extractor.named_modules()]
    if isinstance(recipe, FME) and recipe.through is not None:
        return replace(recipe, through=_renamed(recipe.through, names) or recipe.through)
    if isinstance(recipe, FME | FRPC) and recipe.layers is not None:
        return replace(recipe, layers=[_renamed(name, names) or name for name in recipe.layers])
    return recipe


def restore_extractor(extractor: nn.Module, saved: Sequence[Recipe], additions: Mapping[str, Tensor]) -> None:
    """Convert the layers that the extractor kept as they were in the saved classifier."""
    names = [name for name, _ in extractor.named_modules()]
    kinds = {}
    for key, value in additions.items():
        layer, _, buffer = key.rpartition(".")
        if layer and buffer == KINDS_KEY and (name := _renamed(layer, names)):
            kinds[name, buffer] = value

    recipes: list[Recipe] = []
    for recipe in saved:
        if isinstance(recipe, FRPC) and kinds:
            recipes.append(replace(recipe, layers=[name for name, _ in kinds]))
        elif isinstance(recipe, FME) and recipe.layers is not None:
            if kept := [name for layer in recipe.layers if (name := _renamed(layer, names))]:
                recipes.append(replace(recipe, layers=kept))
        elif isinstance(recipe, FME):
            # A cut past the extractor's last layer leaves all of it in the ensemble.
            recipes.append(replace(recipe, through=recipe.through and _renamed(recipe.through, names)))
        elif isinstance(recipe, Route):  # The router was fitted to the classifier, so this needs calibrate again.
            recipes.append(replace(recipe, by="content", cost=None) if recipe.by == "agreement" else recipe)
    if recipes:
        convert_model(extractor, *recipes)
        extractor.load_state_dict({".".join(key): value for key, value in kinds.items()}, strict=False)
