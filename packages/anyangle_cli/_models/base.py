"""A model as the command handles it, whichever host built it."""

import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch
from timm.models import adapt_input_conv
from torch import Tensor, nn

from anyangle.extend import logits_in, size_of
from anyangle_cli._errors import CommandError, explained
from anyangle_cli._files import write_json
from anyangle_cli._labels import Labels
from anyangle_cli._ownership import CONFIG, OUR_KEY
from anyangle_cli._reading.bands import Bands
from anyangle_cli._reading.coding import Coding

type Task = Literal["classes", "masks", "objects"]

CROP_SIDE = 256
"""Of a segmenter's training crops."""
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


@dataclass(frozen=True)
class Request:
    """What the user said about a model, besides its name."""

    size: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    pretrained: bool = True
    weights: Path | None = None
    classes: Path | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    bands: Bands = field(default_factory=Bands)
    written: Sequence[tuple[str, str]] = ()
    """The options that say all this, each with its value."""


class Model:
    """Each host has a subclass.

    Attributes:
        config: How an image is prepared, in the form of timm's data config.
        bands: As the model saved them.
        coding: A segmenter's mask values, if it saved them.
    """

    network: Any
    task: Task
    labels: Labels
    config: dict[str, Any]
    name = ""
    bands = Bands()
    coding: Coding | None = None
    has_fixed_size = False
    keypoint_names: Sequence[str] = ()

    @property
    def channels(self) -> int:
        return self.config["input_size"][0]

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    def logits(self, images: Tensor) -> Tensor:
        return logits_in(self.network(images), size_of(images))

    def batch_of(self, image: Tensor) -> Any:
        """A detector's batch of one image."""
        return image[None]

    def with_classes(self, count: int) -> "Model":
        """The same architecture with another head, and random weights."""
        raise NotImplementedError

    def _write(self, folder: Path) -> None:
        """Its config and its weights, in its host's own form."""
        raise NotImplementedError

    def prepare_training(self) -> None:
        """Drop what the loss would not reach."""

    def set_size(self, side: int) -> None:
        self.config = {**self.config, "input_size": (self.channels, side, side)}

    def set_channels(self, count: int) -> None:
        """The first filters are repeated over more bands, or summed for one."""
        if count == (old := self.channels):
            return
        if not (stems := self._stems()):
            raise CommandError(f"{self.name} starts with no convolution, so it cannot take {count} bands.")
        for stem in stems:
            stem.weight = nn.Parameter(adapt_input_conv(count, stem.weight.detach(), old).contiguous())
            stem.in_channels = stem.weight.shape[1]
        for module in self.network.modules():
            for name in ("in_chans", "num_channels", "_in_channels"):
                if vars(module).get(name) == old and not isinstance(module, nn.GroupNorm):
                    setattr(module, name, count)
        means = {key: (statistics.fmean(self.config[key]),) * count for key in ("mean", "std")}
        self.config = {**self.config, **means, "input_size": (count, *self.config["input_size"][1:])}

    def _stems(self) -> list[nn.Conv2d]:
        convs = [module for module in self.network.modules() if isinstance(module, nn.Conv2d)]
        return [conv for conv in convs[:1] if conv.in_channels == self.channels]

    def reset_head(self, names: Sequence[str]) -> None:
        self.prepare_training()
        *_, last = (module for module in self.network.modules() if isinstance(module, nn.Conv2d | nn.Linear))
        if len(last.weight) != self.outputs:
            raise CommandError(f"Cannot find the last layer of {self.name}, to give it {len(names)} classes.")
        last.weight = nn.Parameter(last.weight.new_empty(len(names), *last.weight.shape[1:]))
        last.bias = None if last.bias is None else nn.Parameter(last.bias.new_empty(len(names)))
        setattr(last, "out_features" if isinstance(last, nn.Linear) else "out_channels", len(names))
        last.reset_parameters()
        self.labels = Labels.named(names)

    @property
    def outputs(self) -> int:
        """Its head's width. A lone logit stands for two classes."""
        return self.labels.count

    @property
    def classes(self) -> int:
        return max(2, self.labels.count)

    def name_classes(self, names: Sequence[str], source: Path) -> None:
        if len(names) not in (self.classes, self.labels.count):
            raise CommandError(f"{source} names {len(names)} classes, and {self.name} has {self.classes}.")
        names = [f"not {names[0]}", *names] if len(names) == 1 and self.task != "objects" else names
        self.labels = replace(Labels.named(names), count=self.labels.count)

    def notes(self) -> dict[str, Any]:
        """What its host's config has no place for."""
        notes = {"preprocessing": self.config, "label_names": self.labels.listed(), "bands": self.bands.to_dict()}
        return notes | ({"masks": self.coding.to_dict()} if self.coding else {})

    def take_notes(self, notes: Mapping[str, Any]) -> None:
        self.config = notes.get("preprocessing", self.config)
        self.bands = Bands(**notes.get("bands", {}))
        self.coding = Coding.from_dict(notes["masks"]) if "masks" in notes else None
        if names := notes.get("label_names"):
            self.labels = Labels(self.labels.count, {place: name for place, name in enumerate(names) if name}, {})

    def save(self, folder: Path) -> None:
        self.network.cpu().to(memory_format=torch.contiguous_format)
        with explained("Cannot save the model"):
            self._write(folder)
            write_json(folder / CONFIG, json.loads((folder / CONFIG).read_bytes()) | {OUR_KEY: self.notes()})


def image_config(channels: int, side: int, normalisation: Mapping[str, Any] = IMAGENET, **more: Any) -> dict[str, Any]:
    means = {key: tuple(normalisation[key]) for key in ("mean", "std")}
    means = {
        key: each if len(each) == channels else (statistics.fmean(each),) * channels for key, each in means.items()
    }
    return {"input_size": (channels, side, side), **means, **more}
