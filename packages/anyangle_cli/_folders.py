"""Finding the images in a folder, and their classes."""

import os
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from anyangle_cli._errors import CommandError

_NOT_PICTURES = {".bin", ".bufr", ".eps", ".grib", ".h5", ".hdf", ".mpeg", ".mpg", ".ps"}
# Pillow cannot read the last ones, and passing over them in silence would lose a phone's or a camera's photos.
_SUFFIXES = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN} - _NOT_PICTURES | {
    ".heic",
    ".heif",
    ".jxl",
}
_CLUTTER = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}
_SPLITS = {"val", "valid", "validation", "test"}


@dataclass(frozen=True)
class Folder:
    root: Path
    files: list[str]
    """Relative to the root, with forward slashes, in sorted order."""

    def class_of(self, file: str) -> str | None:
        """The folder at the top that holds it. macOS stores accents apart from their letters."""
        top, slash, _ = file.partition("/")
        return unicodedata.normalize("NFC", top) if slash else None

    def classes(self) -> list[str]:
        """Sorted. There are none if all images lie at the top."""
        found = {self.class_of(file): file for file in self.files}
        if None in found and len(found) > 1:
            raise CommandError(f"{self.root / found[None]} lies beside the class folders. Move it into one, or away.")
        classes = sorted(name for name in found if name is not None)
        lowered = {name.lower() for name in classes}
        if lowered & {"train", "training"} and lowered <= {"train", "training", *_SPLITS}:
            raise CommandError(f"{self.root} holds splits, not classes. Name one, such as {self.root / classes[-1]}.")
        return classes

    def labels(self, indices: Mapping[str, int]) -> list[int]:
        return [indices[self.class_of(file) or ""] for file in self.files]

    def at_most(self, count: int | None) -> "Folder":
        """That many images, evenly spaced, so that each class keeps its share."""
        total = len(self.files)
        if count is None or count >= total:
            return self
        return Folder(self.root, [self.files[place * total // count] for place in range(count)])


def scan(root: Path) -> Folder:
    if not root.is_dir():
        raise CommandError(f"{root} is not a folder.")
    if not (files := sorted(_images_in(root, "", frozenset()))):
        raise CommandError(f"{root} holds no images.")
    return Folder(root, files)


def _images_in(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
    if (real := folder.resolve()) in above:  # A link that leads back up.
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _CLUTTER:
                continue
            if entry.is_dir():
                yield from _images_in(folder / entry.name, f"{prefix}{entry.name}/", above | {real})
            elif Path(entry.name).suffix.lower() in _SUFFIXES:
                yield prefix + entry.name
