"""The models of segmentation_models_pytorch."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from anyangle._grafts import Graft
from anyangle._hosts.base import HOW_TO_OPEN, WHOLE, Host, Place
from anyangle._structure import Modules, is_a

_MODELS = ("segmentation_models_pytorch.base.model.SegmentationModel",)
_VIEWLESS_DECODERS = ("unet", "unetplusplus", "fpn", "linknet", "pspnet", "deeplabv3", "upernet", "segformer")


class SavesConverted(Graft):
    """`Unet.from_pretrained` passes over keys that it does not know. It does stop at an unknown encoder."""

    config: dict[str, Any]

    def _save_pretrained(self, save_directory: Path) -> None:
        super()._save_pretrained(save_directory)  # type: ignore[misc]
        config = self.config | {"encoder_name": HOW_TO_OPEN, "_encoder_name": self.config["encoder_name"]}
        (save_directory / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")


class SegmentationModels(Host):
    classes = ("segmentation_models_pytorch.*",)
    packages = (*classes, "timm.*", "torchvision.*")
    any_layout = (
        "segmentation_models_pytorch.base.*",
        *(f"segmentation_models_pytorch.decoders.{name}.*" for name in _VIEWLESS_DECODERS),
        *(f"segmentation_models_pytorch.encoders.{name}" for name in ("resnet", "timm_universal")),
        "torchvision.models.resnet",
    )

    def backbones(self, model: nn.Module) -> list[str] | None:
        return ["encoder"] if is_a(model, _MODELS) else None

    def gives_features(self, model: nn.Module) -> bool:
        return is_a(model, ("segmentation_models_pytorch.encoders.*",))

    def end_without_pool(self, modules: Modules) -> Place | None:
        return WHOLE if is_a(modules[""], _MODELS) else None

    def known_place(self, modules: Modules, suggested: Place | None) -> Place | None:
        return WHOLE if is_a(modules[""], _MODELS) else None

    def layouts(self, model: nn.Module) -> Mapping[str, str]:
        return {"*": "b c|b c h w"}

    def model_grafts(self, model: nn.Module) -> list[type[Graft]]:
        return [SavesConverted] if is_a(model, _MODELS) else []

    def open_folder(self, folder: Path, config: dict[str, Any]) -> tuple[nn.Module, dict[str, Tensor]] | None:
        if "_model_class" not in config:
            return None
        import segmentation_models_pytorch
        from safetensors.torch import load_file

        options = {key: value for key, value in config.items() if not key.startswith("_")}
        options |= {"encoder_name": config.get("_encoder_name", config["encoder_name"]), "encoder_weights": None}
        model = getattr(segmentation_models_pytorch, config["_model_class"])(**options)
        return model, load_file(folder / "model.safetensors")
