"""A run's files: its folder, and checkpoints that load whole and run no pickled code."""

import argparse
import pickle
from typing import Any

from detectron2.checkpoint import DetectionCheckpointer
from detectron2.utils import comm
from detectron2.utils.file_io import PathManager
from detectron2.utils.logger import setup_logger
from torch import nn

from anyangle.extend import listing, matches
from anyangle_detectron2._runs import latest_checkpoint

_ARRAY_PARTS = (
    "collections.OrderedDict",
    "_codecs.encode",
    "numpy.dtype",
    "numpy.ndarray",
    "numpy.*core.multiarray._reconstruct",
    "numpy.*core.multiarray.scalar",
    "numpy.*core.numeric._frombuffer",
)


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not matches(f"{module}.{name}", _ARRAY_PARTS):
            raise ValueError(f"The checkpoint would run {module}.{name} on loading. Save its arrays alone.")
        return super().find_class(module, name)


class Checkpointer(DetectionCheckpointer):  # type: ignore[misc]
    """With `needs_all_weights`, a weight that the file lacks is an error, where Detectron2 only logs it."""

    needs_all_weights = False

    def has_checkpoint(self) -> bool:
        return bool(self.get_checkpoint_file())

    def get_checkpoint_file(self) -> str:
        return latest_checkpoint(self.save_dir)

    def load(self, path: str, *args: Any, **kwargs: Any) -> Any:
        if path and not PathManager.isfile(PathManager.get_local_path(path)):
            raise ValueError(f"The checkpoint {path} does not exist.")
        try:
            return super().load(path, *args, **kwargs)
        except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise ValueError(f"Cannot load {path}. {error}") from error

    def _load_file(self, filename: str) -> Any:
        if filename.endswith(".pkl"):
            with PathManager.open(filename, "rb") as file:
                _ArraysOnly(file, encoding="latin1").load()
        return super()._load_file(filename)

    def _load_model(self, checkpoint: Any) -> Any:
        found = super()._load_model(checkpoint)
        if self.needs_all_weights and (missing := [key for key in found.missing_keys if "num_batches" not in key]):
            raise ValueError(
                f"The checkpoint does not fit the config: it lacks, in the model's shape, {listing(missing)}."
            )
        return found


def open_run(folder: str, args: argparse.Namespace) -> None:
    """Start the logs. `default_setup` comes later: it replaces the saved config, which a refused run must not."""
    if not (args.resume or args.eval_only) and latest_checkpoint(folder):
        raise ValueError(f"{folder} holds an earlier run. Pass --resume to go on with it, or choose another folder.")
    setup_logger(folder, distributed_rank=comm.get_rank(), name="fvcore")
    setup_logger(folder, distributed_rank=comm.get_rank())


def load_for_evaluation(model: nn.Module, folder: str, weights: str, resume: bool) -> None:
    checkpointer = Checkpointer(model, folder)
    checkpointer.needs_all_weights = True
    if not weights and not (resume and checkpointer.has_checkpoint()):
        raise ValueError("There are no weights to evaluate. Name a checkpoint, or pass --resume for the run's last.")
    checkpointer.resume_or_load(weights, resume=resume)
