"""The paths of a run that was trained from a LazyConfig. Its node `anyangle` holds what the run records."""

import copy
from collections.abc import Sequence

from omegaconf import DictConfig, OmegaConf

from anyangle_detectron2._runs import RunPaths, is_in_run, sections_of, usable_device


def is_lazy(config: str) -> bool:
    """A run saves its LazyConfig as YAML."""
    return config.endswith(".py") or {"model", "train"} <= sections_of(config)


def datasets_of(cfg: DictConfig, split: str) -> list[str]:
    names = OmegaConf.select(cfg, f"dataloader.{split}.dataset.names", default=[])
    return [names] if isinstance(names, str) else list(names)


def set_datasets(cfg: DictConfig, split: str, names: Sequence[str]) -> None:
    if list(names) != datasets_of(cfg, split):
        cfg.dataloader[split].dataset.names = names[0] if len(names) == 1 else list(names)


def follow_lazy_folder(cfg: DictConfig, config: str) -> None:
    """If this was read from a run's own config, point it at the place where the run is now."""
    if is_in_run(config):
        _set_paths(cfg, _paths(cfg).found_at(config))
        cfg.train.device = usable_device(cfg.train.device)


def config_to_save(cfg: DictConfig) -> DictConfig:
    cfg = copy.deepcopy(cfg)
    _set_paths(cfg, _paths(cfg).to_save())
    return cfg


def _paths(cfg: DictConfig) -> RunPaths:
    initial = OmegaConf.select(cfg, "anyangle.initial_weights")
    train, test = datasets_of(cfg, "train"), datasets_of(cfg, "test")
    return RunPaths(cfg.train.output_dir, cfg.train.init_checkpoint, initial, train, test)


def _set_paths(cfg: DictConfig, paths: RunPaths) -> None:
    cfg.train.output_dir, cfg.train.init_checkpoint = paths.folder, paths.weights
    OmegaConf.update(cfg, "anyangle.initial_weights", paths.initial_weights)
    set_datasets(cfg, "train", paths.train)
    set_datasets(cfg, "test", paths.test)
