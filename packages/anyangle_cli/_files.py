"""Writing files so that a failure or a kill leaves the old ones or the new ones, and never a mixture."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write, which takes the place of `path` once the block has ended without an error."""
    partial = path.with_name(f".{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield partial
        _flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, data: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(data, indent=1), encoding="utf-8")


@dataclass(frozen=True)
class Swap:
    """Replaces several files of a folder together.

    The new files are written in a hidden folder. The old ones move into it, and the new ones out. Until the last has
    moved, a journal names them all, so that `clear` can move them back, in this process or in a later one.
    """

    folder: Path
    names: Sequence[str]
    """Of the new files. The first leaves first and arrives last, so whoever finds it finds the rest too."""

    @property
    def _stage(self) -> Path:
        return self.folder / f".{self.names[0]}.saving"

    @property
    def _journal(self) -> Path:
        return self._stage / "journal.json"

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """The folder in which to write the new files, before `commit`."""
        made = [folder for folder in (self.folder, *self.folder.parents) if not folder.exists()]
        try:
            for part in ("new", "old"):
                (self._stage / part).mkdir(parents=True, exist_ok=True)
            yield self._stage / "new"
        finally:
            self.clear()
            with contextlib.suppress(OSError):  # Only a failure leaves them empty.
                for folder in made:
                    folder.rmdir()

    def commit(self, old: Sequence[str]) -> None:
        """Put the new files in place, and delete those that `old` names."""
        for name in self.names:
            _flush(self._stage / "new" / name)
        if len(self.names) == 1 and set(old) <= set(self.names):  # One step, so the file is never absent.
            (self._stage / "new" / self.names[0]).replace(self.folder / self.names[0])
            return
        write_json(self._journal, {"old": list(old), "new": list(self.names)})
        for source, target in self._moves():
            source.rename(target)
        self._journal.unlink()

    def clear(self) -> None:
        """Undo a commit that did not finish, and delete the hidden folder."""
        if self._journal.exists():
            for source, target in reversed(self._moves()):
                if os.path.lexists(target) and not os.path.lexists(source):
                    target.rename(source)
            self._journal.unlink()
        shutil.rmtree(self._stage, ignore_errors=True)

    def _moves(self) -> list[tuple[Path, Path]]:
        names = {
            part: [Path(name).name for name in each] for part, each in json.loads(self._journal.read_bytes()).items()
        }
        return [
            *((self.folder / name, self._stage / "old" / name) for name in names["old"]),
            *((self._stage / "new" / name, self.folder / name) for name in reversed(names["new"])),
        ]


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())
