"""What `predict` needs from each kind of model."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from anyangle_cli._devices import Place
from anyangle_cli._errors import CommandError, failed_allocation
from anyangle_cli._examples import thumbnail
from anyangle_cli._folders import Folder
from anyangle_cli._models.base import Model
from anyangle_cli._predict.results import Entry, Results
from anyangle_cli._reading.bands import Bands

PREVIEW_SIDE = 320


@dataclass
class Predictor:
    model: Model
    folder: Folder
    bands: Bands
    place: Place
    results: Results
    has_uncertainty: bool
    tile: int | None
    batch_size: int

    summary = ""
    """The name of the one file that holds all answers, if there is one."""

    def names(self) -> Iterable[str]:
        """Of all that it may write."""
        return [self.summary]

    def batches(self) -> list[Sequence[str]]:
        """They follow from the files alone, so that neither a resumed run nor more processes change a result."""
        return [[file] for file in self.folder.files]

    def predict(self, batches: Iterable[Sequence[str]]) -> Iterator[list[Entry]]:
        for (file,) in batches:
            entry: Entry = {"file": file}
            with listing_errors(entry):
                entry |= self.answer(file)
            yield [entry]

    def answer(self, file: str) -> Entry:
        raise NotImplementedError

    def summarise(self, entries: Sequence[Entry], path: Path) -> None:
        raise NotImplementedError

    def preview(self, entry: Entry) -> tuple[Image.Image, str]:
        """A picture and its caption."""
        return thumbnail(self.folder.root, entry["file"], self.bands, self.model.channels, PREVIEW_SIDE), ""


@contextlib.contextmanager
def listing_errors(entry: Entry) -> Iterator[None]:
    """One file's fault goes into its entry, and loses no other result."""
    try:
        yield
    except ModelError:
        raise
    except CommandError as error:
        if failed_allocation(error):
            raise
        entry["error"] = str(error)


class ModelError(CommandError):
    """The next file would fail too."""


@contextlib.contextmanager
def running(model: Model, hint: str = "") -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, TypeError, AssertionError) as error:
        raise ModelError(f"{model.name} failed: {str(error).partition(chr(10))[0].rstrip('.')}.{hint}") from error
