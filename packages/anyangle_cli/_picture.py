"""The demo's picture: each photo at its four turns, with each model's answer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from PIL import Image

from anyangle_cli._ownership import demo_size

TURNS = (0, 90, 180, 270)
_SAME, _CHANGED = "#14532d", "#b91c1c"


class Answer(NamedTuple):
    label: str
    confidence: float

    def __str__(self) -> str:
        return f"{self.label} {self.confidence:.0%}"


class Comparison(NamedTuple):
    title: str
    photo: Image.Image
    answers: Mapping[str, Sequence[Answer]]
    """For each model, one for each turn."""


def save_picture(comparisons: Sequence[Comparison], path: Path) -> None:
    width, height = (pixels / 100 for pixels in demo_size(len(comparisons)))
    figure = Figure(figsize=(width, height))
    figure.suptitle(
        "Label and confidence at each quarter turn. Red: the label differs from the upright one.", y=1 - 0.12 / height
    )
    margins = {"left": 0.15, "right": 0.99, "top": 1 - 0.7 / height, "bottom": 0.6 / height, "hspace": 0.34}
    grid = figure.subplots(len(comparisons), len(TURNS), squeeze=False, gridspec_kw=margins)
    for axes, turn in zip(grid[0], TURNS, strict=True):
        axes.set_title(f"{turn}°")
    for row, comparison in zip(grid, comparisons, strict=True):
        title = comparison.title if len(comparison.title) <= 24 else comparison.title[:23] + "…"
        row[0].set_ylabel(title, parse_math=False)
        for axes, turn in zip(row, TURNS, strict=True):
            axes.imshow(comparison.photo.rotate(turn))
            axes.set(xticks=[], yticks=[])
        for line, (model, answers) in enumerate(comparison.answers.items()):
            below = -0.11 * (line + 1)
            row[0].text(-0.12, below, model, transform=row[0].transAxes, ha="right", weight="bold")
            for axes, answer in zip(row, answers, strict=True):
                colour = _SAME if answer.label == answers[0].label else _CHANGED
                axes.text(0.5, below, str(answer), transform=axes.transAxes, ha="center", color=colour)
    figure.savefig(path, format="png", dpi=100)
