"""A small sheet of the first look: a few inputs with their answers."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from anyangle_cli._errors import printable
from anyangle_cli._predict.base import Predictor
from anyangle_cli._predict.results import Entry

PREVIEWS = "previews.jpg"
_MOST, _IN_A_ROW, _LONGEST_CAPTION = 12, 4, 36


def save_previews(predictor: Predictor, entries: Sequence[Entry], path: Path) -> None:
    count = min(len(entries), _MOST)
    columns, rows = min(count, _IN_A_ROW), math.ceil(count / _IN_A_ROW)
    figure = Figure(figsize=(3.2 * columns, 3.4 * rows), layout="constrained")
    for place in range(count):
        entry = entries[place * len(entries) // count]
        picture, caption = predictor.preview(entry)
        axes = figure.add_subplot(rows, columns, place + 1)
        axes.imshow(picture)
        axes.set_axis_off()
        lines = [printable(entry["file"])[-_LONGEST_CAPTION:], printable(caption)[:_LONGEST_CAPTION]]
        axes.set_title("\n".join(filter(None, lines)), fontsize=9, parse_math=False)
    with warnings.catch_warnings(action="ignore"):  # About letters that the font lacks.
        figure.savefig(path, format="jpeg", dpi=100)
