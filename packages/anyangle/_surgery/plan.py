"""What a recipe will do to one model. Making a plan checks everything and changes nothing."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from anyangle._grafts import Part
from anyangle._recipes import FME, Recipe, Route
from anyangle._surgery.cover import Cover
from anyangle._trials.forms import Form


class Edit(NamedTuple):
    name: str
    part: Part
    settings: Any


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    edits: list[Edit]
    rows: list[tuple[str, str]]
    """For `describe`: where, and what happens there."""
    asked: Recipe | None = None
    """What the user stated, which a checkpoint must match. None for a recipe of the bare call."""
    cover: Cover | None = None
    form: Form | None = None
    """Of the call that confirmed the cover."""
    layers: tuple[str, ...] = ()
    """The convolutions that pool their filters."""
    rates: dict[str, float] = field(default_factory=dict)
    """Dropout rates by layer. Hosts do not save them, so the record does."""


type Plans = dict[type[Recipe], Plan]
"""One for each kind of recipe."""


def views_plan(plans: Mapping[type[Recipe], Plan]) -> Plan | None:
    return plans.get(FME) or plans.get(Route)
