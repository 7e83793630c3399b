"""Which files in an output folder are ours: those with one of our names, that hold what we write under that name.

The content decides, and no list beside it, so the answer holds for a folder that was copied, renamed or left by a kill.
"""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from PIL import Image

from anyangle_cli._errors import failed_allocation

CONFIG, WEIGHTS, EXPORT = "config.json", "model.safetensors", "model.onnx"
CHECKPOINT, HISTORY, CURVES = "checkpoint.pt", "history.json", "curves.png"
REPORT, AUDIT, PREDICTION = "report.html", "audit.json", "predict.json"
OUR_KEY = "_anyangle"
"""In a model's config. Every host passes over it."""

CURVES_SIZE = (900, 340)
_DEMO_WIDTH, _DEMO_ROW, _DEMO_MARGINS = 1000, 245, 75


def demo_size(photos: int) -> tuple[int, int]:
    return _DEMO_WIDTH, _DEMO_ROW * photos + _DEMO_MARGINS


def is_ours(path: Path) -> bool:
    recognise = _BY_NAME.get(path.name) or _BY_SUFFIX[path.suffix.lower()]
    try:
        return path.is_file() and recognise(path)
    except Exception as error:  # Another program's file can fail a reader in any way.
        if failed_allocation(error):
            raise
        return False


def _is_config(path: Path) -> bool:
    """With pickled weights beside it, it belongs to a model that we did not save and would not remove."""
    keys = json.loads(path.read_bytes()).keys()
    return (OUR_KEY in keys or {"architecture", "pretrained_cfg"} <= keys) and not path.with_name(
        "pytorch_model.bin"
    ).exists()


def _is_checkpoint(path: Path) -> bool:
    state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    return {"run", "model", "optimiser", "progress"} <= state.keys()


def _is_history(path: Path) -> bool:
    return {"epoch", "train", "seconds", "cpu_seconds"} <= json.loads(path.read_bytes())[0].keys()


def _is_audit(path: Path) -> bool:
    return {"data", "models", "recommendation"} <= json.loads(path.read_bytes()).keys()


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return b"<title>Rotation audit of " in file.read(1000)


def _is_export(path: Path) -> bool:
    from onnxscript import ir  # It takes a second to import, and most folders hold no export.

    return {"preprocessing", "label_names"} <= ir.load(path).metadata_props.keys()


def _figure_size(path: Path) -> tuple[int, int]:
    with Image.open(path) as image:
        return image.size if image.info["Software"].startswith("Matplotlib") else (0, 0)


def _is_demo(path: Path) -> bool:
    width, height = _figure_size(path)
    return (width, height) == demo_size(height // _DEMO_ROW)


_BY_NAME: dict[str, Callable[[Path], bool]] = {
    CONFIG: _is_config,
    WEIGHTS: lambda path: _is_config(path.with_name(CONFIG)),
    CHECKPOINT: _is_checkpoint,
    HISTORY: _is_history,
    CURVES: lambda path: _figure_size(path) == CURVES_SIZE,
    AUDIT: _is_audit,
    REPORT: _is_report,
    PREDICTION: lambda path: {"run", "is_complete", "outputs", "files"} <= json.loads(path.read_bytes()).keys(),
}
_BY_SUFFIX: dict[str, Callable[[Path], bool]] = {".onnx": _is_export, ".png": _is_demo}
