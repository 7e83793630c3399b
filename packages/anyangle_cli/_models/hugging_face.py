"""The classifiers, segmenters and detectors of transformers, named as in `hf:facebook/detr-resnet-50`."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from anyangle_cli._errors import CommandError, needing
from anyangle_cli._labels import Labels, composed
from anyangle_cli._models.base import CROP_SIDE, Model, Task, image_config

with needing("hf"):
    import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

_TASKS: dict[str, Task] = {
    "ForImageClassification": "classes",
    "ForSemanticSegmentation": "masks",
    "ForObjectDetection": "objects",
    "DetrForSegmentation": "objects",
}
_INTERPOLATIONS = {0: "nearest", 2: "bilinear"}


class HuggingFaceModel(Model):
    def __init__(self, network: Any, processor: Any | None) -> None:
        """A folder that the command saved needs no processor."""
        self.network, self.processor = network, processor
        task = next((task for ending, task in _TASKS.items() if ending in type(network).__name__), None)
        if task is None:
            raise CommandError(f"A {type(network).__name__} gives no classes, masks or objects.")
        self.task = task
        names = {index: composed(name) for index, name in network.config.id2label.items()}
        self.labels = Labels(len(names), {index: name for index, name in names.items() if name != f"LABEL_{index}"}, {})
        self.config = self._config_from(processor) if processor else {}
        self.has_fixed_size = any("patch_embeddings.projection" in name for name, _ in network.named_modules())

    @staticmethod
    def named(name: str, options: Mapping[str, Any], pretrained: bool, is_to_train: bool) -> "HuggingFaceModel":
        """Only `train` may give a backbone a new head. No code that comes with the model runs."""
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **options)
        kind: Any = getattr(transformers, (config.architectures or [""])[0], None)
        if kind is None or not any(ending in kind.__name__ for ending in _TASKS):
            if not is_to_train and pretrained:
                raise CommandError(f"hf:{name} has no head for classes, masks or objects. Train it first.")
            kind = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
        if pretrained:
            network, report = kind.from_pretrained(name, config=config, output_loading_info=True)
            if (missing := sorted(report["missing_keys"])) and not is_to_train:
                raise CommandError(f"The weights of hf:{name} lack {missing[0]}, which would be random.")
        else:
            network = kind(config)
        return HuggingFaceModel(network, processor_of(name))

    def _config_from(self, processor: Any) -> dict[str, Any]:
        size, channels = {key: value for key, value in dict(processor.size).items() if value}, self._channel_count()
        is_normalised = getattr(processor, "do_normalize", False)
        means = (
            {"mean": processor.image_mean, "std": processor.image_std} if is_normalised else {"mean": [0], "std": [1]}
        )
        side = size.get("shortest_edge") or size.get("height") or size["max_height"]
        if self.task == "objects":
            fit = {"longest": size.get("longest_edge", side), "stretches": "height" in size}
            return image_config(channels, side, means, **fit)
        if self.task == "masks":
            return image_config(channels, side if self.network.config.model_type != "segformer" else CROP_SIDE, means)
        # ConvNeXt's processor crops by a fraction, and stops at 384 pixels.
        share = getattr(processor, "crop_pct", None) or 1.0
        crop = processor.crop_size["height"] if getattr(processor, "do_center_crop", False) else side
        share, is_squashed = (
            (crop / side * share if side < 384 else crop / side),
            "height" in size or (share != 1 and side >= 384),
        )
        how = {"crop_mode": "squash" if is_squashed else "center", "crop_pct": share}
        return image_config(
            channels, crop, means, interpolation=_INTERPOLATIONS.get(processor.resample, "bicubic"), **how
        )

    def _channel_count(self) -> int:
        return getattr(self.network.config, "num_channels", 3)

    def with_classes(self, count: int) -> Model:
        config = copy.deepcopy(self.network.config)
        config.id2label = {index: f"LABEL_{index}" for index in range(count)}
        return HuggingFaceModel(type(self.network)(config), self.processor)

    def prepare_training(self) -> None:
        if getattr(self.network, "auxiliary_head", None) is not None:
            self.network.auxiliary_head, self.network.config.use_auxiliary_head = None, False

    def _write(self, folder: Path) -> None:
        config = self.network.config
        config.id2label = {index: self.labels.names.get(index, f"LABEL_{index}") for index in range(self.labels.count)}
        config.label2id = {name: index for index, name in config.id2label.items()}
        if self.channels != self._channel_count():
            config.num_channels = self.channels
        self.network.save_pretrained(folder)


def processor_of(name: str) -> Any:
    return transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
