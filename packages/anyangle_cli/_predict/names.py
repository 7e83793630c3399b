"""The name of each input's mask. No two share one, even on a file system that ignores case."""

import itertools
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePosixPath

from anyangle_cli._reading.scenes import split_slice

UNCERTAINTY = ".uncertainty"
SUFFIXES = (".png", ".tif")


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def output_stems(files: Sequence[str]) -> dict[str, str]:
    """Each file's path without its extension. Of `a.jpg` and `a.png`, each keeps it."""

    def short(file: str) -> str:
        name = split_slice(file)[0]
        return name.removesuffix(PurePosixPath(name).suffix) + file.removeprefix(name)

    counts = Counter(_folded(short(file)) for file in files)
    folders = {_folded(str(folder)) for file in files for folder in PurePosixPath(file).parents}
    taken = {folder.removesuffix(suffix) for folder in folders for suffix in SUFFIXES if folder.endswith(suffix)}
    stems = {}
    for file in files:
        first = short(file) if counts[_folded(short(file))] == 1 else file
        choices = itertools.chain([first], (f"{file} ({number})" for number in itertools.count(2)))
        stems[file] = next(stem for stem in choices if taken.isdisjoint((_folded(stem), _folded(stem + UNCERTAINTY))))
        taken |= {_folded(stems[file]), _folded(stems[file] + UNCERTAINTY)}
    return stems
