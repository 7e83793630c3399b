"""The recipes that a name and its keyword arguments ask for."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anyangle import FME, FRPC, Recipe, Route, SDropout
from anyangle.extend import differences, kind_of

_PREFIXES: dict[str, type[Recipe]] = {"fme_": FME, "frpc_": FRPC, "route_": Route}
_TEXT_OPTIONS = ("reduce", "through", "align", "select", "by", "router")


@dataclass(frozen=True)
class Request:
    presets: Sequence[Recipe]
    """What the name stands for."""
    options: Mapping[type[Recipe], Mapping[str, Any]]
    split_dropout: bool | None

    @staticmethod
    def take_from(kwargs: dict[str, Any], presets: Sequence[Recipe]) -> "Request":
        """Remove our arguments from `kwargs`, leaving the host's."""
        options: dict[type[Recipe], dict[str, Any]] = {}
        for key in list(kwargs):
            for prefix, kind in _PREFIXES.items():
                if key.startswith(prefix):
                    option = key.removeprefix(prefix)
                    options.setdefault(kind, {})[option] = _from_text(option, kwargs.pop(key))
        split = _from_text("split_dropout", kwargs.pop("split_dropout", None))
        if split not in (None, True, False):
            raise ValueError(f"split_dropout must be True or False, not {split!r}. Give the rate as drop_rate.")
        return Request(presets, options, split)

    def recipes(self) -> list[Recipe]:
        return self._applied_to(self.presets)

    def check_against(self, saved: Sequence[Recipe]) -> None:
        """A checkpoint supplies the options that were left out, and must agree with those that were given."""
        absent = [preset for preset in self.presets if not any(kind_of(recipe) is kind_of(preset) for recipe in saved)]
        asked = self._applied_to([*saved, *absent])
        if differences(saved, asked):
            raise RuntimeError(
                f"The checkpoint was saved with {list(saved)}, but the name and its options ask for {asked}. "
                "Load it as it was saved, and then change it with convert_model."
            )

    def _applied_to(self, recipes: Sequence[Recipe]) -> list[Recipe]:
        by_kind = {kind_of(recipe): recipe for recipe in recipes}
        for kind, options in self.options.items():
            start = by_kind.get(kind, kind()).to_dict()
            if options.get("flip"):
                start["recipe"] = kind.__name__  # RPC with flips is FRPC.
            if kind is Route and options.keys() & {"by", "router"}:
                way = {"by": options.get("by", "router"), "router": options.get("router")}
                if way["by"] != start["by"] or way["router"] not in (None, start.get("router")):
                    start |= way | {"cost": None}  # Each way has its own default.
            by_kind[kind] = Recipe.from_dict({**start, **options})
        if self.split_dropout:
            by_kind.setdefault(SDropout, SDropout())
        elif self.split_dropout is not None:
            by_kind.pop(SDropout, None)
        return list(by_kind.values())


def _from_text(option: str, value: Any) -> Any:
    """timm's `--model-kwargs` can deliver any value as a string, and a numbered module's name as a number."""
    if option in _TEXT_OPTIONS:
        return None if value is None else str(value)
    if not isinstance(value, str):
        return value
    try:
        return ast.literal_eval(value.capitalize() if value in ("true", "false") else value)
    except (ValueError, SyntaxError):
        return [name.strip(" []") for name in value.split(",")] if option == "layers" else value
