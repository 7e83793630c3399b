"""Train, resume and evaluate: `python -m anyangle_detectron2.train_net --help`."""

import argparse
import logging
import os
import random
import sys
from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.data import DatasetCatalog
from detectron2.engine import default_argument_parser, default_setup, launch
from detectron2.evaluation import verify_results
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng
from detectron2.utils.file_io import PathManager

from anyangle import calibrate
from anyangle.extend import HoldsRouter, has_router, summarise_router
from anyangle_detectron2._checkpoints import load_for_evaluation, open_run
from anyangle_detectron2._config import add_anyangle_config, config_file, without_download
from anyangle_detectron2._data.coco import register_dataset
from anyangle_detectron2._data.fitting import fit_to_datasets
from anyangle_detectron2._data.images import check_images
from anyangle_detectron2._engine import Trainer, build_mapper
from anyangle_detectron2._lazy import run_lazy_config
from anyangle_detectron2._lazy_runs import is_lazy
from anyangle_detectron2._runs import CONFIG, ROUTED_WEIGHTS, is_saved_config, latest_checkpoint

_CALIBRATION_IMAGES = 400
_EXAMPLES = """
Examples:
  %(prog)s --config-file mask_rcnn.yaml --train data/train.json --test data/val.json OUTPUT_DIR run
  %(prog)s --config-file run/config.yaml --resume
  %(prog)s --config-file run/config.yaml --eval-only MODEL.ANYANGLE.WRAPPER.ENABLED True
"""


def parse(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = default_argument_parser(_EXAMPLES)
    parser.prog = "python -m anyangle_detectron2.train_net"
    for split in ("train", "test"):
        parser.add_argument(
            f"--{split}",
            action="append",
            metavar="PATH[::FOLDER]",
            help=f"COCO, VOC or YOLO annotations to {split} on, and any other folder of images; may be repeated",
        )
    parser.add_argument(
        "--calibrate",
        metavar="JSON[::FOLDER]",
        help="upright images to fit the wrapper's router on; the model is then saved as model_routed.pth",
    )
    args = parser.parse_args(argv)
    if not args.config_file:
        parser.error("--config-file is needed: a path, or a shipped config such as mask_rcnn.yaml")
    return args


def run(args: argparse.Namespace) -> Any:
    """One process's work. It returns the scores, if it evaluated."""
    if not PathManager.isfile(args.config_file):
        args.config_file = config_file(args.config_file)
    if is_lazy(args.config_file):
        if args.calibrate:
            raise ValueError("--calibrate needs a YAML config. With a LazyConfig, call anyangle.calibrate.")
        return run_lazy_config(args)
    cfg = _config(args)
    open_run(cfg.OUTPUT_DIR, args)
    if not args.eval_only:
        seed_all_rng(None if cfg.SEED < 0 else cfg.SEED + comm.get_rank())
        trainer = Trainer(cfg)
        trainer.resume_or_load(args.resume)
        _prepare_router(trainer.cfg, trainer.checkpointer.model, args.calibrate)
        default_setup(trainer.cfg, args)
        trainer.train()
        return getattr(trainer, "_last_eval_results", None)

    if not cfg.DATASETS.TEST:
        raise ValueError("DATASETS.TEST is empty. Give --test the path of a file of COCO annotations.")
    cfg = fit_to_datasets(cfg)
    check_images(cfg.DATASETS.TEST)
    model = Trainer.build_model(without_download(cfg))
    load_for_evaluation(model, cfg.OUTPUT_DIR, cfg.MODEL.WEIGHTS, args.resume)
    _prepare_router(cfg, model, args.calibrate)
    results = Trainer.test(cfg, model)
    if comm.is_main_process():
        verify_results(cfg, results)
    return results


def _prepare_router(cfg: CfgNode, model: Any, dataset: str | None) -> None:
    if not isinstance(model, HoldsRouter):
        if dataset:
            raise ValueError("--calibrate needs MODEL.ANYANGLE.WRAPPER.ENABLED True and ROUTE_BY router.")
        return
    if dataset:
        # The test loader would give each process its own share, and so its own router.
        records = DatasetCatalog.get(register_dataset(dataset))
        shown = random.Random(0).sample(records, min(len(records), _CALIBRATION_IMAGES))
        mapper = build_mapper(cfg, is_train=False)
        calibrate(model, ([mapper(record)] for record in shown))
        if comm.is_main_process():
            with PathManager.open(f"{cfg.OUTPUT_DIR}/{ROUTED_WEIGHTS}", "wb") as file:
                torch.save({"model": model.state_dict()}, file)
    elif not has_router(model):
        raise ValueError("The weights hold no router. Pass --calibrate with a data set of upright images.")
    logging.getLogger("detectron2").info("The router %s.", summarise_router(model))


def _config(args: argparse.Namespace) -> CfgNode:
    cfg = add_anyangle_config(get_cfg())
    cfg.MODEL.DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        cfg.merge_from_file(args.config_file)
        initial = cfg.MODEL.ANYANGLE.INITIAL_WEIGHTS  # None in the config of a plain Detectron2 run.
        if is_saved_config(args.config_file) and initial is not None and not args.eval_only:
            cfg.MODEL.WEIGHTS = initial  # A new run repeats it, from the same start.
        cfg.merge_from_list(args.opts)
        checkpoint = latest_checkpoint(cfg.OUTPUT_DIR) if args.resume else ""
        if trained := checkpoint or (cfg.MODEL.WEIGHTS if args.eval_only else ""):
            _take_classes(cfg, os.path.join(os.path.dirname(trained), CONFIG))  # noqa: PTH118, PTH120
            cfg.merge_from_list(args.opts)
            cfg.MODEL.WEIGHTS = trained
    except (KeyError, AssertionError) as error:  # yacs's ways to report an unknown key.
        raise ValueError(error.args[0]) from error
    cfg.DATASETS.TRAIN = () if args.eval_only else tuple(args.train or cfg.DATASETS.TRAIN)
    cfg.DATASETS.TEST = tuple(args.test or cfg.DATASETS.TEST)
    if cfg.TEST.AUG.ENABLED:
        raise ValueError("TEST.AUG would be ignored. Use MODEL.ANYANGLE.WRAPPER, with views such as 'd4+scale:1.5'.")
    return cfg


def _take_classes(cfg: CfgNode, saved_config: str) -> None:
    """From the run whose weights are loaded, whichever config the command was given."""
    if not is_saved_config(saved_config):
        return
    saved = CfgNode.load_yaml_with_base(saved_config)["MODEL"]
    if keys := saved.get("ANYANGLE"):
        cfg.MODEL.ANYANGLE.LABELS.update(keys.get("LABELS", {}))
        cfg.MODEL.ANYANGLE.INITIAL_WEIGHTS = keys["INITIAL_WEIGHTS"]
        for head in ("ROI_HEADS", "RETINANET", "SEM_SEG_HEAD"):
            cfg.MODEL[head].NUM_CLASSES = saved[head]["NUM_CLASSES"]


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    try:
        launch(run, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url, args=(args,))
    except ValueError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
