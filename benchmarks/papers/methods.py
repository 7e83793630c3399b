"""Which method pays on little data: each is trained for a stated cost, and tested upright and turned."""

import copy
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import ttach
from torch import nn

from anyangle import convert_model, revert_model
from anyangle_cli._arguments import parse_recipe
from anyangle_cli._training.batches import Batch, Examples
from little_data import TASKS, Task
from steps import Steps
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
        def turned(batch: torch.Tensor) -> torch.Tensor:
            pairs = zip(batch, indices, strict=True)
            return torch.stack([each.rot90(1 + index % 3, (-2, -1)) for each, index in pairs])

        images, labels = self.examples.load(indices)
        return turned(images), turned(labels) if labels.ndim > 1 else labels


def _as(model: nn.Module, recipes: Sequence[str]) -> nn.Module:
    """Without recipes, it stays as it is."""
    return convert_model(revert_model(model), *map(parse_recipe, recipes)) if recipes else model


def _forms(method: Mapping[str, Any]) -> Sequence[str]:
    return method.get("tests", ["as trained"])


def _tested(model: nn.Module, form: str, task: Task) -> nn.Module:
    if form == "ttach":
        return task.ttach(model, ttach.Compose([ttach.Rotate90([0, 90, 180, 270])]))
    return model if form == "as trained" else _as(copy.deepcopy(model), [form])


def run(protocol: Mapping[str, Any], data: Path, steps: Steps, seed: int) -> None:
    for size in protocol["sizes"]:
        task = TASKS[protocol["task"]](protocol, data, size["shots"], seed)
        rows = task.rows
        validation, test = (Drawn(task.plain, rows[part], 2 * len(rows[part])) for part in ("validation", "test"))
        once = Drawn(task.plain, rows["test"], len(rows["test"]))
        for row in size["rows"]:
            name, method = f"seed{seed}/{size['shots']}/{row}", protocol["methods"][row]
            forms = _forms(method)
            if (steps.out / f"{name}.{len(forms) - 1}.any.json").exists():  # Its checkpoints may be deleted by now.
                continue
            model = task.build(**method.get("network", {}))
            for number, phase in enumerate(method["phases"]):
                model, settings = _as(model, phase.get("recipes", ())), protocol["training"] | phase.get("training", {})
                count = round(phase["length"] * size["steps"]) * settings["batch_size"]
                shown = Drawn(task.augmented, rows["train"], count, phase.get("copies", 1))
                steps.train(f"{name}.{number}", model, shown, settings | {"epochs": 1, "seed": seed})
            for number, form in enumerate(forms):
                tested = _tested(model, form, task)
                sets = (validation, "B"), (once, "none"), (Turned(once), "none"), (test, "B")
                for column, (examples, transform) in zip(COLUMNS, sets, strict=True):
                    steps.test(f"{name}.{number}.{column}", tested, examples, transform)


def report(protocol: Mapping[str, Any], out: Path, paper: Mapping[str, Any]) -> None:
    for size in protocol["sizes"]:
        table, times = [], []
        for row in size["rows"]:
            method, name = protocol["methods"][row], f"*/{size['shots']}/{row}"
            histories = [read(out, f"{name}.{number}.history") for number in range(len(method["phases"]))]
            for number, form in enumerate(_forms(method)):
                if tests := read(out, f"{name}.{number}.any"):
                    scores = [
                        [each[protocol.get("score", "top1")] for each in read(out, f"{name}.{number}.{key}")]
                        for key in COLUMNS
                    ]
                    training = sum(statistics.mean(each[-1]["cpu_seconds"] for each in phase) for phase in histories)
                    times.append((training, statistics.mean(each["cpu_seconds"] for each in tests)))
                    costs = (f"{own / first:.1f}×" for own, first in zip(times[-1], times[0], strict=True))
                    table.append([method["title"], form, len(tests), *map(spread, scores), *costs])
        header = [f"trained on {size['shots']}", "tested", "seeds"]
        print_table([*header, *COLUMNS.values(), "training time", "test time"], table)
