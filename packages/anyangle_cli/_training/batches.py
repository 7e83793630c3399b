"""Batches that follow from the seed and their number alone, so that a run can go on from any step."""

import functools
import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from anyangle_cli._training.augment import turned_with_labels
from anyangle_cli._training.settings import Settings, Transform

type Batch = tuple[Tensor, Tensor]


class Examples(Protocol):
    def __len__(self) -> int: ...

    def load(self, indices: Sequence[int]) -> Batch:
        """Normalised images and their labels. Any augmentation draws from the global generators."""


def seed_from(*key: object) -> None:
    """Seed every generator that timm's transforms and models draw from."""
    seed = random.Random(repr(key)).getrandbits(32)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@dataclass(frozen=True)
class Share:
    """One process's part of the work."""

    rank: int = 0
    processes: int = 1


class TrainingBatches(Dataset[Batch]):
    """By step. Each epoch is a new shuffle, less the few images that would not fill a batch."""

    def __init__(self, examples: Examples, settings: Settings, share: Share) -> None:
        self.examples, self.settings, self.share = examples, settings, share
        self.size = min(settings.batch_size, len(examples)) // share.processes * share.processes
        self.per_epoch = len(examples) // self.size

    def __getitem__(self, step: int) -> Batch:
        epoch, place = divmod(step, self.per_epoch)
        batch = _shuffled(len(self.examples), self.settings.seed, epoch)[place * self.size : (place + 1) * self.size]
        seed_from("data", self.settings.seed, step, self.share.rank)
        images, labels = self.examples.load(batch[self.share.rank :: self.share.processes].tolist())
        return turned_with_labels(images, labels, self.settings.transform)


@functools.lru_cache(maxsize=1)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


class HeldOutBatches(Dataset[Batch]):
    """In order. Every model, epoch and seed meets the same draw of the transform."""

    def __init__(self, examples: Examples, size: int, transform: Transform = "none") -> None:
        self.examples, self.size, self.transform = examples, size, transform

    def __len__(self) -> int:
        return math.ceil(len(self.examples) / self.size)

    def __getitem__(self, number: int) -> Batch:
        seed_from("held out", number)
        images, labels = self.examples.load(range(len(self.examples))[number * self.size : (number + 1) * self.size])
        return turned_with_labels(images, labels, self.transform)

    def read(self, workers: int = 0, share: Share = Share()) -> Iterable[Batch]:
        return loader(self, range(share.rank, len(self), share.processes), workers)


def loader(batches: Dataset[Batch], numbers: range, workers: int) -> Iterable[Batch]:
    return DataLoader(batches, batch_size=None, sampler=numbers, num_workers=workers)
