"""Holding out a part of a folder for validation."""

import hashlib
import unicodedata
from collections import defaultdict
from dataclasses import replace

from anyangle_cli._folders import Folder


def hold_out(folder: Folder, fraction: float) -> tuple[Folder, Folder]:
    """The rest, and that fraction of each class. Names decide, so every seed and model gets the same split."""
    by_class = defaultdict(list)
    for file in folder.files:
        by_class[folder.class_of(file)].append(file)
    held_out: set[str] = set()
    for files in by_class.values():
        held_out.update(sorted(files, key=_digest)[: min(round(fraction * len(files)), len(files) - 1)])
    rest = [file for file in folder.files if file not in held_out]
    return replace(folder, files=rest), replace(folder, files=sorted(held_out))


def _digest(file: str) -> bytes:
    return hashlib.sha256(ascii(unicodedata.normalize("NFC", file)).encode()).digest()
