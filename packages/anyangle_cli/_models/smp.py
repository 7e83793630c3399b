"""The segmenters of segmentation_models_pytorch, named as in `smp:Unet/resnet18`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import timm

import anyangle_timm  # noqa: F401
from anyangle_cli._errors import CommandError, needing
from anyangle_cli._labels import Labels
from anyangle_cli._models.base import CROP_SIDE, IMAGENET, Model, image_config

with needing("segment"):
    import segmentation_models_pytorch as smp

_TIMM = "tu-"


class SmpModel(Model):
    task = "masks"

    def __init__(self, network: Any) -> None:
        self.network, settings = network, network.config
        encoder = settings["encoder_name"].removeprefix(_TIMM)
        cfg = timm.get_pretrained_cfg(encoder) if settings["encoder_name"].startswith(_TIMM) else None
        self.has_fixed_size = getattr(network.encoder, "is_fixed_input_size", False)
        side = network.encoder.input_size[-1] if self.has_fixed_size else CROP_SIDE
        self.config = image_config(settings["in_channels"], side, vars(cfg) if cfg else IMAGENET)
        self.labels = Labels(settings["classes"], {}, {})
        if settings.get("activation") not in (None, "identity", "logsoftmax"):
            raise CommandError(f"The command needs logits, and this model ends in {settings['activation']}.")

    @staticmethod
    def named(name: str, options: Mapping[str, Any], pretrained: bool, keys: Any = None) -> "SmpModel":
        """timm's encoder of that name comes first, unless the user's weights are those of smp's own."""
        decoder, _, encoder = name.partition("/")
        if not encoder:
            raise CommandError(f"smp:{name} needs a decoder and an encoder, as in smp:Unet/resnet18.")
        is_smps_own = keys is not None and not any("encoder.model." in key for key in keys)
        if timm.is_model(encoder) and not is_smps_own:
            encoder = _TIMM + encoder
        weights = (encoder.startswith(_TIMM) or "imagenet") if pretrained else None
        return SmpModel(smp.create_model(decoder, encoder, **{"encoder_weights": weights, "classes": 2, **options}))

    def with_classes(self, count: int) -> Model:
        return SmpModel(type(self.network)(**self.network.config | {"classes": count, "encoder_weights": None}))

    def _write(self, folder: Path) -> None:
        self.network.config.update(in_channels=self.channels, classes=self.labels.count, encoder_weights=None)
        self.network.save_pretrained(folder)
