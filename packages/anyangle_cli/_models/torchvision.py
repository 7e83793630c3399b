"""torchvision's classifiers, segmenters and detectors, named as in `torchvision:fasterrcnn_resnet50_fpn`."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torchvision.models import get_model_builder, get_model_weights

from anyangle.extend import WRAPPER_KEY
from anyangle_cli._errors import CommandError
from anyangle_cli._files import write_json
from anyangle_cli._labels import Labels
from anyangle_cli._models.base import CROP_SIDE, Model, Task, image_config
from anyangle_cli._ownership import CONFIG, WEIGHTS

KEY = "torchvision"
"""In a saved folder's config: the builder's name."""
_TASKS: dict[str, Task] = {"detection": "objects", "segmentation": "masks"}


class TorchvisionModel(Model):
    def __init__(self, name: str, options: Mapping[str, Any], pretrained: bool, keys: Any = None) -> None:
        builder, weights = get_model_builder(name), get_model_weights(name).DEFAULT
        family = builder.__module__.split(".")[2]
        if family in ("video", "optical_flow", "quantization"):
            raise CommandError(f"torchvision:{name} gives no classes, masks or objects for an image.")
        self.builder, self.options, self.task = name, dict(options), _TASKS.get(family, "classes")
        if self.task == "masks" and any("aux_classifier." in key for key in keys or ()):
            self.options["aux_loss"] = True
        no_download = {"weights_backbone": None} if "weights_backbone" in inspect.signature(builder).parameters else {}
        self.network = builder(weights=weights if pretrained else None, **no_download, **self.options)
        names = weights.meta["categories"]
        count = self.options.get("num_classes", len(names))
        self.labels = Labels.named(names) if count == len(names) else Labels(count, {}, {})
        self.keypoint_names = weights.meta.get("keypoint_names", ()) if pretrained else ()
        how = vars(weights.transforms())
        if self.task == "classes":
            crop = {
                "crop_pct": how["crop_size"][0] / how["resize_size"][0],
                "interpolation": how["interpolation"].value,
            }
            self.config = image_config(3, how["crop_size"][0], how, **crop)
        elif self.task == "masks":
            self.config = image_config(3, CROP_SIDE, how)
        else:  # A detector resizes and normalises by itself.
            self.config = image_config(3, 0, {"mean": [0], "std": [1]})

    def with_classes(self, count: int) -> Model:
        return TorchvisionModel(self.builder, {**self.options, "num_classes": count}, pretrained=False)

    def prepare_training(self) -> None:
        for name in ("aux_classifier", "AuxLogits", "aux1", "aux2"):
            if getattr(self.network, name, None) is not None:
                setattr(self.network, name, None)
                self.network.aux_logits = False

    def notes(self) -> dict[str, Any]:
        wrapper = getattr(self.network, WRAPPER_KEY, None)
        return super().notes() | ({WRAPPER_KEY: wrapper.to_dict()} if wrapper else {})

    def _write(self, folder: Path) -> None:
        # Pretrained weights change these in the builder.
        options = {
            name: getattr(self.network, name)
            for name in ("aux_logits", "transform_input")
            if self.task == "classes" and hasattr(self.network, name)
        }
        options = self.options | options | {"num_classes": self.labels.count}
        options.pop("aux_loss", None)
        write_json(folder / CONFIG, {KEY: self.builder, "options": options})
        save_file({key: value.clone() for key, value in self.network.state_dict().items()}, folder / WEIGHTS)
