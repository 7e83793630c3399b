"""What a recipe will do to one model. Making a plan checks everything and changes nothing."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from anyangle._grafts import Graft
from anyangle._recipes import Recipe


class Edit(NamedTuple):
    name: str
    mixin: type[Graft]
    settings: Any


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    edits: list[Edit]
    rows: list[tuple[str, str]]
    """For `describe`: where, and what happens there."""
    promise: str | None = None
    """The invariance that it gives, if any."""
    rates: dict[str, float] = field(default_factory=dict)
    """Dropout rates by layer. Hosts do not save them, so the record does."""
