"""The experiments' data: small images in memory, and large ones read from their files."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor
from torchvision import transforms

from anyangle_cli._examples import FileExamples
from anyangle_cli._folders import scan
from anyangle_cli._images import read_image
from anyangle_cli._training.augment import rand_augment
from anyangle_cli._training.batches import Batch, Examples

_MEAN, _STD = (255 * torch.tensor(values).view(3, 1, 1) for values in (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD))


@dataclass(frozen=True)
class Augmentation:
    """A random crop of `side`, from the image with `padding` around it. The paper's transform comes after it."""

    side: int
    padding: int = 0
    flip: bool = False
    randaugment: int = 0


@dataclass(frozen=True)
class InMemory:
    pixels: Tensor
    """uint8, (count, height, width, 3)."""
    labels: Tensor
    augmentation: Augmentation | None

    def __len__(self) -> int:
        return len(self.labels)

    def load(self, indices: Sequence[int]) -> Batch:
        pixels, change = self.pixels[list(indices)], self.augmentation
        if change and change.randaugment:
            augment = rand_augment(change.randaugment)
            pixels = torch.from_numpy(np.stack([augment(Image.fromarray(image)) for image in pixels.numpy()]))
        images = (pixels.permute(0, 3, 1, 2) - _MEAN) / _STD
        return _cropped(images, change) if change else images, self.labels[list(indices)]


def _cropped(images: Tensor, change: Augmentation) -> Tensor:
    windows = F.pad(images, [change.padding] * 4).unfold(2, change.side, 1).unfold(3, change.side, 1)
    count = len(images)
    tops, lefts = torch.randint(windows.shape[2], (2, count))
    crops = windows[torch.arange(count), :, tops, lefts]
    return torch.where(torch.rand(count, 1, 1, 1) < 0.5, crops.flip(3), crops) if change.flip else crops


@dataclass(frozen=True)
class ClassFolders:
    """`root` holds `train` and `test`, each with a folder for each class. Images are fitted to a square of `side`."""

    root: Path
    side: int
    in_memory: bool = True

    @functools.cached_property
    def classes(self) -> list[str]:
        return scan(self.root / "train").classes()

    def examples(self, split: str, augmentation: Mapping[str, Any] | None = None, most: int | None = None) -> Examples:
        """With `most`, that many, spread evenly over the classes."""
        change = Augmentation(**augmentation) if augmentation else None
        folder = scan(self.root / split).at_most(most)
        files = folder.files
        labels = folder.labels({name: index for index, name in enumerate(self.classes)})
        if self.in_memory:
            return InMemory(pixels_of(folder.root, tuple(files), self.side), torch.tensor(labels), change)
        steps = [_fitted(self.side)]
        if change:
            steps += [rand_augment(change.randaugment)] if change.randaugment else []
            steps += [
                transforms.RandomCrop(change.side, change.padding),
                transforms.RandomHorizontalFlip(change.flip / 2),
            ]
        steps += [transforms.ToTensor(), transforms.Normalize(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)]
        return FileExamples(folder.root, files, labels, transforms.Compose(steps), self.side)


def _fitted(side: int) -> transforms.Compose:
    return transforms.Compose([transforms.Resize(side), transforms.CenterCrop(side)])


@functools.cache
def pixels_of(root: Path, files: tuple[str, ...], side: int) -> Tensor:
    fit = _fitted(side)
    return torch.from_numpy(np.stack([np.asarray(fit(read_image(root / file))) for file in files]))
