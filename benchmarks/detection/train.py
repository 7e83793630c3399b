"""Write a data set and train the benchmark's rows on it. Run it again to resume."""

import argparse
import itertools
from pathlib import Path

from detectron2.utils.env import seed_all_rng

import scenes
from anyangle_detectron2 import Trainer
from rows import TASKS, config, rows_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("source", type=Path, help="mnist.npz, or BCCD's folder")
    parser.add_argument("work", type=Path, help="a folder for the data and the weights")
    parser.add_argument("--rows", nargs="+", help="by default, all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    args = parser.parse_args()

    data = args.work / args.task / "data"
    if not (data / "test_any.json").exists():
        (scenes.write_digits if args.task == "digits" else scenes.write_bccd)(args.source, data)
    for seed, row in itertools.product(args.seeds, args.rows or rows_of(args.task)):
        cfg = config(args.work, args.task, row, seed)
        if not Path(cfg.OUTPUT_DIR, "model_final.pth").exists():
            seed_all_rng(cfg.SEED)
            trainer = Trainer(cfg)
            trainer.resume_or_load()
            trainer.train()


if __name__ == "__main__":
    main()
