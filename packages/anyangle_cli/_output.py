"""The one rule by which every command treats what it finds at `--out`.

A result of ours is replaced only with `--overwrite`, and then whole: what described it goes with it. A file that is not
ours stays as it is, unless `--out` names that very file and `--overwrite` is given.
"""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from anyangle_cli._errors import CommandError, note
from anyangle_cli._files import Swap
from anyangle_cli._ownership import AUDIT, CHECKPOINT, CONFIG, CURVES, EXPORT, HISTORY, REPORT, WEIGHTS, is_ours


@dataclass(frozen=True)
class Output:
    """The files of one result. Call `check` before the work, so that none of it is lost, and `saving` after."""

    folder: Path
    names: Sequence[str]
    overwrite: bool
    scratch: Sequence[str] = ()
    """Files that the command writes on the way, and that go once the result is saved."""
    renews: Sequence[str] = ()
    """Files that it may replace without `--overwrite`, if they are ours."""
    is_named: bool = False
    """Whether `--out` names the file itself."""

    @staticmethod
    def of_conversion(folder: Path, overwrite: bool) -> "Output":
        return Output(folder, (CONFIG, WEIGHTS), overwrite)

    @staticmethod
    def of_training(folder: Path, overwrite: bool) -> "Output":
        """A run goes on from its own checkpoint and history, which give it no leave to replace anything else."""
        return Output(folder, (CONFIG, WEIGHTS, HISTORY, CURVES), overwrite, scratch=(CHECKPOINT,))

    @staticmethod
    def of_audit(folder: Path, overwrite: bool) -> "Output":
        return Output(folder, (REPORT, AUDIT), overwrite)

    @staticmethod
    def of_export(path: Path, overwrite: bool, *, is_named: bool) -> "Output":
        return Output(path.parent, (path.name,), overwrite, is_named=is_named)

    @staticmethod
    def of_demo(path: Path, overwrite: bool, *, is_named: bool) -> "Output":
        """Its own picture takes seconds to draw, so a second demo may draw it again."""
        renews = () if path.name == CURVES else (path.name,)
        return Output(path.parent, (path.name,), overwrite, renews=renews, is_named=is_named)

    def check(self) -> None:
        check_writable(self.folder)
        Swap(self.folder, self.names).clear()
        self._earlier()

    @contextlib.contextmanager
    def saving(self) -> Iterator[Path]:
        """A folder in which to write the result. It replaces the earlier one if the block ends without an error."""
        swap = Swap(self.folder, self.names)
        with swap.staging() as staging:
            yield staging
            earlier = self._earlier()  # Again, since the work may have taken days.
            swap.commit(earlier)
        if removed := [name for name in earlier if name not in (*self.names, *self.scratch)]:
            note(f"Removed what belonged to the earlier model in {self.folder}: {', '.join(removed)}.")

    def _earlier(self) -> list[str]:
        """The files that give way to the result. It raises if one of them may not."""
        earlier = [name for name in (*self.names, *self.scratch) if os.path.lexists(self.folder / name)]
        ours = [name for name in earlier if is_ours(self.folder / name)]
        for path in (self.folder / name for name in earlier if name not in ours):
            if path.is_dir():
                raise CommandError(f"{path} is a folder. Choose another --out.")
            if not self.is_named:
                raise CommandError(
                    f"{path} is damaged, or is another program's, so not even --overwrite replaces it. "
                    "Move it away, or choose another --out."
                )
        if CONFIG in self.names:
            earlier += [name for name in self._about_the_model() if name not in earlier]
        renewed = (CHECKPOINT, HISTORY, CURVES) if CHECKPOINT in ours else [n for n in self.renews if n in ours]
        if not self.overwrite and (guarded := [name for name in earlier if name not in renewed]):
            first, *rest = guarded
            beside = f", with {', '.join(rest)}" if rest else ""
            raise CommandError(
                f"{self.folder / first} exists already{beside}. Choose another --out, or pass --overwrite."
            )
        return earlier

    def _about_the_model(self) -> list[str]:
        """Our files that would be wrong beside another model."""
        names = [CHECKPOINT, HISTORY, CURVES, EXPORT]
        if (self.folder / CONFIG).exists() and is_ours(self.folder / AUDIT):
            audited = (entry["model"] for entry in json.loads((self.folder / AUDIT).read_bytes())["models"])
            names += [REPORT, AUDIT] if any(_may_name(name, self.folder) for name in audited) else []
        return [name for name in names if is_ours(self.folder / name)]


def check_writable(folder: Path) -> None:
    nearest = next(above for above in (folder, *folder.absolute().parents) if os.path.lexists(above))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise CommandError(f"Cannot write in {folder}: {nearest} is no folder that can be written to.")


def _may_name(model: str, folder: Path) -> bool:
    """Whether an audit's `MODEL` stood for this folder, from whichever working directory it was typed in."""
    path, real = Path(model.removeprefix("local-dir:")), folder.resolve()
    return any((start / path).resolve() == real for start in (Path(), real, *real.parents))
