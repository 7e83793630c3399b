"""Which of a model's outputs a class folder stands for. Sort order never decides that."""

import json
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from timm.data import ImageNetInfo, infer_imagenet_subset

from anyangle._checks import listing
from anyangle_cli._errors import CommandError, explained

ClassMap = Mapping[str, int | str]
"""From a folder's name to an index or a name among the model's labels."""


def _composed(name: object) -> str:
    return unicodedata.normalize("NFC", str(name))


@dataclass(frozen=True)
class Labels:
    count: int
    names: Mapping[int, str]
    """As the model saved them, or WordNet ids. Empty if nothing is known."""
    descriptions: Mapping[str, str]

    @staticmethod
    def of(model: Any) -> "Labels":
        if saved := model.pretrained_cfg.get("label_names"):
            names = saved.items() if isinstance(saved, dict) else enumerate(saved)
            descriptions = model.pretrained_cfg.get("label_descriptions") or {}
            return Labels(model.num_classes, {int(index): _composed(name) for index, name in names}, descriptions)
        if subset := infer_imagenet_subset(model):
            info = ImageNetInfo(subset)
            words = {name: info.label_name_to_description(name).partition(",")[0] for name in info.label_names()}
            return Labels(model.num_classes, dict(enumerate(info.label_names())), words)
        return Labels(model.num_classes, {}, {})

    def title(self, index: int) -> str:
        name = self.names.get(index, f"class {index}")
        return self.descriptions.get(name, name)

    def indices(self, classes: Sequence[str], class_map: ClassMap | None, model: str) -> dict[str, int]:
        """By the model's own names if it has one for every class, and otherwise by the class map."""
        by_name = {name: index for index, name in self.names.items()}
        if not (unknown := [name for name in classes if name not in by_name]):
            return {name: by_name[name] for name in classes}
        if class_map is None:
            known = f"its labels are named like {next(iter(by_name))!r}" if by_name else "it saved no label names"
            raise CommandError(
                f"{model} has no label for the class folder {unknown[0]!r}: {known}. Pass --class-map, or --no-labels."
            )
        if missing := [name for name in unknown if name not in class_map]:
            raise CommandError(f"The class map lacks {listing(missing)}.")
        indices = {}
        for name in classes:
            label = class_map.get(name, name)
            index = by_name.get(label, -1) if isinstance(label, str) else label
            if not 0 <= index < self.count:
                raise CommandError(f"The class map sends {name!r} to {label!r}, which is none of {model}'s labels.")
            indices[name] = index
        return indices


def read_class_map(path: Path) -> ClassMap:
    """A JSON object, or timm's text form, in which a folder's line number is its index."""
    pairs: list[tuple[str, Any]]
    with explained(f"Cannot read the class map {path}"):
        if path.suffix.lower() == ".json":
            pairs = json.loads(path.read_bytes(), object_pairs_hook=tuple)
            if not isinstance(pairs, tuple) or not all(type(label) in (int, str) for _, label in pairs):
                raise ValueError('it must be one object of indices or names, as in {"cat": 281, "dog": "n02099601"}.')
        else:
            lines = path.read_text(encoding="utf-8-sig").rstrip().splitlines()
            if blank := [number for number, line in enumerate(lines, 1) if not line.strip()]:
                raise ValueError(f"line {blank[0]} is blank, which would shift the indices after it.")
            pairs = [(line.strip(), index) for index, line in enumerate(lines)]
        if repeated := [name for name, count in Counter(_composed(name) for name, _ in pairs).items() if count > 1]:
            raise ValueError(f"it names {repeated[0]!r} twice.")
    return {_composed(name): _composed(label) if isinstance(label, str) else label for name, label in pairs}
