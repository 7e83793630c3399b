"""Which of a model's outputs a class folder stands for. Sort order never decides that."""

import json
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anyangle.extend import listing
from anyangle_cli._errors import CommandError, explained

type ClassMap = Mapping[str, int | str]
"""From a folder's name to an index or a name among the model's labels."""


def composed(name: object) -> str:
    return unicodedata.normalize("NFC", str(name))


@dataclass(frozen=True)
class Labels:
    count: int
    names: Mapping[int, str]
    """As the model saved them, or WordNet ids. Empty if nothing is known."""
    descriptions: Mapping[str, str]

    @staticmethod
    def named(names: Sequence[str]) -> "Labels":
        return Labels(len(names), dict(enumerate(names)), {})

    def listed(self) -> list[str | None]:
        return [self.names.get(index) for index in range(max(self.count, len(self.names)))]

    def title(self, index: int) -> str:
        name = self.names.get(index, f"class {index}")
        return self.descriptions.get(name, name)

    def has_all(self, classes: Sequence[str]) -> bool:
        return set(classes) <= set(self.names.values())

    def indices(self, classes: Sequence[str], class_map: ClassMap | None, model: str) -> dict[str, int]:
        """Each class goes where the class map sends it, or else to the model's label of the same name."""
        by_name = {name: index for index, name in self.names.items()}
        if unknown := [name for name in classes if name not in by_name and name not in (class_map or {})]:
            if class_map is not None:
                raise CommandError(f"The class map lacks {listing(unknown)}.")
            known = f"its labels are named like {next(iter(by_name))!r}" if by_name else "it saved no label names"
            raise CommandError(
                f"{model} has no label for the class {unknown[0]!r}: {known}. Pass --class-map, or --no-labels."
            )
        indices = {}
        for name in classes:
            label = (class_map or {}).get(name, name)
            index = by_name.get(label, -1) if isinstance(label, str) else label
            if not 0 <= index < max(2, self.count):
                raise CommandError(f"The class map sends {name!r} to {label!r}, which is none of {model}'s labels.")
            indices[name] = index
        return indices


def check_class_map(class_map: ClassMap, classes: Sequence[str]) -> list[str]:
    """Notes on the entries that go unused, which may be misspelt. It raises if all of them do."""
    unused = [name for name in class_map if name not in classes]
    if len(unused) == len(class_map):
        raise CommandError(
            f"The class map names none of the class folders. It has {listing(unused)}, and they are {listing(classes)}."
        )
    return [f"Passed over the class map's entries that name no class folder: {listing(unused)}."] if unused else []


def read_class_map(path: Path) -> ClassMap:
    """A JSON object, or timm's text form, in which a folder's line number is its index."""
    pairs: list[tuple[str, Any]]
    with explained(f"Cannot read the class map {path}"):
        if path.suffix.lower() == ".json":
            pairs = json.loads(path.read_bytes(), object_pairs_hook=tuple)
            if not isinstance(pairs, tuple):
                raise ValueError('it must be one object of indices or names, as in {"cat": 281, "dog": "n02099601"}.')
            for name, label in pairs:
                if type(label) not in (int, str):
                    raise ValueError(f"it sends {name!r} to {label!r}, which is neither a whole number nor a name.")
        else:
            lines = path.read_text(encoding="utf-8-sig").rstrip().splitlines()
            if blank := [number for number, line in enumerate(lines, 1) if not line.strip()]:
                raise ValueError(f"line {blank[0]} is blank, which would shift the indices after it.")
            pairs = [(line.strip(), index) for index, line in enumerate(lines)]
        if repeated := [name for name, count in Counter(composed(name) for name, _ in pairs).items() if count > 1]:
            raise ValueError(f"it names {repeated[0]!r} twice.")
    return {composed(name): composed(label) if isinstance(label, str) else label for name, label in pairs}


def read_class_names(path: Path) -> list[str]:
    """A name on each line, or JSON: a list, or an object from names to indices or from indices to names."""
    with explained(f"Cannot read the classes {path}"):
        if path.suffix.lower() != ".json":
            return list(read_class_map(path))
        saved = json.loads(path.read_bytes())
        pairs = list(enumerate(saved) if isinstance(saved, list) else saved.items())
        if isinstance(saved, dict) and all(type(value) is int for value in saved.values()):
            pairs = [(index, name) for name, index in pairs]
        names = {int(index): composed(name) for index, name in pairs}
        if sorted(names) != list(range(len(pairs))):
            raise ValueError(f"its indices must run from 0 to {len(pairs) - 1}, each once.")
        return [names[index] for index in range(len(pairs))]
