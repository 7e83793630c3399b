"""Which method pays on little data: each is trained for a stated cost, and tested upright and turned."""

import copy
import functools
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import ttach
from torch import nn

from anyangle import convert_model, revert_model
from anyangle.extend import count_operations
from anyangle_cli._arguments import parse_recipe
from anyangle_cli._training.augment import turned_at_random
from anyangle_cli._training.batches import Batch, Examples
from little_data import TASKS, Task
from steps import Steps
from tables import print_table, read, spread

sys.path.append(str(Path(__file__).parent.parent))
from timing import median_milliseconds

TIMED_IMAGES = 64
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


def _trained(
    protocol: Mapping[str, Any], size: Mapping[str, Any], row: str, rate: float, task: Task, steps: Steps, seed: int
) -> nn.Module:
    method, name = protocol["methods"][row], f"seed{seed}/{size['shots']}/{row}/{rate}"
    model = _as(task.build(**method.get("network", {})), method.get("recipes", ()))
    settings = protocol["training"] | method.get("training", {}) | {"epochs": 1, "lr": rate, "seed": seed}
    count = round(method.get("length", 1) * size["steps"]) * settings["batch_size"]
    shown = Drawn(task.augmented, task.rows["train"], count, method.get("copies", 1))
    steps.train(name, model, shown, settings)
    images = shown.load([0, 1])[0].to(steps.accelerator.device)
    steps.keep(f"{name}.cost", lambda: {"operations": count_operations(model, images) * count / 2})
    return model


def _test_images(task: Task) -> Drawn:
    return Drawn(task.plain, task.rows["test"], len(task.rows["test"]))


def run_one(
    protocol: Mapping[str, Any], size: Mapping[str, Any], row: str, rate: float, task: Task, steps: Steps, seed: int
) -> None:
    name, forms = f"seed{seed}/{size['shots']}/{row}/{rate}", _forms(protocol["methods"][row])
    if (steps.out / f"{name}.{len(forms) - 1}.any.json").exists():  # Its checkpoint may be deleted by now.
        return
    model, once = _trained(protocol, size, row, rate, task, steps, seed), _test_images(task)
    validation, test = (Drawn(task.plain, task.rows[part], 2 * len(task.rows[part])) for part in ("validation", "test"))
    for number, form in enumerate(forms):
        tested = _tested(model, form, task)
        sets = (validation, "B"), (once, "none"), (Turned(once), "none"), (test, "B")
        for column, (examples, transform) in zip(COLUMNS, sets, strict=True):
            steps.test(f"{name}.{number}.{column}", tested, examples, transform)


def _scores(protocol: Mapping[str, Any], out: Path, pattern: str) -> list[float]:
    return [each[protocol.get("score", "top1")] for each in read(out, pattern)]


def best_rates(protocol: Mapping[str, Any], size: Mapping[str, Any], row: str, out: Path) -> list[float]:
    """For each form of the method: by seed 0, on the validation images."""

    def score(form: int, rate: float) -> list[float]:
        return _scores(protocol, out, f"seed0/{size['shots']}/{row}/{rate}.{form}.validation")

    forms = range(len(_forms(protocol["methods"][row])))
    return [max(protocol["rates"], key=functools.partial(score, form)) for form in forms]


def _finished(model: nn.Module, images: torch.Tensor) -> torch.Tensor:
    return model(images).flatten()[0].cpu()


@torch.no_grad()
def milliseconds(protocol: Mapping[str, Any], size: Mapping[str, Any], task: Task, steps: Steps) -> dict:
    """For each image, of every form side by side, in float32: on the CPU, and on the accelerator if there is one."""
    models, test = {}, _test_images(task)
    for row in size["rows"]:
        for number, rate in enumerate(best_rates(protocol, size, row, steps.out)):
            model = _trained(protocol, size, row, rate, task, steps, 0)
            models[f"{row}.{number}"] = _tested(model, _forms(protocol["methods"][row])[number], task)
    spread_out = range(0, len(test), math.ceil(len(test) / TIMED_IMAGES))
    images, times = turned_at_random(test.load(spread_out)[0], "B"), {}
    for device in dict.fromkeys([steps.accelerator.device.type, "cpu"]):
        placed = images.to(device)
        work = {name: functools.partial(_finished, model.eval().to(device), placed) for name, model in models.items()}
        with torch.autocast(device, enabled=False):
            rounds = median_milliseconds(work, rounds=3 if device == "cpu" else 15)
        times[device] = {name: time / len(images) for name, time in rounds.items()}
    return {"milliseconds": times}


def run(protocol: Mapping[str, Any], data: Path, steps: Steps, seed: int) -> None:
    for size in protocol["sizes"]:
        first, own = (TASKS[protocol["task"]](protocol, data, size["shots"], each) for each in (0, seed))
        for row in size["rows"]:
            for rate in protocol["rates"]:
                run_one(protocol, size, row, rate, first, steps, 0)
            for rate in best_rates(protocol, size, row, steps.out):
                run_one(protocol, size, row, rate, own, steps, seed)
        steps.keep(f"times/{size['shots']}", functools.partial(milliseconds, protocol, size, first, steps))


def report(protocol: Mapping[str, Any], out: Path, paper: Mapping[str, Any]) -> None:
    for size in protocol["sizes"]:
        table, costs = [], []
        times = read(out, f"times/{size['shots']}")[0]["milliseconds"]
        for row in size["rows"]:
            method, name = protocol["methods"][row], f"{size['shots']}/{row}"
            for number, form in enumerate(_forms(method)):
                rate = best_rates(protocol, size, row, out)[number]
                scores = [_scores(protocol, out, f"*/{name}/{rate}.{number}.{key}") for key in COLUMNS]
                costs.append([read(out, f"*/{name}/{rate}.cost")[0]["operations"]])
                costs[-1] += [each[f"{row}.{number}"] for each in times.values()]
                ratios = (f"{own / first:.1f}×" for own, first in zip(costs[-1], costs[0], strict=True))
                table.append([method["title"], form, len(scores[0]), rate, *map(spread, scores), *ratios])
        header = [f"trained on {size['shots']}", "tested", "seeds", "rate", *COLUMNS.values(), "training arithmetic"]
        firsts = (f"time on {device}, 1× = {time:.2g} ms" for device, time in zip(times, costs[0][1:], strict=True))
        print_table([*header, *firsts], table)
