"""Tables in a Markdown page, each between two comments that name it."""

import math
from collections.abc import Sequence
from pathlib import Path

Row = Sequence[str]


def ratio(value: float, at_most: float = math.inf, at_least: float = 0) -> str:
    """Bold marks a missed target."""
    return f"{value:.2f}×" if at_least <= value <= at_most else f"**{value:.2f}×**"


def write_table(page: Path, name: str, rows: Sequence[Row]) -> None:
    """Replace the table of this name, or add it at the end. The first row is the header."""
    start, end = f"<!-- {name} -->\n", f"<!-- end of {name} -->\n"
    text = page.read_text(encoding="utf-8") if page.exists() else ""
    if start not in text:
        text += f"\n## {name}\n\n{start}{end}"
    header, *body = (f"| {' | '.join(row)} |\n" for row in rows)
    table = header + "|---" * len(rows[0]) + "|\n" + "".join(body)
    page.write_text(f"{text.partition(start)[0]}{start}{table}\n{end}{text.partition(end)[2]}", encoding="utf-8")
