"""Reading the batches that a user shows to a model."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from anyangle._checks import check_images


def checked_batches(batches: Iterable[Any], model: nn.Module) -> Iterator[tuple[Tensor, Any]]:
    """The images, in the model's device and type, and their labels as they came, or None."""
    if isinstance(batches, Tensor):
        check_images(batches)
        batches = batches.split(32)
    like = next(model.parameters())
    for number, batch in enumerate(batches):
        parts: list[Any] = [*batch, None] if isinstance(batch, tuple | list) and batch else [batch, None]
        images, labels = parts[:2]
        check_images(images)
        if not images.is_floating_point():
            raise TypeError(f"Batch {number} is {images.dtype}. Preprocess the images as for the model itself.")
        if not images.isfinite().all():
            raise ValueError(f"Batch {number} holds NaN or infinite values.")
        if len(images):
            yield images.to(like), labels
