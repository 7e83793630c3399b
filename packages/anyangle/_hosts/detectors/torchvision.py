"""torchvision's detectors take a list of images, and give a list of dicts."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from anyangle._hosts.detectors.base import Detectors, Parts, Shot, shot_of
from anyangle._objects.merge import Limits
from anyangle._objects.values import MAIN


class TorchvisionDetectors(Detectors):
    def shots(self, images: Any, targets: Any = None) -> list[Shot]:
        return [shot_of(image) for image in images]

    def detect(self, model: Any, plain: Callable[..., Any], shot: Shot) -> Parts:
        return super().detect(model, lambda image: plain([image])[0], shot)

    def output(self, model: Any, found: Sequence[Parts], shots: Sequence[Shot]) -> Any:
        return [dict(parts[MAIN].fields) for parts in found]

    def limits(self, model: Any) -> Limits:
        head = getattr(model, "roi_heads", model)
        return Limits(max(head.score_thresh, 0), head.detections_per_img)

    def backbone(self, model: Any) -> nn.Module | None:
        return getattr(model.backbone, "body", model.backbone)

    def normalised(self, model: Any, image: Tensor) -> Tensor:
        return model.transform.normalize(image)

    def has_keypoints(self, model: Any) -> bool:
        return hasattr(model, "roi_heads") and model.roi_heads.has_keypoint()
