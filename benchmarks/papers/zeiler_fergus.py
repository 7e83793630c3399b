"""Table 2 and Figures 3 to 5 of the paper on flip-rotate-pooling: eight variants of the Zeiler-Fergus network."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.transforms.functional import center_crop, ten_crop

from anyangle_cli._training.batches import Batch, Examples, HeldOutBatches
from images import ClassFolders
from steps import TEST_BATCH, Steps, build


class TenViews(nn.Module):
    """The mean of the class probabilities over the four corners, the middle, and their mirror images."""

    def __init__(self, model: nn.Module, side: int) -> None:
        super().__init__()
        self.model, self.side = model, side

    def forward(self, images: Tensor) -> Tensor:
        return torch.stack([self.model(crop).float().softmax(1) for crop in ten_crop(images, self.side)]).mean(0).log()


@dataclass(frozen=True)
class Middles:
    examples: Examples
    side: int

    def __len__(self) -> int:
        return len(self.examples)

    def load(self, indices: list[int]) -> Batch:
        images, labels = self.examples.load(indices)
        return center_crop(images, self.side), labels


def run(protocol: Mapping[str, Any], data: Path, steps: Steps, seed: int) -> None:
    folders, side = ClassFolders(data, **protocol["images"]), protocol["augmentation"]["side"]
    shown, test = folders.examples("train", protocol["augmentation"]), folders.examples("test")
    watched = HeldOutBatches(Middles(folders.examples("test", most=protocol.get("watched_images")), side), TEST_BATCH)
    for variant in protocol["variants"]:
        name = f"seed{seed}/{variant}"
        network = {key: variant if value == "VARIANT" else value for key, value in protocol["network"].items()}
        model = build(network, len(folders.classes), seed)
        steps.train(name, model, shown, protocol["training"] | {"transform": "none", "seed": seed}, watched)
        steps.test(name, TenViews(model, side), test)
        audited = Middles(folders.examples("test", most=protocol.get("audited_images")), side)
        steps.audit(f"{name}.audit", model, audited)
