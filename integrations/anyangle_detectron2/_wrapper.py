"""The core's wrapper, for any model that is called as Detectron2's are."""

from collections.abc import Sequence

from torch import nn

from anyangle import Route
from anyangle.extend import Detectron2Detectors, WrapperSettings, unwrap, wrap_as


def wrap_detector[Model: nn.Module](
    model: Model,
    views: str | Sequence[str] | Route = "c4",
    reduce: str = "confidence",
    iou_threshold: float = 0.5,
    keypoint_flip: Sequence[int] | None = None,
) -> Model:
    """`anyangle.wrap_detector` for a Detectron2 model, also for one of the user's own class.

    Args:
        keypoint_flip: For mirrors, as Detectron2's `create_keypoint_hflip_indices(dataset)` gives it.
    """
    if not isinstance(model, nn.Module) or isinstance(model, nn.parallel.DistributedDataParallel):
        raise TypeError(f"Expected a Detectron2 model, such as predictor.model, not a {type(model).__name__}.")
    return wrap_as(model, WrapperSettings.of(views, reduce, iou_threshold, keypoint_flip), Detectron2Detectors())


def unwrap_detector[Model: nn.Module](model: Model) -> Model:
    """Undo `wrap_detector` in place. A plain model is left alone."""
    return unwrap(model)
