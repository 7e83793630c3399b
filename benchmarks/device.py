"""Run the device tests, and write the speed tables of an accelerator. Nothing is downloaded."""

import argparse
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
TESTS = ["tests/engine/test_devices.py", "tests/route/test_precision.py"]
TABLES = ["layers", "models"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device", description=__doc__)
    parser.add_argument("--device", default=torch.accelerator.current_accelerator(check_available=True))
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "speed.md")
    parser.add_argument("--tables", nargs="+", default=TABLES, help="as for benchmarks.speed")
    parser.add_argument("-k", default="", help="run only the tests that match, as in pytest")
    options = parser.parse_args()
    if options.device is None:
        parser.error("torch finds no accelerator. To try the command without one, pass --device cpu.")
    speed = ["benchmarks.speed", "--device", str(options.device), "--seconds", "0.2", "--page", options.page.absolute()]
    steps = [["pytest", "-q", "-k", options.k, *TESTS]]
    steps += [[*speed, "--dtype", dtype, "--only", *options.tables] for dtype in ("float32", "bfloat16")]
    for step in steps:  # A table of wrong results would be worth nothing, so a failure stops it.
        if status := subprocess.run([sys.executable, "-m", *step], cwd=ROOT).returncode:
            sys.exit(status)


if __name__ == "__main__":
    main()
