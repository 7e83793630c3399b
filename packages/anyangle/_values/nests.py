"""Looking into nests of tuples, lists, dicts and dataclasses.

A leaf is named by its keys, fields or indices, joined by dots, as in "levels.0". A lone value is named "".
"""

import copy
import dataclasses
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from anyangle._structure import is_within, qualified
from anyangle._views.sets import View


class Turnable:
    """The base of a kind of value that is no tensor, such as a detector's objects."""

    def in_view(self, view: View) -> Any:
        """As an input: what the network gets in its place."""
        raise NotImplementedError

    def reversed(self, view: View) -> Any:
        """As the output for a view: the same in the image's own frame."""
        raise NotImplementedError


def parts_of(value: Any) -> Mapping[Any, Any] | None:
    """What a container holds, or None for a leaf."""
    if isinstance(value, Tensor | Turnable):
        return None
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def leaves(nest: Any, key: str = "") -> dict[str, Any]:
    if (parts := parts_of(nest)) is None:
        return {key: nest}
    found: dict[str, Any] = {}
    for name, part in parts.items():
        for inner, leaf in leaves(part, qualified(key, str(name))).items():
            if inner in found:
                raise ValueError(f"Two values are named {inner!r}. Rename a key of their dict.")
            found[inner] = leaf
    return found


def tensors_in(nest: Any) -> dict[str, Tensor]:
    return {key: leaf for key, leaf in leaves(nest).items() if isinstance(leaf, Tensor)}


def replaced(nest: Any, changes: Mapping[str, Any], key: str = "") -> Any:
    """A nest of the same types with other leaves. Containers in which nothing changes are the very same."""
    if key in changes:
        return changes[key]
    if (old := parts_of(nest)) is None or not any(is_within(name, key) for name in changes):
        return nest
    parts = {name: replaced(part, changes, qualified(key, str(name))) for name, part in old.items()}
    if type(nest) in (dict, OrderedDict):
        return type(nest)(parts)
    if isinstance(nest, list | tuple):
        return type(nest)(*parts.values()) if hasattr(nest, "_fields") else type(nest)(list(parts.values()))
    if isinstance(nest, Mapping) and dataclasses.is_dataclass(nest):
        return type(nest)(**parts)
    twin: Any = copy.copy(nest)
    for name, part in parts.items():
        if isinstance(nest, Mapping):
            twin[name] = part
        else:
            object.__setattr__(twin, name, part)  # It may be frozen.
    return twin


def key_in(nest: Any, name: str | int) -> str:
    """A user's name for a part, as `leaves` spells it. An index also serves for a named tuple or a dataclass."""
    parts = parts_of(nest) or {}
    is_position = str(name).isdigit() and int(name) < len(parts) and type(nest) not in (dict, OrderedDict)
    return str(list(parts)[int(name)] if is_position else name)
