"""Writing results: never over an earlier one unasked, and so that a kill leaves the old file or the new one."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from anyangle_cli._errors import CommandError


def check_writable(paths: Iterable[Path], overwrite: bool) -> None:
    """Before the work, so that none of it is lost."""
    for path in paths:
        if path.is_dir():
            raise CommandError(f"{path} is a folder. Choose another --out.")
        if path.exists() and not overwrite:
            raise CommandError(f"{path} exists already. Choose another --out, or pass --overwrite.")
        nearest = next(above for above in path.absolute().parents if above.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise CommandError(f"Cannot write {path}: {nearest} is no folder that can be written to.")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write, which takes the place of `path` once the block has ended without an error."""
    partial = path.with_name(f".{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, data: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(data, indent=1), encoding="utf-8")
