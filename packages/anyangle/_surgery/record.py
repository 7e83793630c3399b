"""The record of a conversion in a checkpoint: UTF-8 JSON in one uint8 tensor.

{"format": 1, "recipes": [{"recipe": "FME", "views": "c4", ...}], "rates": {"head.drop": 0.5}}
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anyangle._recipes import Recipe, kind_of
from anyangle._tensors import from_bytes, to_bytes

RECORD_KEY = "anyangle_record"
FORMAT = 1


@dataclass(frozen=True)
class Record:
    recipes: tuple[Recipe, ...]
    rates: Mapping[str, float]

    def to_tensor(self, device: torch.device, length: int = 0) -> Tensor:
        """Spaces fill it up to `length` bytes."""
        data = {
            "format": FORMAT,
            "recipes": [recipe.to_dict() for recipe in self.recipes],
            "rates": self.rates,
        }
        return to_bytes(json.dumps(data).ljust(length), device)

    @staticmethod
    def from_tensor(tensor: Tensor) -> "Record":
        try:
            data = json.loads(from_bytes(tensor))
            if data["format"] == FORMAT:
                recipes = [dict(recipe) for recipe in data["recipes"]]
                rates = {name: float(rate) for name, rate in data["rates"].items()}
        except (ValueError, TypeError, KeyError, AttributeError, NotImplementedError) as error:
            raise RuntimeError(f"The checkpoint's {RECORD_KEY!r} is damaged: {error!r}.") from error
        if data["format"] != FORMAT:
            raise RuntimeError(
                f"The checkpoint's record has format {data['format']!r}, and this release reads format "
                f"{FORMAT}. Upgrade anyangle."
            )
        return Record(tuple(map(Recipe.from_dict, recipes)), rates)


def recorded_recipes(state_dict: Mapping[str, Any]) -> tuple[Recipe, ...]:
    """The recipes that a checkpoint was saved with. A plain checkpoint has none."""
    return Record.from_tensor(state_dict[RECORD_KEY]).recipes if RECORD_KEY in state_dict else ()


def differences(saved: Iterable[Recipe], own: Iterable[Recipe]) -> list[str]:
    theirs, ours = ({kind_of(recipe): recipe for recipe in recipes} for recipes in (saved, own))
    found = [f"only the checkpoint has {recipe}" for kind, recipe in theirs.items() if kind not in ours]
    found += [f"only the model has {recipe}" for kind, recipe in ours.items() if kind not in theirs]
    return found + [
        f"{kind.__name__}'s {option} is {value!r} in the checkpoint and {getattr(ours[kind], option)!r} in the model"
        for kind, recipe in theirs.items()
        if kind in ours
        for option, value in vars(recipe).items()
        if value != getattr(ours[kind], option)
    ]
