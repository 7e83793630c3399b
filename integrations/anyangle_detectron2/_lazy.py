"""Training from a LazyConfig, for which Detectron2 installs no script."""

import argparse
import copy
from typing import Any

from detectron2.config import LazyConfig, instantiate
from detectron2.engine import AMPTrainer, SimpleTrainer, default_setup, default_writers, hooks
from detectron2.engine.defaults import create_ddp_model
from detectron2.evaluation import inference_on_dataset, print_csv_format
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng

from anyangle_detectron2._checkpoints import Checkpointer, load_for_evaluation, open_run
from anyangle_detectron2._convert import check_records_on_load
from anyangle_detectron2._data.coco import register_dataset


def run_lazy_config(args: argparse.Namespace) -> Any:
    cfg = LazyConfig.apply_overrides(LazyConfig.load(args.config_file), args.opts)
    if len(args.test or ()) > 1:
        raise ValueError("A LazyConfig has one evaluator, so it takes one --test.")
    for split, names in (("train", args.train), ("test", args.test)):
        if names:
            cfg.dataloader[split].dataset.names = names[0] if len(names) == 1 else names
        if split == "test" or not args.eval_only:
            given = cfg.dataloader[split].dataset.names
            for name in [given] if isinstance(given, str) else given:
                register_dataset(name)
    open_run(cfg.train.output_dir, args)
    seed_all_rng(None if (seed := cfg.train.get("seed", -1)) < 0 else seed + comm.get_rank())
    model = check_records_on_load(instantiate(cfg.model)).to(cfg.train.device)
    results: dict[str, Any] = {}

    def evaluate() -> dict[str, Any]:
        loader, evaluator = instantiate(cfg.dataloader.test), instantiate(cfg.dataloader.evaluator)
        results.update(inference_on_dataset(model, loader, evaluator))
        print_csv_format(results)
        return results

    if args.eval_only:
        load_for_evaluation(model, cfg.train.output_dir, cfg.train.init_checkpoint, args.resume)
        return evaluate()

    optimizer = copy.deepcopy(cfg.optimizer)  # The saved config holds no model.
    optimizer.params.model = model
    kind = AMPTrainer if cfg.train.amp.enabled else SimpleTrainer
    trainer = kind(create_ddp_model(model, **cfg.train.ddp), instantiate(cfg.dataloader.train), instantiate(optimizer))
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
    default_setup(cfg, args)
    trainer.train(trainer.iter + 1 if is_resuming else 0, cfg.train.max_iter)
    return results
