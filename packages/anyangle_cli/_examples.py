"""A folder's images as a classifier's input, read as they are needed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from timm.data import create_transform
from torch import Tensor
from torchvision.transforms import Compose, Grayscale
from torchvision.transforms.functional import center_crop, get_image_size

from anyangle_cli._errors import CommandError
from anyangle_cli._images import read_image
from anyangle_cli._progress import mapped
from anyangle_cli._reading.bands import Bands, Scaled
from anyangle_cli._reading.scenes import opened, windows
from anyangle_cli._training.augment import rand_augment
from anyangle_cli._training.batches import Batch

type Picture = Image.Image | Tensor
"""A photo, or a raster's channels from about 0 to 1."""
type Preprocess = Callable[[Picture], Tensor]

_LARGEST_ASPECT = 20


@dataclass(frozen=True)
class FileExamples:
    root: Path
    files: Sequence[str]
    labels: Sequence[int] | None
    preprocess: Preprocess
    side: int
    """Of the model's input."""
    mean: Sequence[float] = (0.5,) * 3
    """Of each of its channels. It fills in for nodata."""
    bands: Bands = field(default_factory=Bands)

    @staticmethod
    def of(
        root: Path,
        files: Sequence[str],
        labels: Sequence[int] | None,
        config: Mapping[str, Any],
        preprocess: Preprocess | None = None,
        bands: Bands | None = None,
    ) -> "FileExamples":
        """By default with the model's own preprocessing."""
        preprocess = preprocess or Compose([*_to_channels(config), create_transform(**_for_timm(config))])
        side = max(config["input_size"][1:])
        return FileExamples(root, files, labels, preprocess, side, config["mean"], bands or Bands())

    def __len__(self) -> int:
        return len(self.files)

    def load(self, indices: Sequence[int]) -> Batch:
        images = torch.stack([self.preprocess(self.picture(index)) for index in indices])
        return images, torch.tensor([-1 if self.labels is None else self.labels[index] for index in indices])

    def picture(self, index: int) -> Picture:
        with opened(self.root, self.files[index], self.bands.stack) as scene:
            if scene.is_photo and self.bands.suits_photos and len(self.mean) in (1, 3):
                picture: Any = read_image(scene.path, least_side=2 * self.side)
            else:
                values = Scaled(scene, self.bands, len(self.mean)).whole()
                picture = values.where(~values.isnan(), torch.tensor(self.mean)[:, None, None])
        # Resizing a thin strip by its short side would take gigabytes, only to crop them away.
        size = get_image_size(picture)
        longest = _LARGEST_ASPECT * min(size)
        return picture if max(size) <= longest else center_crop(picture, [min(side, longest) for side in size[::-1]])


def thumbnail(root: Path, file: str, bands: Bands, channels: int, side: int) -> Image.Image:
    with opened(root, file, bands.stack) as scene:
        if not scene.is_photo:
            return Scaled(scene, bands, channels).thumbnail(side)
        photo = read_image(scene.path, least_side=side)
    photo.thumbnail((side, side))
    return photo


def check_readable(root: Path, files: Sequence[str], bands: Bands, channels: int) -> None:
    """Decode every image, so that a bad one stops the command before the long work does."""

    def check(file: str) -> None:
        with opened(root, file, bands.stack) as scene:
            if scene.is_photo and bands.suits_photos and channels in (1, 3):
                read_image(scene.path, least_side=1)
                return
            scaled = Scaled(scene, bands, channels)
            for window in windows(scene.size):
                scaled(*window)

    list(mapped(check, files, "checking images"))


def for_training(config: Mapping[str, Any], flip: bool, randaugment: int) -> Preprocess:
    """A random crop of at least half the image, after RandAugment if its magnitude is not 0."""
    crop = create_transform(**_for_timm(config), is_training=True, scale=(0.5, 1.0), hflip=0.5 * flip, color_jitter=0.0)
    resize, *rest = crop.transforms
    augment = [_only_photos, rand_augment(randaugment)] if randaugment else []
    return Compose([resize, *augment, *_to_channels(config), *rest])


def _only_photos(picture: Picture) -> Picture:
    if isinstance(picture, Tensor):
        raise CommandError("--randaugment changes the colours of 8-bit photos, and some of these images are rasters.")
    return picture


def _for_timm(config: Mapping[str, Any]) -> dict[str, Any]:
    return {**config, "input_size": tuple(config["input_size"])}


def _to_channels(config: Mapping[str, Any]) -> list[Grayscale]:
    return [Grayscale()] if config["input_size"][0] == 1 else []
