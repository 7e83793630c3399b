"""Detectron2's backbones. Their batches are padded at the bottom and right, and their heads expect the plain grid."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from anyangle._hosts.base import WHOLE, Host, Place
from anyangle._hosts.detectors.base import Detectors
from anyangle._hosts.detectors.detectron2 import BACKBONES, Detectron2Detectors, bottom_up_networks
from anyangle._structure import Modules, is_a
from anyangle._views.grids import Lattice


class Detectron2(Host):
    classes = packages = ("detectron2.*",)
    any_layout = packages

    def is_stock(self, model: nn.Module) -> bool:
        """Whoever wrote a backbone, its interface says what it gives."""
        return is_a(model, BACKBONES)

    def detectors(self, module: nn.Module) -> Detectors | None:
        holds_backbone = any(is_a(child, BACKBONES) for child in module.children())
        return Detectron2Detectors() if holds_backbone and not is_a(module, BACKBONES) else None

    def detector_advice(self, module: nn.Module) -> str | None:
        if self.detectors(module) is None:
            return None
        return (
            f"FME goes around its bottom-up network, {bottom_up_networks(module)[0]!r}, through "
            "anyangle_detectron2.convert_detector. anyangle_detectron2.wrap_detector turns or routes all of it."
        )

    def backbones(self, model: nn.Module) -> list[str] | None:
        return bottom_up_networks(model) or None

    def gives_features(self, model: nn.Module) -> bool:
        return is_a(model, BACKBONES)

    def align(self, model: nn.Module) -> str:
        return "host" if is_a(model, BACKBONES) else "none"

    def lattice(self, model: Any, version: int) -> Lattice | None:
        """Odd kernels lie alike from both ends at sizes stride·k + 1. Networks of patches ask for multiples."""
        if not is_a(model, BACKBONES):
            return None
        stride = max(shape.stride for shape in model.output_shape().values())
        multiple = getattr(model, "size_divisibility", 0)  # Swin's raises AttributeError.
        stem = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
        if version > 1 and multiple <= 1 and stem is not None and stem.kernel_size == stem.stride != (1, 1):
            multiple = stride  # ViTDet does not say so itself.
        return Lattice(multiple, 0, multiple if version > 1 else 1) if multiple > 1 else Lattice(stride, 1)

    def end(self, modules: Modules) -> Place | None:
        return WHOLE if is_a(modules[""], BACKBONES) else None

    def known_place(self, modules: Modules, suggested: Place | None) -> Place | None:
        return WHOLE

    def layouts(self, model: nn.Module) -> Mapping[str, str]:
        return {"*": "b|b c|b c h w"}
