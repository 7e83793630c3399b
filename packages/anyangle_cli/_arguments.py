"""Recipes and model options, as they are written on a command line."""

import ast
import contextlib
from collections.abc import Iterable
from typing import Any

from anyangle import Recipe
from anyangle_cli._errors import CommandError, explained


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


def _value(text: str) -> Any:
    """A Python literal, or else the text itself, since a shell eats quotes."""
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(text.capitalize() if text in ("true", "false") else text)
    return text
