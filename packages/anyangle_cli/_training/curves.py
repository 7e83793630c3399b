"""The learning curves."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from anyangle_cli._files import replacing
from anyangle_cli._ownership import CURVES_SIZE


def save_curves(history: Sequence[Mapping[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(CURVES_SIZE[0] / 100, CURVES_SIZE[1] / 100), layout="constrained")
    epochs = [epoch["epoch"] for epoch in history]
    score = {"iou": ("mean IoU, %", 100)} if "iou" in history[0]["train"] else {"top1": ("accuracy, %", 100)}
    charts = {"loss": ("cross entropy", 1), **score}
    for axes, (key, (title, factor)) in zip(figure.subplots(1, 2), charts.items(), strict=True):
        for split in ("train", "validation"):
            if split in history[0]:
                axes.plot(epochs, [factor * epoch[split][key] for epoch in history], marker=".", label=split)
        axes.set(xlabel="epoch", ylabel=title)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        axes.legend()
    with replacing(path) as partial:
        figure.savefig(partial, format="png", dpi=100)
