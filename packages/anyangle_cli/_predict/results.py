"""A run's results on disk. They gather in a hidden folder, and replace an earlier result only once they are whole."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from anyangle_cli._errors import CommandError, note
from anyangle_cli._files import write_json
from anyangle_cli._output import check_writable
from anyangle_cli._ownership import PREDICTION, is_ours

type Entry = dict[str, Any]
"""For one input: its `file`, its `stamp`, and either an `error` or its answer, with the names of any `outputs`."""

_RUN = "run.json"


class Results:
    def __init__(self, folder: Path, overwrite: bool) -> None:
        self.folder, self.overwrite = folder, overwrite
        self.hidden = folder / ".predicting"
        self.staging = self.hidden / "new"
        self.earlier: dict[str, Any] = {"files": [], "outputs": [], "run": None}
        if is_ours(folder / PREDICTION):
            self.earlier = json.loads((folder / PREDICTION).read_bytes())

    def check(self, names: Iterable[str], inputs: Iterable[Path]) -> None:
        """Before the work. `names` are all that the run may write."""
        check_writable(self.folder)
        if self.earlier.get("is_complete") and not self.overwrite and not self.hidden.exists():
            raise CommandError(f"{self.folder / PREDICTION} exists already. Choose another --out, or pass --overwrite.")
        own = self._earlier_outputs()
        standing = [name for name in {*names, *own, PREDICTION} if os.path.lexists(self.folder / name)]
        given = {_identity(path) for path in inputs if standing and path.exists()}
        for name in sorted(standing):
            if (path := self.folder / name).exists() and _identity(path) in given:
                raise CommandError(f"A result would replace the input {path}. Choose another --out.")
            if name not in own and not (name == PREDICTION and self.earlier["run"]):
                raise CommandError(
                    f"{path} is not from an earlier run of predict here, or was changed since, so not even --overwrite "
                    "replaces it. Move it away, or choose another --out."
                )

    def _earlier_outputs(self) -> set[str]:
        """Those that are as they were written. A mask that someone has corrected is theirs."""
        return {
            name
            for name, digest in dict(self.earlier["outputs"]).items()
            if not PurePosixPath(name).is_absolute() and ".." not in PurePosixPath(name).parts
            if (self.folder / name).is_file() and digest == _digest(self.folder / name)
        }

    def start(self, run: Mapping[str, Any]) -> dict[str, Entry]:
        """What an earlier start of this run has finished."""
        run, entries = json.loads(json.dumps(run)), {}
        started = json.loads((self.hidden / _RUN).read_bytes()) if (self.hidden / _RUN).exists() else None
        is_replacing = started is not None and started["run"] == run and started["replaces"]
        others = [(self.hidden, started and started["run"]), *[(self.folder, self.earlier["run"])] * (not is_replacing)]
        for path, other in others:
            if other not in (None, run) and not self.overwrite:
                changed = ", ".join(key for key in run if other.get(key) != run[key])
                raise CommandError(
                    f"{path} holds another run, which differs in its {changed}. Repeat that command to resume, choose "
                    "another --out, or pass --overwrite."
                )
        if started is None or started["run"] != run:
            shutil.rmtree(self.hidden, ignore_errors=True)
            write_json(self.hidden / _RUN, {"run": run, "replaces": self.overwrite})
        self.run = run
        is_own = self.earlier["run"] == run and not self.earlier["is_complete"]
        self.kept = self._earlier_outputs() if is_own else set()
        entries = {entry["file"]: entry for entry in self.earlier["files"]} if is_own else {}
        return {file: entry for file, entry in (entries | self.journalled()).items() if self._is_whole(entry)}

    def _is_whole(self, entry: Entry) -> bool:
        outputs = entry.get("outputs", ())
        return "error" not in entry and all(name in self.kept or (self.staging / name).is_file() for name in outputs)

    def journalled(self) -> dict[str, Entry]:
        entries = []
        for journal in self.hidden.glob("*.jsonl"):
            for line in journal.read_bytes().splitlines():
                with contextlib.suppress(ValueError):  # A kill may have cut it short.
                    entries.append((int(journal.name.partition(".")[0]), json.loads(line)))
        return {entry["file"]: entry for _, entry in sorted(entries, key=lambda pair: pair[0])}

    def next_attempt(self) -> int:
        return 1 + max((int(path.name.partition(".")[0]) for path in self.hidden.glob("*.jsonl")), default=0)

    @contextlib.contextmanager
    def journal(self, attempt: int, rank: int) -> Iterator[Any]:
        """A function that notes an entry, whose outputs must be written by then."""
        with (self.hidden / f"{attempt}.{rank}.jsonl").open("a", encoding="utf-8", buffering=1) as file:
            yield lambda entry: file.write(json.dumps(entry) + "\n")

    def abandon(self) -> None:
        shutil.rmtree(self.hidden)
        with contextlib.suppress(OSError):  # Unless it holds something else.
            self.folder.rmdir()

    def path_of(self, name: str) -> Path:
        return self.staging / name if (self.staging / name).exists() else self.folder / name

    def commit(self, entries: Sequence[Entry], summaries: Sequence[str]) -> None:
        """After a kill at any step, the record still names each of our files, and a second start goes on."""
        names = [*(name for entry in entries for name in entry.get("outputs", ())), *summaries]
        outputs = {name: _digest(self.path_of(name)) for name in names}
        staged = [name for name in names if (self.staging / name).exists()]
        own = self._earlier_outputs()
        if taken := [name for name in staged if name not in own and os.path.lexists(self.folder / name)]:
            raise CommandError(
                f"{self.folder / taken[0]} has appeared meanwhile. Move it away, and repeat the command."
            )
        for name in own - ({*names} - {*staged}):
            (self.folder / name).unlink()
        record = {"run": self.run, "is_complete": False, "outputs": outputs, "files": list(entries)}
        write_json(self.folder / PREDICTION, record)
        for name in staged:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.staging / name).replace(self.folder / name)
        failures = [entry for entry in entries if "error" in entry]
        if not failures:  # The answers are in the results now.
            write_json(self.folder / PREDICTION, record | {"is_complete": True, "files": []})
        shutil.rmtree(self.hidden)
        if stale := [name for name in own if name not in outputs]:
            note(f"Removed {len(stale)} of the earlier results in {self.folder}, such as {stale[0]}.")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
