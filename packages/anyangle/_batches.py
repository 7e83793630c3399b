"""Reading the batches that a user shows to a model."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from anyangle._checks import check_images
from anyangle._values.inputs import Inputs, Signature, as_inputs

_LABEL_KEYS = ("labels", "label")


def checked_batches(batches: Iterable[Any], model: nn.Module, signature: Signature) -> Iterator[tuple[Inputs, Any]]:
    """The inputs, in the model's device and type, and their labels as they came, or None."""
    if isinstance(batches, Tensor):
        check_images(batches)
        batches = batches.split(32)
    for number, batch in enumerate(batches):
        given, labels = [*batch, None][:2] if isinstance(batch, tuple | list) and batch else (batch, None)
        if isinstance(given, Mapping):
            given = dict(given)
            for key in _LABEL_KEYS:  # A map of labels may be one of the model's inputs.
                if key in given and not (key in signature.names and getattr(given[key], "ndim", 1) > 1):
                    labels = given.pop(key)
        elif not (isinstance(given, Tensor) and given.ndim > 4):
            check_images(given)
        inputs = as_inputs(given, signature)
        if not inputs.images.is_floating_point():
            raise TypeError(f"Batch {number} is {inputs.images.dtype}. Preprocess the images as for the model itself.")
        if not inputs.images.isfinite().all():
            raise ValueError(f"Batch {number} holds NaN or infinite values.")
        if inputs.count:
            yield _placed(inputs, next(model.parameters(), inputs.images)), labels


def _placed(inputs: Inputs, like: Tensor) -> Inputs:
    return inputs.with_tensors(lambda each: each.to(like) if each.is_floating_point() else each.to(like.device))
