"""timm's classifiers. A saved one opens with `timm.create_model("local-dir:FOLDER")`."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_model_data_config
from timm.layers import to_2tuple
from timm.models._hub import save_for_hf
from torch import nn

import anyangle_timm  # noqa: F401
from anyangle_cli._labels import Labels, composed
from anyangle_cli._models.base import Model


def data_config(network: nn.Module) -> dict[str, Any]:
    return dict(resolve_model_data_config(network))


class TimmModel(Model):
    task = "classes"

    def __init__(self, source: str, options: Mapping[str, Any], pretrained: bool) -> None:
        self.source, self.options = source, options
        self.network = timm.create_model(source, pretrained=pretrained, **options)
        # timm saves drop rates only when it is handed them.
        self.arguments = {**self.network.pretrained_model_args, **options}
        # Its config keeps the pretrained input, whatever `in_chans` and `img_size` the model was built with.
        config = data_config(self.network)
        channels = self.arguments.get("in_chans", config["input_size"][0])
        size = to_2tuple(self.arguments.get("img_size") or config["input_size"][1:])
        means = {
            key: (statistics.fmean(config[key]),) * channels for key in ("mean", "std") if len(config[key]) != channels
        }
        self.config = {**config, **means, "input_size": (channels, *size)}
        self.labels = _labels_of(self.network)

    def with_classes(self, count: int) -> Model:
        return TimmModel(self.source, {**self.options, "num_classes": count}, pretrained=False)

    def set_channels(self, count: int) -> None:
        if count != self.channels:
            self.arguments["in_chans"] = count
        super().set_channels(count)

    def _stems(self) -> list[nn.Conv2d]:
        names = self.network.pretrained_cfg.get("first_conv") or ()
        stems = [self.network.get_submodule(name) for name in ([names] if isinstance(names, str) else names)]
        return [stem for stem in stems if isinstance(stem, nn.Conv2d)] or super()._stems()

    def reset_head(self, names: Sequence[str]) -> None:
        self.network.reset_classifier(len(names))
        self.network.eval()
        self.labels = Labels.named(names)

    def notes(self) -> dict[str, Any]:
        return {"bands": self.bands.to_dict()}

    def _write(self, folder: Path) -> None:
        cfg = {**self.network.pretrained_cfg, **self.config, "num_classes": self.labels.count}
        if self.config["input_size"] != tuple(self.network.pretrained_cfg["input_size"]):
            cfg["test_input_size"] = None
        names = self.labels.listed()
        labels: dict[str, Any] = {"label_names": names if all(names) else dict(self.labels.names)}
        labels |= {"label_descriptions": dict(self.labels.descriptions)}
        self.network.pretrained_cfg = cfg | dict.fromkeys(labels)
        arguments = {key: value for key, value in self.arguments.items() if key != "num_classes"}
        save_for_hf(self.network, str(folder), labels, arguments, safe_serialization=True)


def _labels_of(network: Any) -> Labels:
    count = network.num_classes
    if saved := network.pretrained_cfg.get("label_names"):
        names = {
            int(index): composed(name)
            for index, name in (saved.items() if isinstance(saved, dict) else enumerate(saved))
        }
        if max(names) < max(2, count) and network.pretrained_cfg.get("num_classes", count) == count:
            return Labels(count, names, network.pretrained_cfg.get("label_descriptions") or {})
    if subset := infer_imagenet_subset(network):
        info = ImageNetInfo(subset)
        words = {name: info.label_name_to_description(name).partition(",")[0] for name in info.label_names()}
        return Labels(count, dict(enumerate(info.label_names())), words)
    return Labels(count, {}, {})
