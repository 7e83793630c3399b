"""What decides the weights that a run ends with, besides the model and the data."""

from dataclasses import dataclass
from typing import Literal

Transform = Literal["none", "A", "B", "C"]
Precision = Literal["fp32", "bf16", "fp16"]

ENSEMBLE_SHARE = 0.25
"""The command's default, where the images are turned anyway. docs/results.md compares it with 1."""


@dataclass(frozen=True)
class Settings:
    """The defaults fine-tune a pretrained model on a few hundred images."""

    epochs: int = 20
    batch_size: int = 32
    """Over all processes together."""
    optimiser: str = "adamw"
    lr: float = 1e-3
    final_lr: float = 0.0
    warmup: float = 0.1
    """The fraction of the steps over which the rate rises, before its cosine decay."""
    weight_decay: float = 0.01
    label_smoothing: float = 0.1
    transform: Transform = "B"
    seed: int = 0
    ensemble_share: float = 1.0
    """The last part of the run, in which an `FME` runs all its views. Before it, it runs one."""
