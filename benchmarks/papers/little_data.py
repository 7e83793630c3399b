"""The tasks on which the methods are compared: their splits, their network, and ttach's wrapper for it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import ttach
from torch import Tensor, nn

from anyangle_cli._folders import scan
from anyangle_cli._training.batches import Batch, Examples, seed_from
from digits import Digits
from images import Augmentation, InMemory, pixels_of
from steps import build


class Task(NamedTuple):
    augmented: Examples
    plain: Examples
    rows: Mapping[str, Sequence[int]]
    """Of the examples, for `train`, `validation` and `test`."""
    build: Callable[..., nn.Module]
    ttach: type[nn.Module] = ttach.ClassificationTTAWrapper


def split(labels: Tensor, shots: int, seed: int) -> dict[str, list[int]]:
    """Of every ten images, five may train, two validate and three test. The seed picks among the first."""
    places = np.arange(len(labels)) % 10
    pool = np.random.default_rng(seed).permutation(np.flatnonzero(places < 5))
    return {
        "train": [int(row) for label in labels.unique() for row in pool[(labels[pool] == label).numpy()][:shots]],
        "validation": np.flatnonzero((places >= 5) & (places < 7)).tolist(),
        "test": np.flatnonzero(places >= 7).tolist(),
    }


def _classes(protocol: Mapping[str, Any], examples: Sequence[Examples], labels: Tensor, shots: int, seed: int) -> Task:
    return Task(*examples, split(labels, shots, seed), lambda: build(protocol["network"], len(labels.unique()), seed))


def digits(protocol: Mapping[str, Any], path: Path, shots: int, seed: int) -> Task:
    with np.load(path) as mnist:
        images, labels = (torch.from_numpy(mnist[key][: protocol["most"]]) for key in ("x_train", "y_train"))
    return _classes(protocol, [Digits(images[:, None] / 255, labels.long())] * 2, labels, shots, seed)


def scenes(protocol: Mapping[str, Any], path: Path, shots: int, seed: int) -> Task:
    folder, change = scan(path), Augmentation(**protocol["augmentation"])
    labels = torch.tensor(folder.labels({name: index for index, name in enumerate(folder.classes())}))
    pixels = pixels_of(path, tuple(folder.files), change.side)
    return _classes(protocol, [InMemory(pixels, labels, each) for each in (change, None)], labels, shots, seed)


@dataclass(frozen=True)
class Crops:
    """Of images and their masks: at random and mirrored half of the time, or else the middle."""

    whole: Examples
    side: int
    is_random: bool

    def __len__(self) -> int:
        return len(self.whole)

    def load(self, indices: Sequence[int]) -> Batch:
        images, masks = zip(*map(self._crop, *self.whole.load(indices)), strict=True)
        return torch.stack(images), torch.stack(masks)

    def _crop(self, image: Tensor, mask: Tensor) -> list[Tensor]:
        slack = len(mask) - self.side
        top, left = torch.randint(slack + 1, (2,)).tolist() if self.is_random else [slack // 2] * 2
        crops = [each[..., top : top + self.side, left : left + self.side] for each in (image, mask)]
        return [each.flip(-1) for each in crops] if self.is_random and torch.rand(()) < 0.5 else crops


def membranes(protocol: Mapping[str, Any], path: Path, shots: int, seed: int) -> Task:
    """Neighbouring slices are alike, so the splits are blocks: the last fifth tests, and the tenth before validates."""
    import segmentation_models_pytorch as smp

    files = tuple(sorted(scan(path / "images").files, key=lambda file: int(Path(file).stem)))
    images, masks = (pixels_of(path / folder, files, protocol["side"]) for folder in ("images", "masks"))
    whole, rows = InMemory(images, (masks[..., 0] > 127).long(), None), range(len(files))
    validation, test = len(rows) * 7 // 10, len(rows) * 8 // 10

    def network(**changes: Any) -> nn.Module:
        seed_from("weights", seed)
        return smp.Unet(**protocol["network"] | changes, classes=2)

    return Task(
        Crops(whole, protocol["training_crop"], True),
        Crops(whole, protocol["test_crop"], False),
        {"train": rows[:validation][:shots], "validation": rows[validation:test], "test": rows[test:]},
        network,
        ttach.SegmentationTTAWrapper,
    )


TASKS = {task.__name__: task for task in (digits, scenes, membranes)}
