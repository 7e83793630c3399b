"""A model and its images, measured with the core's audit. Each process takes a share of the batches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from PIL import Image

from anyangle import Audit
from anyangle.extend import Sweep, WorstImage
from anyangle_cli._devices import Place
from anyangle_cli._errors import explained, printable
from anyangle_cli._examples import thumbnail
from anyangle_cli._folders import Folder
from anyangle_cli._models.base import Model
from anyangle_cli._progress import shown
from anyangle_cli._reading.bands import Bands
from anyangle_cli._training.batches import Batch, Examples, HeldOutBatches

_SAMPLES_FOR_A_CURVE = 100
"""With fewer images than this, each gets more tilts."""
_THUMBNAIL = 640


@dataclass
class Subject:
    model: Model
    folder: Folder
    bands: Bands
    place: Place
    angles: int

    def measure(self, worst: int) -> Audit | None:
        """Only the first process gets the result."""
        raise NotImplementedError

    def curves(self, indices: Sequence[int]) -> list[WorstImage]:
        """Of these images, at every angle."""
        raise NotImplementedError

    def file_of(self, index: int) -> str:
        return self.folder.files[index]

    def photo(self, index: int) -> Image.Image:
        return thumbnail(self.folder.root, self.file_of(index), self.bands, self.model.channels, _THUMBNAIL)

    def remarks(self) -> list[str]:
        return []


@dataclass
class Scorer(Subject):
    """A classifier, or a segmenter."""

    examples: Examples
    files: Sequence[str]
    """Of each example. A large image gives a segmenter several."""
    has_labels: bool
    batch_size: int
    workers: int
    every_angle: bool

    def measure(self, worst: int) -> Audit | None:
        tilts = None if self.every_angle else math.ceil(_SAMPLES_FOR_A_CURVE / len(self.examples))
        sweep, share = Sweep(self.model.network, self.angles, worst, tilts), self.place.share
        batches = HeldOutBatches(self.examples, self.batch_size)
        numbers = range(share.rank, len(batches), share.processes)
        with explained(f"Cannot audit {self.model.name}"), self.place.inference():
            read = shown(batches.read(self.workers, share), printable(self.model.name), len(numbers))
            for number, batch in zip(numbers, read, strict=True):
                sweep.add_batch(self._as_given(batch), number * self.batch_size)
            for totals in self.place.gathered(sweep.totals)[1:]:
                if totals is not None and self.place.is_main:
                    sweep.join(totals)
            return sweep.result() if self.place.is_main else None

    def _as_given(self, batch: Batch) -> object:
        images = batch[0].contiguous(memory_format=self.place.layout_for(self.model.network))
        return (images, batch[1]) if self.has_labels else images

    def curves(self, indices: Sequence[int]) -> list[WorstImage]:
        sweep = Sweep(self.model.network, self.angles, len(indices), has_controls=False)
        with explained(f"Cannot audit {self.model.name}"), self.place.inference():
            for start in range(0, len(indices), self.batch_size):
                sweep.add_batch(self._as_given(self.examples.load(indices[start : start + self.batch_size])), start)
        return [replace(image, index=indices[image.index]) for _, image in (sweep.totals.drops if sweep.totals else ())]

    def file_of(self, index: int) -> str:
        return self.files[index]

    def remarks(self) -> list[str]:
        if len(self.files) == len(self.folder.files):
            return []
        return [f"The {len(self.folder.files)} images were measured as {len(self.files)} tiles, which count as images."]
