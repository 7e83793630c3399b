"""Recipes and model options, as they are written on a command line."""

import ast
import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from anyangle import Recipe
from anyangle_cli._errors import CommandError, explained
from anyangle_cli._models.base import Request
from anyangle_cli._reading.bands import Bands
from anyangle_cli._reading.scenes import Stack

_SINGLE_OPTIONS = ("weights", "classes", "size", "mean", "std", "bands", "stack")
_REPEATED_OPTIONS = {"model_options": "--model-option", "ranges": "--range"}


def parse_recipe(text: str) -> Recipe:
    """`FME`, or a call as in Python: `FME(views=d4, through='layer3')`. Nothing in it is run."""
    with explained(f"Cannot read the recipe {text}"):
        match ast.parse(text.strip(), mode="eval").body:
            case ast.Name(id=name):
                return Recipe.from_dict({"recipe": name})
            case ast.Call(func=ast.Name(id=name), args=[], keywords=keywords):
                options = {str(keyword.arg): _value(ast.unparse(keyword.value)) for keyword in keywords}
                return Recipe.from_dict({**options, "recipe": name})
        raise ValueError("write it as FME, or as \"FME(views='d4', reduce='mean')\".")


def parse_options(pairs: Iterable[str]) -> dict[str, Any]:
    options = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not (equals and key.isidentifier()):
            raise CommandError(f"--model-option takes KEY=VALUE, as in drop_rate=0.2, not {pair}.")
        options[key] = _value(value)
    return options


def parse_numbers(option: str, text: str | None) -> list[float] | None:
    if text is None:
        return None
    with contextlib.suppress(ValueError):
        if all(map(math.isfinite, numbers := [float(part) for part in text.split(",")])):
            return numbers
    raise CommandError(f"--{option} takes numbers with commas between them, not {text}.")


def parse_bands(chosen: str | None, ranges: Sequence[str] | None, stack: Stack | None) -> Bands:
    numbers, pairs = parse_numbers("bands", chosen), [parse_numbers("range", text) or [] for text in ranges or ()]
    if any(number < 1 or number % 1 for number in numbers or ()):
        raise CommandError(f"--bands counts from 1, as in --bands 3,2,1, not {chosen}.")
    if any(len(pair) != 2 or pair[0] == pair[1] for pair in pairs):
        raise CommandError("--range takes the values for black and for white, as in --range 0,4095.")
    return Bands(pairs or None, chosen=[int(number) for number in numbers] if numbers else None, stack=stack)


def taking[Options](kind: type[Options], given: Mapping[str, Any]) -> Options:
    """A dataclass from those of a command's arguments that have the names of its fields."""
    return kind(**{name: given[name] for name in kind.__annotations__})


def parse_request(given: Mapping[str, Any]) -> Request:
    """From a command's own arguments, by their names."""
    mean, std = parse_numbers("mean", given["mean"]), parse_numbers("std", given["std"])
    if std and min(std) <= 0:
        raise CommandError(f"--std must be above 0, not {given['std']}.")
    bands, options = (
        parse_bands(given["bands"], given["ranges"], given["stack"]),
        parse_options(given["model_options"] or ()),
    )
    if given["weights"] and not given.get("pretrained", True):
        raise CommandError("--no-pretrained leaves --weights nothing to do. Pass one of them.")
    written = [(f"--{key}", str(given[key])) for key in _SINGLE_OPTIONS if given[key]]
    written += [(flag, value) for key, flag in _REPEATED_OPTIONS.items() for value in given[key] or ()]
    pretrained = given.get("pretrained", True)
    return Request(given["size"], options, pretrained, given["weights"], given["classes"], mean, std, bands, written)


def _value(text: str) -> Any:
    """A Python literal, or else the text itself, since a shell eats quotes."""
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(text.capitalize() if text in ("true", "false") else text)
    return text
