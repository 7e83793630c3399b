"""torchvision's classifiers, segmenters and detectors."""

from collections.abc import Mapping

from torch import nn

from anyangle._grafts import host_class
from anyangle._hosts.base import WHOLE, Host, Place, backbone_advice
from anyangle._hosts.detectors.base import Detectors
from anyangle._hosts.detectors.torchvision import TorchvisionDetectors
from anyangle._structure import Modules, holds, is_a, matches
from anyangle._tensors import Pair, pair

_DETECTORS = tuple(f"torchvision.models.detection.*.{name}" for name in ("GeneralizedRCNN", "RetinaNet", "FCOS", "SSD"))
_SEGMENTERS = ("torchvision.models.segmentation.*",)
_SHUFFLENET = ("torchvision.models.shufflenetv2.ShuffleNetV2",)
"""It pools with a function."""


class Torchvision(Host):
    classes = ("torchvision.models.*",)
    packages = ("torchvision.*",)

    def detectors(self, module: nn.Module) -> Detectors | None:
        return TorchvisionDetectors() if is_a(module, _DETECTORS) else None

    def detector_advice(self, module: nn.Module) -> str | None:
        return backbone_advice("model.backbone") if is_a(module, _DETECTORS) else None

    def backbones(self, model: nn.Module) -> list[str] | None:
        return ["backbone"] if is_a(model, _DETECTORS + _SEGMENTERS) and hasattr(model, "backbone") else None

    def gives_features(self, model: nn.Module) -> bool:
        extractors = ("*.IntermediateLayerGetter", "*.BackboneWithFPN", "*.SSD*FeatureExtractor*")
        return is_a(model, extractors)

    def end(self, modules: Modules) -> Place | None:
        return Place("after", "conv5") if is_a(modules[""], _SHUFFLENET) and "conv5" in modules else None

    def known_place(self, modules: Modules, suggested: Place | None) -> Place | None:
        model = modules[""]
        if is_a(model, _SEGMENTERS):
            return WHOLE if suggested == WHOLE else None
        if holds(model, nn.Unflatten):  # The user's head makes maps or lists of its own.
            return None
        is_pooled = suggested is not None and suggested.kind == "before" and hasattr(model, "avgpool")
        return suggested if is_pooled or is_a(model, _SHUFFLENET) else None

    def is_chain(self, module: nn.Module) -> bool:
        # A user's subclass may bring a forward of its own.
        return super().is_chain(module) or matches(host_class(module).forward.__module__, self.classes)

    def layouts(self, model: nn.Module) -> Mapping[str, str]:
        return {"*": "b c|b c h w"}

    def input_size(self, model: nn.Module) -> Pair | None:
        return pair(size) if (size := getattr(model, "image_size", None)) else None
