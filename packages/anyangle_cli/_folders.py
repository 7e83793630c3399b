"""Finding the images in a folder, and their classes."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from anyangle_cli._errors import CommandError
from anyangle_cli._images import SUFFIXES
from anyangle_cli._reading.rasters import slice_names
from anyangle_cli._reading.scenes import Stack

# What systems and tools leave in folders. It never is the user's data, so nothing is said of it.
_CLUTTER = {
    *("__MACOSX", ".DS_Store", ".Spotlight-V100", ".Trashes", ".fseventsd"),
    *("$RECYCLE.BIN", "System Volume Information", "Thumbs.db", "desktop.ini"),
    *("@eaDir", "__pycache__", ".git", ".gitattributes", ".gitignore", ".gitkeep", ".ipynb_checkpoints"),
}
_SPLITS = {"val", "valid", "validation", "test"}
_IMAGE, _TOP_FOLDER, _BROKEN_LINK = "image", "folder at the top", "broken link"


@dataclass(frozen=True)
class Folder:
    root: Path
    files: list[str]
    """Relative to the root, with forward slashes, in sorted order."""
    passed_over: Sequence[str] = ()
    """Sentences for the user, on whatever else the folder holds."""
    table: Mapping[str, str] | None = None
    """Each file's class, if folders do not give it."""

    def class_of(self, file: str) -> str | None:
        """The folder at the top that holds it. macOS stores accents apart from their letters."""
        if self.table is not None:
            return self.table.get(file)
        top, slash, _ = file.partition("/")
        return unicodedata.normalize("NFC", top) if slash else None

    def classes(self) -> list[str]:
        """Sorted. There are none if all images lie at the top."""
        found = {self.class_of(file): file for file in self.files}
        if None in found and len(found) > 1:
            raise CommandError(f"{self.root / found[None]} lies beside the class folders. Move it into one, or away.")
        classes = sorted(name for name in found if name is not None)
        lowered = {name.lower() for name in classes}
        if self.table is None and lowered & {"train", "training"} and lowered <= {"train", "training", *_SPLITS}:
            raise CommandError(f"{self.root} holds splits, not classes. Name one, such as {self.root / classes[-1]}.")
        return classes

    def labels(self, indices: Mapping[str, int]) -> list[int]:
        return [indices[self.class_of(file) or ""] for file in self.files]

    def at_most(self, count: int | None) -> "Folder":
        """That many images, evenly spaced, so that each class keeps its share."""
        total = len(self.files)
        if count is None or count >= total:
            return self
        files = sorted(self.files, key=lambda file: self.class_of(file) or "") if self.table else self.files
        return replace(self, files=[files[place * total // count] for place in range(count)])


def scan(root: Path, stack: Stack | None = None) -> Folder:
    if not root.is_dir():
        raise CommandError(f"{root} is not a folder.")
    found: defaultdict[str, list[str]] = defaultdict(list)
    for kind, path in sorted(_walk(root, "", frozenset())):
        found[kind].append(path)
    files, folders = found.pop(_IMAGE, []), found.pop(_TOP_FOLDER, [])
    filled = {file.partition("/")[0] for file in files}
    passed_over = [
        *(f"Passed over the folder {root / name}: its name starts with a dot." for name in folders if name[0] == "."),
        *(
            f"Passed over the folder {root / name}: it holds no image that can be read."
            for name in folders
            if name[0] != "." and name not in filled
        ),
        *(f"Passed over {root / path}: it is a link that leads nowhere." for path in found.pop(_BROKEN_LINK, [])),
        *(counted(kind, paths, root) for kind, paths in found.items()),
    ]
    if not files:
        raise CommandError(" ".join([f"{root} holds no images.", *passed_over]))
    return Folder(root, _with_slices(root, files, stack), passed_over)


def scan_file_or_folder(path: Path, stack: Stack | None) -> Folder:
    if not path.exists():
        raise CommandError(f"{path} does not exist.")
    return scan(path, stack) if path.is_dir() else Folder(path.parent, _with_slices(path.parent, [path.name], stack))


def _with_slices(root: Path, files: list[str], stack: Stack | None) -> list[str]:
    return [name for file in files for name in slice_names(root, file)] if stack == "slices" else files


def _walk(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[tuple[str, str]]:
    """The kind and the relative path of each entry."""
    if (real := folder.resolve()) in above:  # A link that leads back up.
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name in _CLUTTER or entry.name.startswith("._"):
                continue
            path, is_hidden, suffix = (
                prefix + entry.name,
                entry.name[0] == ".",
                PurePosixPath(entry.name).suffix.lower(),
            )
            if entry.is_dir():
                if not prefix:
                    yield _TOP_FOLDER, path
                elif is_hidden:
                    yield "hidden folder", path
                if not is_hidden:
                    yield from _walk(folder / entry.name, f"{path}/", above | {real})
            elif is_hidden:
                yield "hidden file", path
            elif suffix in SUFFIXES:
                yield _IMAGE, path
            elif not prefix and entry.is_symlink() and not entry.is_file():  # A class on a drive that is not mounted.
                yield _BROKEN_LINK, path
            else:
                yield f"{suffix or 'extensionless'} file", path


def counted(kind: str, paths: Sequence[str], root: Path) -> str:
    if len(paths) == 1:
        return f"Passed over 1 {kind}, {root / paths[0]}."
    return f"Passed over {len(paths)} {kind}s, such as {root / paths[0]}."
