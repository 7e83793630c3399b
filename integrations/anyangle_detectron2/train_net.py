"""Train, resume and evaluate: `python -m anyangle_detectron2.train_net --help`."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.engine import default_argument_parser, default_setup, launch
from detectron2.evaluation import verify_results
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng
from detectron2.utils.file_io import PathManager

from anyangle_detectron2._checkpoints import load_for_evaluation, open_run
from anyangle_detectron2._config import add_anyangle_config, config_file
from anyangle_detectron2._data.fitting import fit_to_datasets
from anyangle_detectron2._engine import Trainer
from anyangle_detectron2._lazy import run_lazy_config

_EXAMPLES = """
Examples:
  %(prog)s --config-file mask_rcnn.yaml --train data/train.json --test data/val.json OUTPUT_DIR run
  %(prog)s --config-file run/config.yaml --resume
  %(prog)s --config-file run/config.yaml --eval-only --resume MODEL.ANYANGLE.WRAPPER.ENABLED True
"""


def parse(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = default_argument_parser(_EXAMPLES)
    parser.prog = "python -m anyangle_detectron2.train_net"
    for split in ("train", "test"):
        parser.add_argument(
            f"--{split}",
            action="append",
            metavar="JSON[::FOLDER]",
            help=f"COCO annotations to {split} on, and the folder of their images if it is another; may be repeated",
        )
    args = parser.parse_args(argv)
    if not args.config_file:
        parser.error("--config-file is needed: a path, or a shipped config such as mask_rcnn.yaml")
    return args


def run(args: argparse.Namespace) -> Any:
    """One process's work. It returns the scores, if it evaluated."""
    PathManager.set_logging(False)  # iopath's telemetry prints a traceback on its first use.
    if not PathManager.isfile(args.config_file):
        args.config_file = config_file(args.config_file)
    if args.config_file.endswith(".py"):
        return run_lazy_config(args)
    cfg = _config(args)
    open_run(cfg.OUTPUT_DIR, args)
    if not args.eval_only:
        seed_all_rng(None if cfg.SEED < 0 else cfg.SEED + comm.get_rank())
        trainer = Trainer(cfg)
        trainer.resume_or_load(args.resume)
        default_setup(cfg, args)
        trainer.train()
        return getattr(trainer, "_last_eval_results", None)

    if not cfg.DATASETS.TEST:
        raise ValueError("DATASETS.TEST is empty. Give --test the path of a file of COCO annotations.")
    model = Trainer.build_model(cfg)
    load_for_evaluation(model, cfg.OUTPUT_DIR, cfg.MODEL.WEIGHTS, args.resume)
    results = Trainer.test(cfg, model)
    if comm.is_main_process():
        verify_results(cfg, results)
    return results


def _config(args: argparse.Namespace) -> CfgNode:
    cfg = add_anyangle_config(get_cfg())
    cfg.MODEL.DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        cfg.merge_from_file(args.config_file)
        cfg.merge_from_list(args.opts)
    except (KeyError, AssertionError) as error:  # yacs's ways to report an unknown key.
        raise ValueError(error.args[0]) from error
    cfg.DATASETS.TRAIN = () if args.eval_only else tuple(args.train or cfg.DATASETS.TRAIN)
    cfg.DATASETS.TEST = tuple(args.test or cfg.DATASETS.TEST)
    if cfg.TEST.AUG.ENABLED:
        raise ValueError("TEST.AUG would be ignored. Use MODEL.ANYANGLE.WRAPPER, with views such as 'd4+scale:1.5'.")
    return fit_to_datasets(cfg)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    try:
        launch(run, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url, args=(args,))
    except ValueError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
