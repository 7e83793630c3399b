"""The record of a conversion in a checkpoint: UTF-8 JSON in one uint8 tensor. docs/checkpoints.md has its fields."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from anyangle._hosts.base import WHOLE
from anyangle._recipes import FME, FRPC, Recipe, Route, kind_of
from anyangle._surgery.cover import Cover
from anyangle._surgery.plan import Plans, views_plan
from anyangle._tensors import from_bytes, to_bytes

RECORD_KEY = "anyangle_record"
FORMAT = 2

_LENGTH = 16384
"""Spaces fill it up. Tools that copy or load a state dict pair tensors by their shapes, and a record may change."""

_OPEN = {"reduce": "auto", "align": "auto", "whole": False, "layouts": ()}
"""The values of options that leave the choice to a run, or to a checkpoint."""


@dataclass(frozen=True)
class Record:
    recipes: tuple[Recipe, ...] = ()
    unnamed: tuple[str, ...] = ()
    """The kinds of recipe that a bare call added."""
    cover: Cover | None = None
    """None in format 1."""
    pooled: tuple[str, ...] = ()
    rates: Mapping[str, float] = field(default_factory=dict)

    @staticmethod
    def of(plans: Plans) -> "Record":
        views = views_plan(plans)
        return Record(
            tuple(plan.recipe for plan in plans.values()),
            tuple(kind.__name__ for kind, plan in plans.items() if plan.asked is None),
            views.cover if views else None,
            plans[FRPC].layers if FRPC in plans else (),
            {name: rate for plan in plans.values() for name, rate in plan.rates.items()},
        )

    def to_tensor(self, device: torch.device) -> Tensor:
        data = {"format": FORMAT, **vars(self), "recipes": [recipe.to_dict() for recipe in self.recipes]}
        with torch.inference_mode(False):
            return to_bytes(json.dumps(data | {"cover": self.cover and self.cover.to_dict()}).ljust(_LENGTH), device)

    @staticmethod
    def from_tensor(tensor: Tensor) -> "Record":
        try:
            data = json.loads(from_bytes(tensor))
            if data["format"] == 1:
                data |= {"format": FORMAT, "unnamed": [], "cover": None, "pooled": []}
            if data["format"] == FORMAT:
                recipes = [dict(recipe) for recipe in data["recipes"]]
                rates = {name: float(rate) for name, rate in data["rates"].items()}
                cover = data["cover"] and Cover.from_dict(data["cover"])
                record = Record((), tuple(data["unnamed"]), cover, tuple(data["pooled"]), rates)
        except (ValueError, TypeError, KeyError, AttributeError, NotImplementedError) as error:
            raise RuntimeError(f"The checkpoint's {RECORD_KEY!r} is damaged: {error!r}.") from error
        if data["format"] != FORMAT:
            raise RuntimeError(
                f"The checkpoint's record has format {data['format']!r}, and this release reads formats up to "
                f"{FORMAT}. Upgrade anyangle."
            )
        return replace(record, recipes=tuple(map(Recipe.from_dict, recipes)))

    def differences(self, stated: Iterable[Recipe], may_add: bool = False) -> list[str]:
        """Where it contradicts what a user stated. `may_add` allows it further recipes."""
        theirs, ours = ({kind_of(recipe): recipe for recipe in recipes} for recipes in (self.recipes, stated))
        found = [f"only the checkpoint has {each}" for kind, each in theirs.items() if kind not in ours and not may_add]
        found += [f"only the model has {recipe}" for kind, recipe in ours.items() if kind not in theirs]
        for kind in [kind for kind in theirs if kind in ours]:
            resolved = {}
            if self.cover is not None and kind in (FME, Route):
                resolved = {"reduce": self.cover.reduce, "align": self.cover.align, "whole": self.cover.place == WHOLE}
            for option, saved in vars(theirs[kind]).items():
                value, allowed = (
                    getattr(ours[kind], option),
                    [saved, resolved.get(option, saved), _OPEN.get(option, saved)],
                )
                if value not in allowed:
                    found.append(
                        f"{kind.__name__}'s {option} is {allowed[1]!r} in the checkpoint and {value!r} in the model"
                    )
        return found


def differences(saved: Iterable[Recipe], stated: Iterable[Recipe]) -> list[str]:
    """Where a checkpoint's recipes contradict those that a user stated."""
    return Record(tuple(saved)).differences(stated)


def recorded_recipes(state_dict: Mapping[str, Any]) -> tuple[Recipe, ...]:
    """The recipes that a checkpoint was saved with. A plain checkpoint has none."""
    return Record.from_tensor(state_dict[RECORD_KEY]).recipes if RECORD_KEY in state_dict else ()
