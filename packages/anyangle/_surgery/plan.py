"""What a recipe will do to one model. Making a plan checks everything and changes nothing."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import nn

from anyangle import _hosts
from anyangle._ensemble.merge import Ensemble
from anyangle._ensemble.views import exact_turn
from anyangle._grafts import Graft, has_graft, ungraft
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


def undo_edits(model: nn.Module, plan: Plan) -> None:
    # By mixin, not by name: the user may have moved or replaced layers since.
    for mixin in {edit.mixin for edit in plan.edits}:
        for module in model.modules():
            if has_graft(module, mixin):
                ungraft(module, mixin)


def in_fast_layouts(ensemble: Ensemble, model: nn.Module) -> Ensemble:
    return replace(
        ensemble,
        takes_any_layout=_hosts.takes_any_layout(model),
        trains_in_any_layout=_hosts.trains_in_any_layout(model),
    )


def promise_of(ensemble: Ensemble) -> str | None:
    turns = {1: "quarter turns", 2: "half turns", 4: ""}[exact_turn(ensemble.views)]
    mirrors = "mirrors" if any(view.mirror for view in ensemble.views) else ""
    if not (turns or mirrors):
        return None
    sizes = " at sizes stride·k + 1" if ensemble.align == "host" else ""
    return f"exact under {' and '.join(filter(None, (turns, mirrors)))}{sizes}, in eval mode"
