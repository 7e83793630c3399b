"""The wrapper's ways of merging, on the plain row's weights."""

import argparse
import contextlib
import io
from pathlib import Path

from anyangle_detectron2 import Trainer, wrap_detector
from rows import TASKS, trained


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="the folder that train.py filled")
    parser.add_argument("--split", choices=["val", "test"], default="test")
    args = parser.parse_args()
    print(f"| box AP | {' | '.join(TASKS)} |\n{'|---' * (1 + len(TASKS))}|")
    for reduce in (None, "weighted", "confidence", "max", "mean"):
        cells = []
        for task in TASKS:
            with contextlib.redirect_stdout(io.StringIO()):
                cfg, model = trained(args.work, task, "plain", f"{args.split}_0")
                scores = Trainer.test(cfg, wrap_detector(model, reduce=reduce) if reduce else model)
            cells.append(f"{scores['bbox']['AP']:.1f}")
        print(f"| {reduce or 'plain, upright'} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
