"""The audit's spread of angles over the images, against running each image at each angle."""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODELS = ("resnet18", "resnet18_fme")


def audited(photos: Path, *options: str) -> tuple[float, list[dict]]:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "anyangle_cli", "audit", *MODELS, "--data", photos, "--out", out, *options]
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - start, json.loads(Path(out, "audit.json").read_bytes())["models"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="ImageNet photos, in folders named by WordNet id")
    parser.add_argument("--angles", default="64")
    options = parser.parse_args()
    print(f"| audit of 100 photos | seconds | {' | '.join(f'`{name}` over all angles' for name in MODELS)} |")
    print("|---" * 4 + "|")
    curves = []
    for title, flags in (("by default", []), ("`--every-angle`", ["--every-angle"])):
        seconds, models = audited(options.photos, "--most", "100", "--angles", options.angles, *flags)
        curves.append([each["accuracy"] for each in models])
        cells = [f"{100 * each['mean']:.1f} ± {100 * each['standard_error']:.1f}" for each in curves[-1]]
        print(f"| {title} | {seconds:.0f} | {' | '.join(cells)} |", flush=True)
    for name, sampled, full in zip(MODELS, *curves, strict=True):
        gaps = [(one - other) ** 2 for one, other in zip(sampled["turned"], full["turned"], strict=True)]
        print(f"{name}: the curves differ by {100 * math.sqrt(statistics.fmean(gaps)):.1f} points at an angle")


if __name__ == "__main__":
    main()
