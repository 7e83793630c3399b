"""Rotation-proof detection and segmentation in Detectron2. Importing it registers the backbones."""

try:
    import detectron2  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "anyangle_detectron2 needs Detectron2, which is not on PyPI. Install it with "
        "`conda install -c conda-forge detectron2`, or build it from its source.",
        name=error.name,
    ) from error

from anyangle_detectron2 import _backbones, _hooks  # noqa: F401
from anyangle_detectron2._config import add_anyangle_config, config_file
from anyangle_detectron2._convert import convert_detector
from anyangle_detectron2._data.coco import register_dataset
from anyangle_detectron2._data.mapper import RotationMapper
from anyangle_detectron2._data.rotation import RandomTurn
from anyangle_detectron2._engine import Trainer
from anyangle_detectron2._solver import warmup_length
from anyangle_detectron2._timm import timm_backbone
from anyangle_detectron2._trained import load_run
from anyangle_detectron2._wrapper import unwrap_detector, wrap_detector

__all__ = [
    "RandomTurn",
    "RotationMapper",
    "Trainer",
    "add_anyangle_config",
    "config_file",
    "convert_detector",
    "load_run",
    "register_dataset",
    "timm_backbone",
    "unwrap_detector",
    "warmup_length",
    "wrap_detector",
]
