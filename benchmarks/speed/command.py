"""The cost of each method as a user of the `anyangle` command meets it, start-up and reading included."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.speed.measure import Bench
from benchmarks.tables import Row, ratio

IMAGES = 32
COMMANDS = {
    "audit --angles 4": ["audit", "--angles", "4", "--no-labels"],
    "train --epochs 1": ["train", "--epochs", "1", "--batch-size", "16", "--val-fraction", "0"],
}
SUFFIXES = ("_fme", "_frpc")


def table(bench: Bench) -> Iterator[Row]:
    """The command picks its own device and precision."""
    yield [f"command, on {IMAGES} photos", "`resnet18`, seconds", *(f"`resnet18{suffix}`" for suffix in SUFFIXES)]
    with tempfile.TemporaryDirectory() as folder:
        data, generator = Path(folder) / "data", np.random.default_rng(0)
        for index in range(IMAGES):
            (label := data / str(index % 2)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(generator.integers(256, size=(375, 500, 3), dtype=np.uint8)).save(label / f"{index}.jpg")

        def seconds(arguments: list[str], model: str) -> float:
            start, places = time.perf_counter(), ["--data", data, "--out", Path(folder) / "out", "--overwrite"]
            subprocess.run(
                [sys.executable, "-m", "anyangle_cli", *arguments, model, *places], check=True, capture_output=True
            )
            return time.perf_counter() - start

        for title, arguments in COMMANDS.items():
            plain = seconds(arguments, "resnet18")
            yield [
                f"`{title}`",
                f"{plain:.0f}",
                *(ratio(seconds(arguments, f"resnet18{each}") / plain) for each in SUFFIXES),
            ]
