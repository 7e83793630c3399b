"""Short digests of a run's inputs, by which a checkpoint tells whether they have changed."""

import hashlib
import itertools
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from anyangle_cli._examples import FileExamples
from anyangle_cli._progress import shown

_READ_AT_ONCE = 256


def digest(values: Iterable[object]) -> str:
    total = hashlib.sha256()
    for value in values:
        total.update(ascii(value).encode())
    return total.hexdigest()[:12]


def listing_digest(examples: FileExamples) -> str:
    """Changes if an image is added, removed, renamed or relabelled, or its file changes in size."""
    pairs = zip(examples.files, examples.labels or (), strict=True)
    return digest((file, label, (examples.root / file).stat().st_size) for file, label in pairs)


def content_digest(root: Path, files: Sequence[str]) -> str:
    """Changes with any byte. Names and sizes can stay the same when two class folders swap, and dates when copied."""

    def of_file(file: str) -> bytes:
        with (root / file).open("rb") as opened:
            return hashlib.file_digest(opened, "sha256").digest()

    with ThreadPoolExecutor() as pool:
        groups = shown(list(itertools.batched(files, _READ_AT_ONCE)), "reading files")
        return digest(each for group in groups for each in pool.map(of_file, group))
