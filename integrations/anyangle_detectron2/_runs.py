"""A run's folder stands alone: its config names its weights, and its paths follow it when it is moved or copied."""

# pathlib would break iopath's prefixes.
# ruff: noqa: PTH100, PTH110, PTH117, PTH118, PTH120

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from detectron2.config import CfgNode
from detectron2.utils.file_io import PathManager

from anyangle_detectron2._data.coco import names_annotations

CONFIG, FINAL_WEIGHTS, ROUTED_WEIGHTS = "config.yaml", "model_final.pth", "model_routed.pth"


def latest_checkpoint(folder: str) -> str:
    """The path of the weights that a run saved last, or an empty string."""
    if PathManager.isfile(tag := os.path.join(folder, "last_checkpoint")):
        with PathManager.open(tag) as file:
            return os.path.join(folder, file.read().strip())
    return final if PathManager.isfile(final := os.path.join(folder, FINAL_WEIGHTS)) else ""


def names_own_checkpoint(cfg: CfgNode) -> bool:
    """Whether `MODEL.WEIGHTS` is what the run in `OUTPUT_DIR` saved last."""
    return _is_latest(cfg.MODEL.WEIGHTS, cfg.OUTPUT_DIR)


def _is_latest(weights: str, folder: str) -> bool:
    return bool(weights) and _absolute(weights) == _absolute(latest_checkpoint(folder))


def sections_of(path: str) -> set[str]:
    """The top-level keys of a YAML file itself. To parse it would run its tags."""
    with PathManager.open(path, "rb") as file:
        return {key.decode() for key in re.findall(rb"^(\w+):", file.read(), re.MULTILINE)}


def is_in_run(config: str) -> bool:
    """Whether this is the config of a run's folder, as against a copy that was taken out of one."""
    folder, name = os.path.split(config)
    has_started = latest_checkpoint(folder) or PathManager.isfile(os.path.join(folder, "metrics.json"))
    return name == CONFIG and bool(has_started) and PathManager.isfile(config)


def is_saved_config(config: str) -> bool:
    return is_in_run(config) and _is_dump(config)


def _is_dump(config: str) -> bool:
    return "GLOBAL" in sections_of(config)  # Detectron2's section for hacks, which nobody writes by hand.


@dataclass(frozen=True)
class RunPaths:
    """The paths in a config, YAML or lazy."""

    folder: str
    weights: str
    initial_weights: str | None
    """What training began with. None in a config that names no trained weights: `weights` is then the beginning."""
    train: Sequence[str]
    test: Sequence[str]

    def to_save(self) -> Self:
        """They hold in any working directory, and name the weights that the run will end with."""
        is_resumed = _is_latest(self.weights, self.folder)
        initial = (self.initial_weights or "") if is_resumed else _absolute(self.weights)
        folder = _absolute(self.folder or ".")
        return self._with(folder, os.path.join(folder, FINAL_WEIGHTS), initial, _absolute)

    def found_at(self, config: str) -> Self:
        """Of a saved config that now lies at this path."""
        folder = os.path.dirname(_absolute(config))

        def follow(path: str) -> str:
            if not path or "://" in path + folder + self.folder:
                return path
            step = os.path.relpath(path, self.folder or ".")
            moved = os.path.normpath(os.path.join(folder, step))
            has_stayed = os.path.isabs(path) and step.startswith(os.pardir) and os.path.exists(path)
            return moved if os.path.exists(moved) and not has_stayed else path

        home, name = os.path.split(self.weights)
        is_own = bool(name) and _absolute(home or ".") in (_absolute(self.folder), folder)
        is_trained = self.initial_weights is not None or (is_own and name.startswith("model_"))
        if not is_trained or not name or (is_own and name == FINAL_WEIGHTS):
            # Before the first checkpoint, a missing file is an error, where no name would give random weights.
            weights = latest_checkpoint(folder) or os.path.join(folder, FINAL_WEIGHTS)
        else:
            weights = os.path.join(folder, name) if is_own else self.weights
        return self._with(folder, weights, follow((self.initial_weights or "") if is_trained else self.weights), follow)

    def _with(self, folder: str, weights: str, initial_weights: str, move: Callable[[str], str]) -> Self:
        def moved(dataset: str) -> str:
            parts = [move(part) for part in dataset.split("::")]
            return "::".join(parts) if names_annotations(parts[0]) else dataset  # Else it is a registered name.

        return type(self)(folder, weights, initial_weights, [*map(moved, self.train)], [*map(moved, self.test)])


def _absolute(path: str) -> str:
    return os.path.abspath(path) if path and "://" not in path else path


def usable_device(saved: str) -> str:
    return "cpu" if saved.startswith("cuda") and not torch.cuda.is_available() else saved


def _paths(cfg: dict[str, Any]) -> RunPaths:
    model, sets = cfg["MODEL"], cfg["DATASETS"]
    initial = model.get("ANYANGLE", {}).get("INITIAL_WEIGHTS")
    return RunPaths(cfg["OUTPUT_DIR"], model["WEIGHTS"], initial, sets["TRAIN"], sets["TEST"])


def _set_paths(cfg: dict[str, Any], paths: RunPaths) -> None:
    cfg["OUTPUT_DIR"], cfg["MODEL"]["WEIGHTS"] = paths.folder, paths.weights
    if "ANYANGLE" in cfg["MODEL"]:
        cfg["MODEL"]["ANYANGLE"]["INITIAL_WEIGHTS"] = paths.initial_weights
    cfg["DATASETS"].update(TRAIN=tuple(paths.train), TEST=tuple(paths.test))


def follow_folder(loaded: dict[str, Any], config: str) -> None:
    """If these keys were read from a run's own config, point them at the place where the run is now."""
    if "ANYANGLE" in loaded.get("MODEL", ()) and is_saved_config(config):
        _set_paths(loaded, _paths(loaded).found_at(config))
        loaded["MODEL"]["DEVICE"] = usable_device(loaded["MODEL"]["DEVICE"])


def save_config(cfg: CfgNode) -> None:
    """Write the run's config, though never over one that was written by hand."""
    path = os.path.join(cfg.OUTPUT_DIR, CONFIG)
    if PathManager.isfile(path) and not _is_dump(path):
        return
    cfg = cfg.clone()
    _set_paths(cfg, _paths(cfg).to_save())
    if "ANYANGLE" not in cfg.MODEL:  # It is then read without this package.
        cfg.SOLVER["WARMUP_ITERS"] = cfg.SOLVER.WARMUP_ITERS
    text = cfg.dump()
    with PathManager.open(path, "w") as file:
        file.write(text)
