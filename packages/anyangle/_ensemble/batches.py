"""Stacking and splitting batches of images, with the other arguments that come with them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from anyangle._tensors import even_step


def in_chunks(run: Callable[[Tensor, Any, Any], Any], most: int, images: Tensor, args: Any, kwargs: Any) -> Any:
    """A few images at a time: on a CPU, large maps leave the cache and fault in fresh pages."""
    count = len(images)
    step = even_step(count, most)
    if count <= step:
        return run(images, args, kwargs)

    def for_all_images(part: Tensor) -> Tensor:
        layout = torch.contiguous_format if part.is_contiguous() else torch.channels_last
        return torch.empty(count, *part.shape[1:], dtype=part.dtype, device=part.device, memory_format=layout)

    merged: list[Any] = []
    for start in range(0, count, step):
        rows = slice(start, start + step)
        outputs, structure = tree_flatten(run(images[rows], *for_rows((args, kwargs), rows, count)))
        merged = merged or tree_map_only(Tensor, for_all_images, outputs)
        for whole, part in zip(merged, outputs, strict=True):
            if isinstance(whole, Tensor):
                whole[rows] = part
    return tree_unflatten(merged, structure)


def for_rows(arguments: Any, rows: slice | Tensor, count: int) -> Any:
    """Cut down the arguments that have a value for each of `count` images."""
    return tree_map_only(Tensor, lambda each: each[rows] if each.ndim and len(each) == count else each, arguments)


def by_shape(batches: Sequence[Tensor]) -> list[list[int]]:
    """The indices of batches that can be stacked. Traced sizes can be compared but not hashed."""
    groups: list[list[int]] = []
    for index, batch in enumerate(batches):
        for group in groups:
            if batches[group[0]].shape[1:] == batch.shape[1:]:
                group.append(index)
                break
        else:
            groups.append([index])
    return groups


def check_one_map(owner: nn.Module, args: Any, kwargs: Any) -> None:
    if any(isinstance(leaf, Tensor) and leaf.ndim == 4 for leaf in tree_flatten((args, kwargs))[0]):
        raise ValueError(
            f"{type(owner).__name__} was given a second map or image, which would not turn with the "
            "first. Convert a module that takes one."
        )


def call_on_views(method: Callable[..., Any], batch: Tensor, images: Tensor, args: Any, kwargs: Any) -> Any:
    """Call a method on stacked views, repeating other arguments that have a value for each image."""

    def repeat(tensor: Tensor) -> Tensor:
        is_per_image = tensor.ndim > 0 and tensor.shape[0] == images.shape[0] > 0
        return torch.cat([tensor] * (batch.shape[0] // images.shape[0])) if is_per_image else tensor

    args, kwargs = tree_map_only(Tensor, repeat, (args, kwargs))
    return method(batch, *args, **kwargs)
