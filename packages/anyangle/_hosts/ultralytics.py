"""Ultralytics' YOLO models."""

from typing import Any

from torch import nn

from anyangle._hosts.base import Host
from anyangle._structure import is_a

_DETECTION_HEADS = ("ultralytics.nn.modules.head.Detect", "ultralytics.nn.modules.head.RTDETRDecoder")


class Ultralytics(Host):
    classes = packages = ("ultralytics.*",)

    def detector_advice(self, module: nn.Module) -> str | None:
        if not is_a(module, _DETECTION_HEADS):
            return None
        return (
            "Give wrap_detector a function that calls it. FRPC works on its backbone, and so do ensembles around "
            "single stages, with FME(layers=...)."
        )

    def backbones(self, model: Any) -> list[str] | None:
        """One Sequential holds the layers of the backbone, and then those of the head."""
        if not is_a(model, ("ultralytics.nn.tasks.BaseModel",)):
            return None
        return [f"model.{index}" for index in range(len(model.yaml["backbone"]))]
