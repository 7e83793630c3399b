"""Training from a LazyConfig, for which Detectron2 installs no script."""

import argparse
import copy
import os
from collections.abc import Iterator
from typing import Any

from detectron2.config import LazyConfig, instantiate
from detectron2.data import MetadataCatalog
from detectron2.engine import AMPTrainer, SimpleTrainer, default_setup, default_writers, hooks
from detectron2.engine.defaults import create_ddp_model
from detectron2.evaluation import COCOEvaluator, RotatedCOCOEvaluator, inference_on_dataset, print_csv_format
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng
from detectron2.utils.registry import locate
from omegaconf import DictConfig, ListConfig, OmegaConf
from torch import nn

from anyangle_detectron2._checkpoints import Checkpointer, load_for_evaluation, open_run
from anyangle_detectron2._convert import check_records_on_load
from anyangle_detectron2._data.checks import Needs, check_annotations
from anyangle_detectron2._data.images import check_images
from anyangle_detectron2._data.labels import settle_labels
from anyangle_detectron2._data.mapper import RotationMapper
from anyangle_detectron2._data.object_scores import COCO_DETECTION_LIMIT, BoxEvaluator, RotatedBoxEvaluator
from anyangle_detectron2._lazy_runs import config_to_save, datasets_of, follow_lazy_folder, is_lazy, set_datasets
from anyangle_detectron2._runs import CONFIG, is_in_run, latest_checkpoint
from anyangle_detectron2._solver import make_resumable
from anyangle_detectron2._timm import timm_backbone

_EVALUATORS = {COCOEvaluator: BoxEvaluator, RotatedCOCOEvaluator: RotatedBoxEvaluator}


def run_lazy_config(args: argparse.Namespace) -> Any:
    cfg = _config(args)
    open_run(cfg.train.output_dir, args)
    checkpoint = latest_checkpoint(cfg.train.output_dir) if args.resume else ""
    trained = checkpoint or (cfg.train.init_checkpoint if args.eval_only else "")
    cfg.anyangle = (_record_beside(trained) or cfg.get("anyangle", {})) if trained else {}
    cfg.train.init_checkpoint = trained or cfg.train.init_checkpoint
    _fit_to_datasets(cfg, args.eval_only)
    seed_all_rng(None if (seed := cfg.train.get("seed", -1)) < 0 else seed + comm.get_rank())
    model = check_records_on_load(instantiate(lazy_without_download(cfg).model if trained else cfg.model))
    model.to(cfg.train.device)
    results: dict[str, Any] = {}

    def evaluate() -> dict[str, Any]:
        loader, evaluator = instantiate(cfg.dataloader.test), _evaluator(cfg, model)
        results.update(inference_on_dataset(model, loader, evaluator))
        print_csv_format(results)
        return results

    if args.eval_only:
        load_for_evaluation(model, cfg.train.output_dir, cfg.train.init_checkpoint, args.resume)
        return evaluate()

    optimizer = _optimizer(cfg, model)
    kind = AMPTrainer if cfg.train.amp.enabled else SimpleTrainer
    trainer = kind(create_ddp_model(model, **cfg.train.ddp), instantiate(cfg.dataloader.train), optimizer)
    checkpointer = Checkpointer(model, cfg.train.output_dir, trainer=trainer)
    is_main, writers = comm.is_main_process(), default_writers(cfg.train.output_dir, cfg.train.max_iter)
    trainer.register_hooks(
        [
            hooks.IterationTimer(),
            hooks.LRScheduler(scheduler=instantiate(cfg.lr_multiplier)),
            hooks.PeriodicCheckpointer(checkpointer, **cfg.train.checkpointer) if is_main else None,
            hooks.EvalHook(cfg.train.eval_period, evaluate),
            hooks.PeriodicWriter(writers, cfg.train.log_period) if is_main else None,
        ]
    )
    checkpointer.needs_all_weights = is_resuming = args.resume and checkpointer.has_checkpoint()
    trainer.max_iter = cfg.train.max_iter  # The schedule is built on loading.
    checkpointer.resume_or_load(cfg.train.init_checkpoint, resume=args.resume)
    default_setup(config_to_save(cfg), args)
    trainer.train(trainer.iter + 1 if is_resuming else 0, cfg.train.max_iter)
    return results


