"""A detector on an image at its own size."""

from torch import Tensor

from anyangle.extend import (
    WRAPPER_KEY,
    Objects,
    Pair,
    exact_frames,
    inverse,
    objects_in,
    own_frame,
    resized,
    size_of,
    turn_maps,
)
from anyangle_cli._models.base import Model
from anyangle_cli._reading.bands import normalised


def input_size(model: Model, size: Pair) -> Pair:
    """The shorter side gets the model's size, as far as the longer one allows."""
    shortest = model.config["input_size"][1]
    if model.config.get("stretches"):
        return shortest, shortest
    factor = min(shortest / min(size), model.config.get("longest", 10**9) / max(size)) if shortest else 1
    return max(1, int(size[0] * factor + 0.5)), max(1, int(size[1] * factor + 0.5))


def detector_input(model: Model, values: Tensor) -> Tensor:
    """From channels of about 0 to 1. Nodata becomes the mean of the rest."""
    if values.isnan().any():
        values = values.where(~values.isnan(), values.nanmean((1, 2), keepdim=True).nan_to_num())
    if (size := input_size(model, size_of(values))) != size_of(values):
        values = resized(values[None], size)[0]
    return normalised(values[model.config.get("order") or slice(None)], model.config)


def detected(model: Model, values: Tensor) -> Objects:
    """A wrapped model's image is resized in its own frame, or the rounding would differ at each turn."""
    frame = own_frame(values.nan_to_num(), exact_frames(model.network))
    values = turn_maps(frame, values)
    objects = objects_in(model.network, detector_input(model, values).to(model.device))
    flip = getattr(getattr(model.network, WRAPPER_KEY, None), "keypoint_flip", None)
    return objects.resized(size_of(values)).turned(inverse(frame), flip)
