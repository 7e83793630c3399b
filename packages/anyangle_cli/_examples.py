"""A folder's images as a model's input, read as they are needed."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from timm.data import create_transform
from torch import Tensor
from torchvision.transforms import Compose, Grayscale
from torchvision.transforms.functional import center_crop

from anyangle_cli._errors import CommandError
from anyangle_cli._images import read_image
from anyangle_cli._progress import shown
from anyangle_cli._training.augment import rand_augment
from anyangle_cli._training.batches import Batch

type Preprocess = Callable[[Image.Image], Tensor]

_CHECKED_AT_ONCE = 64
_LARGEST_ASPECT = 20


@dataclass(frozen=True)
class FileExamples:
    root: Path
    files: Sequence[str]
    labels: Sequence[int] | None
    preprocess: Preprocess
    side: int
    """Of the model's input."""

    @staticmethod
    def of(
        root: Path,
        files: Sequence[str],
        labels: Sequence[int] | None,
        data_config: Mapping[str, Any],
        preprocess: Preprocess | None = None,
    ) -> "FileExamples":
        """By default with the model's own preprocessing."""
        preprocess = preprocess or Compose([*_to_channels(data_config), create_transform(**data_config)])
        return FileExamples(root, files, labels, preprocess, max(data_config["input_size"][1:]))

    def __len__(self) -> int:
        return len(self.files)

    def load(self, indices: Sequence[int]) -> Batch:
        images = torch.stack([self.preprocess(self.photo(index)) for index in indices])
        return images, torch.tensor([-1 if self.labels is None else self.labels[index] for index in indices])

    def photo(self, index: int) -> Image.Image:
        photo = read_image(self.root / self.files[index], least_side=2 * self.side)
        # Resizing a thin strip by its short side would take gigabytes, only to crop them away.
        longest = _LARGEST_ASPECT * min(photo.size)
        return (
            photo
            if max(photo.size) <= longest
            else center_crop(photo, [min(side, longest) for side in photo.size[::-1]])
        )


def check_readable(root: Path, files: Sequence[str]) -> None:
    """Decode every image, so that a bad one stops the command before the long work does."""

    def check(file: str) -> None:
        read_image(root / file, least_side=1)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for group in shown(list(itertools.batched(files, _CHECKED_AT_ONCE)), "checking images"):
            list(pool.map(check, group))


def for_training(data_config: Mapping[str, Any], flip: bool, randaugment: int) -> Preprocess:
    """A random crop of at least half the image, after RandAugment if its magnitude is not 0."""
    crop = create_transform(**data_config, is_training=True, scale=(0.5, 1.0), hflip=0.5 * flip, color_jitter=0.0)
    resize, *rest = crop.transforms
    return Compose([resize, *([rand_augment(randaugment)] if randaugment else []), *_to_channels(data_config), *rest])


def _to_channels(data_config: Mapping[str, Any]) -> list[Grayscale]:
    channels = data_config["input_size"][0]
    if channels not in (1, 3):
        raise CommandError(f"The model takes {channels} channels, and images have 1 or 3.")
    return [Grayscale()] if channels == 1 else []
