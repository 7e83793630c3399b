"""Measure the speed tables, and write them into the docs. Run `python -m benchmarks.speed` on an idle machine."""

import argparse
import importlib
from pathlib import Path

import torch

from benchmarks.speed.measure import Bench
from benchmarks.tables import write_table

TABLES = {
    "layers": "layers.eager",
    "models": "models.eager",
    "half": "half.table",
    "memory": "resources.memory",
    "scaling": "resources.scaling",
    "setup": "resources.setup",
    "command": "command.table",
    "predict": "answers.predicting",
    "tiled": "answers.tiling",
    "compiled-layers": "layers.compiled",
    "compiled-models": "models.compiled",
}
ON_REQUEST = {"paths": "paths.table", "detectors": "detectors.table"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TABLES | ON_REQUEST, default=list(TABLES))
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--seconds", type=float, default=3, help="The least time to spend on each comparison.")
    parser.add_argument("--page", type=Path, default=Path(__file__).parents[2] / "docs" / "speed.md")
    options = parser.parse_args()
    bench = Bench(options.device, getattr(torch, options.dtype), options.seconds)
    for name in options.only:
        module, function = (TABLES | ON_REQUEST)[name].split(".")
        torch.manual_seed(0)
        rows = []
        for row in getattr(importlib.import_module(f"benchmarks.speed.{module}"), function)(bench):
            print(" | ".join(row), flush=True)
            rows.append(row)
        write_table(options.page, f"{name}, {options.device.type}, {options.dtype}", rows)


if __name__ == "__main__":
    main()
