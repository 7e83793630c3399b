"""Tables in a Markdown page, each between two comments that name it."""

import math
from collections.abc import Sequence
from pathlib import Path

Row = Sequence[str]


def ratio(value: float, at_most: float = math.inf, at_least: float = 0) -> str:
    """Bold marks a missed target."""
    return f"{value:.2f}×" if at_least <= value <= at_most else f"**{value:.2f}×**"


def _marks(name: str) -> tuple[str, str]:
    return f"<!-- {name} -->\n", f"<!-- end of {name} -->\n"


def read_table(page: Path, name: str) -> list[list[str]]:
    start, end = _marks(name)
    lines = page.read_text(encoding="utf-8").partition(start)[2].partition(end)[0].splitlines()
    return [line[2:-2].split(" | ") for line in lines if line.startswith("| ")]


def write_table(page: Path, name: str, rows: Sequence[Row]) -> None:
    """Replace the table of this name, or add it at the end. The first row is the header."""
    start, end = _marks(name)
    text = page.read_text(encoding="utf-8") if page.exists() else ""
    if start not in text:
        text += f"\n## {name}\n\n{start}{end}"
    header, *body = (f"| {' | '.join(row)} |\n" for row in rows)
    table = header + "|---" * len(rows[0]) + "|\n" + "".join(body)
    page.write_text(f"{text.partition(start)[0]}{start}{table}\n{end}{text.partition(end)[2]}", encoding="utf-8")
