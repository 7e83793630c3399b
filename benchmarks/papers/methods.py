"""Which method pays on little data: each is trained for a stated cost, and tested upright and turned."""

import copy
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import ttach
from torch import nn

from anyangle import convert_model, revert_model
from anyangle_cli._arguments import parse_recipe
from anyangle_cli._folders import scan
from anyangle_cli._training.batches import Batch, Examples
from digits import Digits
from images import Augmentation, InMemory, pixels_of
from steps import Steps, build
from tables import print_table, read, spread

COLUMNS = {
    "validation": "validation, all angles",
    "upright": "upright",
    "quarters": "quarter turns",
    "any": "all angles",
}


@dataclass(frozen=True)
class Drawn:
    """These rows of the examples, `count` in all. A batch holds `copies` of each, and each gets its own turn."""

    examples: Examples
    rows: Sequence[int]
    count: int
    copies: int = 1

    def __len__(self) -> int:
        return self.count

    def load(self, indices: Sequence[int]) -> Batch:
        return self.examples.load([self.rows[index % len(self.rows)] for index in indices] * self.copies)


@dataclass(frozen=True)
class Turned:
    """By one, two and three quarter turns in rotation."""

    examples: Examples

    def __len__(self) -> int:
        return len(self.examples)

    def load(self, indices: Sequence[int]) -> Batch:
        images, labels = self.examples.load(indices)
        pairs = zip(images, indices, strict=True)
        return torch.stack([image.rot90(1 + index % 3, (1, 2)) for image, index in pairs]), labels


def _data(protocol: Mapping[str, Any], path: Path) -> tuple[Examples, Examples, torch.Tensor]:
    """The examples with augmentation and without, and their labels."""
    if path.suffix == ".npz":
        with np.load(path) as mnist:
            images, labels = (torch.from_numpy(mnist[key][: protocol["most"]]) for key in ("x_train", "y_train"))
        return *[Digits(images[:, None] / 255, labels.long())] * 2, labels
    folder, change = scan(path), Augmentation(**protocol["augmentation"])
    labels = torch.tensor(folder.labels({name: index for index, name in enumerate(folder.classes())}))
    pixels = pixels_of(path, tuple(folder.files), change.side)
    return InMemory(pixels, labels, change), InMemory(pixels, labels, None), labels


def split(labels: torch.Tensor, shots: int, seed: int) -> dict[str, list[int]]:
    """Of every ten images, five may train, two validate and three test. The seed picks among the first."""
    places = np.arange(len(labels)) % 10
    pool = np.random.default_rng(seed).permutation(np.flatnonzero(places < 5))
    return {
        "train": [int(row) for label in labels.unique() for row in pool[(labels[pool] == label).numpy()][:shots]],
        "validation": np.flatnonzero((places >= 5) & (places < 7)).tolist(),
        "test": np.flatnonzero(places >= 7).tolist(),
    }


def _as(model: nn.Module, recipes: Sequence[str]) -> nn.Module:
    plain = revert_model(model)
    return convert_model(plain, *map(parse_recipe, recipes)) if recipes else plain


def _tested(model: nn.Module, form: str) -> nn.Module:
    if form == "ttach":
        return ttach.ClassificationTTAWrapper(model, ttach.Compose([ttach.Rotate90([0, 90, 180, 270])]))
    return model if form == "as trained" else _as(copy.deepcopy(model), [form])


def run(protocol: Mapping[str, Any], data: Path, steps: Steps, seed: int) -> None:
    augmented, plain, labels = _data(protocol, data)
    for size in protocol["sizes"]:
        rows = split(labels, size["shots"], seed)
        validation, test = (Drawn(plain, rows[part], 2 * len(rows[part])) for part in ("validation", "test"))
        once = Drawn(plain, rows["test"], len(rows["test"]))
        for row in size["rows"]:
            name, method = f"seed{seed}/{size['shots']}/{row}", protocol["methods"][row]
            model = build(protocol["network"], len(labels.unique()), seed)
            for number, phase in enumerate(method["phases"]):
                model, settings = _as(model, phase.get("recipes", ())), protocol["training"] | phase.get("training", {})
                count = round(phase["length"] * size["steps"]) * settings["batch_size"]
                shown = Drawn(augmented, rows["train"], count, phase.get("copies", 1))
                steps.train(f"{name}.{number}", model, shown, settings | {"epochs": 1, "seed": seed})
            for number, form in enumerate(method.get("tests", ["as trained"])):
                tested = _tested(model, form)
                sets = (validation, "B"), (once, "none"), (Turned(once), "none"), (test, "B")
                for column, (examples, transform) in zip(COLUMNS, sets, strict=True):
                    steps.test(f"{name}.{number}.{column}", tested, examples, transform)


def report(protocol: Mapping[str, Any], out: Path, paper: Mapping[str, Any]) -> None:
    for size in protocol["sizes"]:
        table, times = [], []
        for row in size["rows"]:
            method, name = protocol["methods"][row], f"*/{size['shots']}/{row}"
            histories = [read(out, f"{name}.{number}.history") for number in range(len(method["phases"]))]
            for number, form in enumerate(method.get("tests", ["as trained"])):
                if tests := read(out, f"{name}.{number}.any"):
                    scores = [[each["top1"] for each in read(out, f"{name}.{number}.{key}")] for key in COLUMNS]
                    training = sum(statistics.mean(each[-1]["cpu_seconds"] for each in phase) for phase in histories)
                    times.append((training, statistics.mean(each["cpu_seconds"] for each in tests)))
                    costs = (f"{own / first:.1f}×" for own, first in zip(times[-1], times[0], strict=True))
                    table.append([method["title"], form, len(tests), *map(spread, scores), *costs])
        header = [f"{size['shots']} for each class", "tested", "seeds"]
        print_table([*header, *COLUMNS.values(), "training time", "test time"], table)
