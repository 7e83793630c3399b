"""Reading the results that are on disk, and printing them as Markdown."""

import json
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any


def read(out: Path, pattern: str) -> list[Any]:
    """The results that match, which is one for each seed."""
    return [json.loads(path.read_text(encoding="utf-8")) for path in sorted(out.glob(f"{pattern}.json"))]


def spread(fractions: Sequence[float], digits: int = 1) -> str:
    """In per cent: the mean, and the standard deviation if there are several."""
    if not fractions:
        return ""
    deviation = f" ± {100 * statistics.stdev(fractions):.{digits}f}" if len(fractions) > 1 else ""
    return f"{100 * statistics.mean(fractions):.{digits}f}{deviation}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |")


def paper_figure(paper: Mapping[str, Sequence[float]], row: str, column: int) -> str:
    return f"{paper[row][column]:.2f}" if row in paper and paper[row][column] else ""


def print_time(out: Path) -> None:
    results = read(out, "**/*")
    seconds = sum((result[-1] if isinstance(result, list) else result)["cpu_seconds"] for result in results)
    print(f"\nTraining and testing took {seconds / 60:.0f} core-minutes.")