def _config(args: argparse.Namespace) -> DictConfig:
    cfg = LazyConfig.load(args.config_file)
    if is_in_run(args.config_file):
        if "anyangle" not in cfg:  # Loading follows only the runs that it can tell for ours.
            follow_lazy_folder(cfg, args.config_file)
        if not args.eval_only:  # A new run repeats it, from the same start.
            cfg.train.init_checkpoint = cfg.anyangle.initial_weights
    cfg = LazyConfig.apply_overrides(cfg, args.opts)
    if len(args.test or ()) > 1:
        raise ValueError("A LazyConfig has one evaluator, so it takes one --test.")
    for split, names in (("train", args.train), ("test", args.test)):
        if names:
            set_datasets(cfg, split, names)
    return cfg


def _record_beside(weights: str) -> Any:
    """What the run that saved these weights has recorded, whichever config the command was given."""
    saved = os.path.join(os.path.dirname(weights), CONFIG)  # noqa: PTH118, PTH120
    return LazyConfig.load(saved).get("anyangle", {}) if is_in_run(saved) and is_lazy(saved) else {}


def _fit_to_datasets(cfg: DictConfig, only_evaluates: bool) -> None:
    train, test = [] if only_evaluates else datasets_of(cfg, "train"), datasets_of(cfg, "test")
    counts = [call.num_classes for call in _calls(cfg.model) if isinstance(call.get("num_classes"), int)]
    labels = settle_labels([*train, *test], cfg.anyangle.get("labels", {}), counts)
    if counts and max(counts) < len(labels["thing_classes"]):
        raise ValueError(f"The model's num_classes is {max(counts)}, and the data has {len(labels['thing_classes'])}.")
    cfg.anyangle.labels = labels
    mapper = OmegaConf.select(cfg, "dataloader.train.mapper")
    if isinstance(mapper, DictConfig) and _target(mapper) is RotationMapper:
        needs = Needs(**{key: mapper[key] for key in ("masks", "semantic", "rotated_boxes") if key in mapper})
    else:  # Another mapper may read other files and fields, so only the sets given by path are checked.
        needs = Needs(rotated_boxes=True)
        train, test = ([name for name in sets if MetadataCatalog.get(name).get("categories")] for sets in (train, test))
    check_annotations(train, test, needs)
    check_images([*train, *test])


def _calls(node: Any) -> Iterator[DictConfig]:
    if isinstance(node, DictConfig) and "_target_" in node:
        yield node
    if isinstance(node, DictConfig | ListConfig):
        for child in node.values() if isinstance(node, DictConfig) else node:
            yield from _calls(child)


def _target(call: DictConfig) -> Any:
    return locate(call._target_) if isinstance(call._target_, str) else call._target_


def lazy_without_download(cfg: DictConfig) -> DictConfig:
    cfg = copy.deepcopy(cfg)
    for call in _calls(cfg.model):
        if _target(call) is timm_backbone:
            call.pretrained = False
    return cfg


def _evaluator(cfg: DictConfig, model: nn.Module) -> Any:
    evaluators = copy.deepcopy(cfg).dataloader.evaluator
    keys = ("test_topk_per_image", "max_detections_per_image")
    limit = max(COCO_DETECTION_LIMIT, *(getattr(module, key, 0) for module in model.modules() for key in keys))
    for call in _calls(evaluators):
        if own := _EVALUATORS.get(_target(call)):
            call._target_, call.max_dets_per_image = own, call.get("max_dets_per_image") or limit
    return instantiate(evaluators)


def _optimizer(cfg: DictConfig, model: nn.Module) -> Any:
    call = copy.deepcopy(cfg).optimizer  # The saved config holds no model.
    call.params.model = model
    optimizer = instantiate(call)
    for settings in (optimizer.defaults, *optimizer.param_groups):
        # A checkpoint that held OmegaConf's lists, such as Adam's betas, would load only by running pickled code.
        settings.update({key: tuple(value) for key, value in settings.items() if isinstance(value, ListConfig)})
    make_resumable(optimizer, model)
    return optimizer
