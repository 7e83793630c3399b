"""A class for each image, in one table."""

import contextlib
import csv
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from anyangle.extend import HoldsRouter, View, exact_frames, own_frame, router_of, turn_maps, turn_probabilities
from anyangle_cli._examples import FileExamples, Picture
from anyangle_cli._predict.base import Predictor, listing_errors, running
from anyangle_cli._predict.results import Entry
from anyangle_cli._predict.views import logits_and_disagreement
from anyangle_cli._progress import threads
from anyangle_cli._reading.tables import as_text

type Read = tuple[Entry, Tensor | None, View]
"""A file's entry, its preprocessed image unless that failed, and the frame that it was turned to."""

_COLUMNS = ("file", "label", "probability", "degrees", "uncertainty")
_TURNS = (None, Image.Transpose.ROTATE_90, Image.Transpose.ROTATE_180, Image.Transpose.ROTATE_270)


class ClassPredictor(Predictor):
    summary = "predictions.csv"

    def batches(self) -> list[Sequence[str]]:
        return list(itertools.batched(self.folder.files, self.batch_size))

    def predict(self, batches: Iterable[Sequence[str]]) -> Iterator[list[Entry]]:
        height, width = self.model.config["input_size"][1:]
        frames = exact_frames(self.model.network) if height == width else ()
        examples = FileExamples.of(self.folder.root, self.folder.files, None, self.model.config, bands=self.bands)
        places = {file: place for place, file in enumerate(self.folder.files)}

        def read(file: str) -> Read:
            entry: Entry = {"file": file}
            with listing_errors(entry):
                picture, frame = _in_own_frame(examples.picture(places[file]), frames)
                return entry, examples.preprocess(picture), frame
            return entry, None, View()

        # An accelerator leaves the cores free to read ahead. On a CPU, that would only slow the model's own threads.
        ahead, waiting = int(self.place.device.type != "cpu"), list[list[Future[Read]]]()
        with threads() as pool:
            for files in batches:
                waiting.append([pool.submit(read, file) for file in files])
                if len(waiting) > ahead:
                    yield self._answers([each.result() for each in waiting.pop(0)])
            for futures in waiting:
                yield self._answers([each.result() for each in futures])

    def _answers(self, batch: Sequence[Read]) -> list[Entry]:
        if readable := [(entry, image, frame) for entry, image, frame in batch if image is not None]:
            entries, images, frames = zip(*readable, strict=True)
            with running(self.model), self.place.inference(), self._router_angles() as angles:
                stacked = torch.stack(images).to(
                    self.place.device, memory_format=self.place.layout_for(self.model.network)
                )
                logits, doubts = (
                    logits_and_disagreement(self.model, stacked)
                    if self.has_uncertainty
                    else (self.model.logits(stacked), None)
                )
            probabilities, indices = logits.float().softmax(1).cpu().max(1)
            for row, (entry, frame) in enumerate(zip(entries, frames, strict=True)):
                if probabilities[row].isnan():
                    entry["error"] = f"{self.model.name} gives NaN for {self.folder.root / entry['file']}."
                    continue
                entry |= {
                    "label": self.model.labels.title(int(indices[row])),
                    "probability": round(probabilities[row].item(), 4),
                }
                if angles:
                    entry["degrees"] = f"{(angles[row] - 90 * frame.turns) * (-1 if frame.mirror else 1) % 360 + 0.0:g}"
                if doubts is not None:
                    entry["uncertainty"] = round(doubts[row].item(), 4)
        return [entry for entry, _, _ in batch]

    @contextlib.contextmanager
    def _router_angles(self) -> Iterator[list[float]]:
        """They are read off the model's own pass."""
        angles: list[float] = []
        if not isinstance(self.model.network, HoldsRouter):
            yield angles
            return

        def note(router: torch.nn.Module, args: object, scores: Tensor) -> None:
            degrees, probabilities = turn_probabilities(scores, router_of(self.model.network).views)
            angles[:] = degrees[probabilities.argmax(1)].tolist()

        with router_of(self.model.network).register_forward_hook(note):
            yield angles

    def summarise(self, entries: Sequence[Entry], path: Path) -> None:
        columns = [name for name in _COLUMNS if name in _COLUMNS[:3] or any(name in entry for entry in entries)]
        rows = ([as_text(str(entry[name])) for name in columns] for entry in entries)
        csv.writer(text := io.StringIO()).writerows([columns, *rows])
        # Without the mark, Excel misreads all but ASCII. A name that is no Unicode keeps its bytes.
        path.write_bytes(
            text.getvalue().encode("ascii" if text.getvalue().isascii() else "utf-8-sig", "surrogateescape")
        )

    def preview(self, entry: Entry) -> tuple[Image.Image, str]:
        return super().preview(entry)[0], f"{entry['label']}, {entry['probability']:.0%}"


def _in_own_frame(picture: Picture, frames: Sequence[View]) -> tuple[Picture, View]:
    """Resizing and cropping round differently at each turn, which would show through an invariant model."""
    if len(frames) < 2:
        return picture, View()
    if isinstance(picture, Tensor):
        return turn_maps(frame := own_frame(picture, frames), picture), frame
    frame = own_frame(pil_to_tensor(picture.convert("L")), frames)
    picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if frame.mirror else picture
    return picture if (turn := _TURNS[frame.turns]) is None else picture.transpose(turn), frame
