"""Score the trained rows on the test images at each turn, and time them side by side."""

import argparse
import contextlib
import io
import json
import statistics
import sys
from pathlib import Path

import torch

from anyangle_detectron2 import Trainer
from rows import TASKS, WRAPPERS, rows_of, trained
from scenes import TURNS

sys.path.append(str(Path(__file__).parent.parent))
from timing import median_milliseconds

METRICS = {"bbox": ("AP", "Box AP"), "segm": ("AP", "Mask AP"), "sem_seg": ("mIoU", "Semantic mIoU")}
TIMED_IMAGES = 10


def scores(work: Path, task: str, row: str, seed: int) -> list[dict]:
    """One for each turn. They are kept in the work folder, so that a second run only times."""
    path = work / task / f"seed{seed}" / f"{row}.json"
    if not path.exists():
        with contextlib.redirect_stdout(io.StringIO()):
            results = Trainer.test(*trained(work, task, row, *(f"test_{turn}" for turn in TURNS), seed=seed))
        path.write_text(json.dumps(list(results.values())))
    return json.loads(path.read_text())


@torch.no_grad()
def milliseconds(work: Path, task: str, rows: list[str], seed: int) -> dict[str, float]:
    runs = {}
    for row in rows:
        cfg, model = trained(work, task, row, "test_0", seed=seed)
        batches = list(Trainer.build_test_loader(cfg, cfg.DATASETS.TEST[0]))[:TIMED_IMAGES]
        runs[row] = lambda model=model, batches=batches: [model(batch) for batch in batches]
    return {row: time / TIMED_IMAGES for row, time in median_milliseconds(runs, rounds=5).items()}


def spread(values: list[float]) -> str:
    return f"{statistics.mean(values):.1f}" + (f" ± {statistics.stdev(values):.1f}" if values[1:] else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("work", type=Path, help="the folder that train.py filled")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    args = parser.parse_args()

    rows = [*rows_of(args.task), *WRAPPERS]
    results = {row: [scores(args.work, args.task, row, seed) for seed in args.seeds] for row in rows}
    times = milliseconds(args.work, args.task, rows, args.seeds[0])
    for kind in results["plain"][0][0]:
        metric, title = METRICS[kind]
        columns = [title, "upright", "90°", "180°", "270°", "random angles", *["ms for each image"] * (kind == "bbox")]
        print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
        for row in rows:
            turns = ([seed[kind][metric] for seed in turn] for turn in zip(*results[row], strict=True))
            cells = [row, *map(spread, turns), f"{times[row]:.0f}"]
            print(f"| {' | '.join(cells[: len(columns)])} |")


if __name__ == "__main__":
    main()
