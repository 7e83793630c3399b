"""A table of labels, as a spreadsheet saves it. The column of file names is the one that names the images."""

import csv
import io
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from charset_normalizer import from_bytes

from anyangle.extend import listing
from anyangle_cli._errors import explained
from anyangle_cli._folders import Folder, counted
from anyangle_cli._images import SUFFIXES
from anyangle_cli._reading.scenes import split_slice

type Row = tuple[int, list[str]]
"""Its line, and its cells."""

_LABEL_TITLES = re.compile(r"(label|class|category|target)(e?s)?([ _]?name)?")
_FORMULA = re.compile(r"\s*[=+@-]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
_BLANK = ("", "na", "n/a", "#n/a", "nan", "null", "-")
_SAMPLED_ROWS = 200
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
"""A few labels are too little text to tell more code pages apart."""


def as_text(name: str) -> str:
    """So that a spreadsheet does not run it as a formula."""
    return f"'{name}" if _FORMULA.match(name) and not _NUMBER.fullmatch(name) else name


def _cleaned(cell: str) -> str:
    cell = unicodedata.normalize("NFC", cell).replace("\xa0", " ").strip().strip("\ufeff\u200b\x1a")
    cell = cell[2:-1] if re.fullmatch(r'=".*"', cell) else cell
    return cell[1:] if cell.startswith("'") and not cell.endswith("'") else cell


class _Images:
    """By their paths, or by any ending of those, with or without the extension."""

    def __init__(self, files: Sequence[str]) -> None:
        self.exact = {unicodedata.normalize("NFC", file): file for file in files}
        self.whole: defaultdict[str, set[str]] = defaultdict(set)
        self.endings: defaultdict[str, set[str]] = defaultdict(set)
        for name, file in self.exact.items():
            for spelling in {name, name if split_slice(name)[1] is not None else name.rpartition(".")[0]}:
                parts = spelling.casefold().split("/")
                self.whole["/".join(parts)].add(file)
                for start in range(1, len(parts)):
                    self.endings["/".join(parts[start:])].add(file)

    def named(self, cell: str) -> list[str]:
        if (path := cell.replace("\\", "/")) in self.exact:
            return [self.exact[path]]
        parts = [part for part in path.casefold().split("/") if part not in ("", ".")]
        tails = ["/".join(parts[start:]) for start in range(len(parts))]
        found = next(filter(None, map(self.whole.get, tails)), None) or self.endings.get("/".join(parts))
        return sorted(found or ())


def labelled(folder: Folder, path: Path, column: str | None) -> Folder:
    """The images that the table gives a label, with those labels as their classes."""
    images, problem = _Images(folder.files), f"Cannot read the labels {path}"
    with explained(problem):
        content = path.read_bytes()
        is_workbook = content.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0"))
        if is_workbook or (text := from_bytes(content, cp_isolation=_ENCODINGS).best()) is None:
            raise ValueError("it is no text in a known encoding. Save the sheet as CSV UTF-8.")
        rows, files_at = _rows(str(text), images, folder.root)
        start = next(place for place, (_, cells) in enumerate(rows) if _is_entry(cells[files_at], images))
        header = next((cells for _, cells in reversed(rows[:start]) if sum(map(bool, cells)) > 1), None)
        rows = [row for row in rows[start:] if row[1] != header and not _is_remark(row[1], files_at, images)]
        labels_at = _label_column(header, rows, files_at, column)
        table: dict[str, tuple[str, int]] = {}
        for line, cells in rows:
            found, label = images.named(cells[files_at]), re.sub(r"^(-?\d+)[.,]0+$", r"\1", cells[labels_at])
            if len(found) != 1:
                fate = f"may be {' or '.join(found[:2])}" if found else f"is no image in {folder.root}"
                raise ValueError(f"on line {line}, {cells[files_at]!r} {fate}.")
            if label.casefold() not in _BLANK and (first := table.setdefault(found[0], (label, line)))[0] != label:
                raise ValueError(f"{found[0]} is {first[0]!r} on line {first[1]}, and {label!r} on line {line}.")
        spellings: dict[str, tuple[str, int]] = {}
        for label, line in table.values():
            if (first := spellings.setdefault(" ".join(label.casefold().split()), (label, line)))[0] != label:
                raise ValueError(f"line {first[1]} has {first[0]!r}, and line {line} has {label!r}. Spell them alike.")
        if not table:
            raise ValueError("its column of labels is empty.")
    bare = [file for file in folder.files if file not in table]
    notes = [counted("unlabelled image", bare, folder.root)] if bare else []
    if text.encoding == "cp1252" and (accented := [label for label, _ in table.values() if not label.isascii()]):
        notes.append(f"Read {path} as Western European. If {accented[0]!r} is misspelt, save the sheet as CSV UTF-8.")
    return replace(
        folder,
        files=[file for file in folder.files if file in table],
        table={file: label for file, (label, _) in table.items()},
        passed_over=[*folder.passed_over, *notes],
    )


def _rows(text: str, images: _Images, root: Path) -> tuple[list[Row], int]:
    """Split by the delimiter that leaves the most cells naming images, and the column of those."""
    best: tuple[int, list[Row], int] = 0, [], 0
    for delimiter in ",;\t| ":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        rows = [(reader.line_num, cleaned) for cells in reader if any(cleaned := [*map(_cleaned, cells)])]
        named = [
            (place, cell)
            for _, cells in rows[:_SAMPLED_ROWS]
            if cells[1:]
            for place, cell in enumerate(cells)
            if images.named(cell)
        ]
        # A column of row numbers or labels may match the names of images too, but not with their extension.
        votes = Counter(place for place, cell in {*named} for _ in range(1 + _has_suffix(cell)))
        for place, count in sorted(votes.items()):
            best = (count, rows, place) if count > best[0] else best
    if not best[0]:
        raise ValueError(
            f"it needs a column that names images in {root}, such as {next(iter(images.exact))}, and one of labels."
        )
    width = max(len(cells) for _, cells in best[1])
    return [(line, cells + [""] * (width - len(cells))) for line, cells in best[1]], best[2]


def _has_suffix(cell: str) -> bool:
    return PurePosixPath(split_slice(cell)[0]).suffix.lower() in SUFFIXES


def _is_entry(cell: str, images: _Images) -> bool:
    return _has_suffix(cell) or bool(images.named(cell))


def _is_remark(cells: Sequence[str], files_at: int, images: _Images) -> bool:
    """A comment, a footnote or a row of totals."""
    first = next(filter(None, cells))
    is_total = first.casefold().rstrip(":") in ("total", "totals", "sum", "count")
    return not _is_entry(cells[files_at], images) and (sum(map(bool, cells)) == 1 or first.startswith("#") or is_total)


def _label_column(header: Sequence[str] | None, rows: Sequence[Row], files_at: int, column: str | None) -> int:
    filled = [place for place in range(len(rows[0][1])) if place != files_at and any(row[1][place] for row in rows)]
    if not filled:
        raise ValueError("its column of labels is empty.")
    titles = {place: header[place] if header and header[place] else str(place + 1) for place in filled}
    if column is not None:
        found = [place for place in filled if column.casefold() in (titles[place].casefold(), str(place + 1))]
    else:
        found = [place for place in filled if _LABEL_TITLES.fullmatch(titles[place].casefold())]
        found = found or [place for place in filled if not header or header[place]] or filled
    if len(found) != 1:
        raise ValueError(f"which column holds the labels? Pass --label-column, with one of {listing(titles.values())}.")
    if header and (stray := next((row for row in rows if any(row[1][len(_trimmed(header)) :])), None)):
        raise ValueError(f"line {stray[0]} has more cells than the header. Quote a label that holds the delimiter.")
    return found[0]


def _trimmed(cells: Sequence[str]) -> Sequence[str]:
    return cells[: max(place for place, cell in enumerate(cells) if cell) + 1]
