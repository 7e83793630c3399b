"""Transformed weights, kept between inference calls on a CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anyangle._conv.pooled import Bank
from anyangle._tensors import has_plain_values


class KeptBanks:
    """Each call compares the weights with a copy: fused optimisers and writes to `.data` leave no other trace.

    On an accelerator that would make the host wait, so nothing is kept there.
    """

    def __init__(self) -> None:
        self._entry: tuple[Any, Tensor, Tensor, list[Bank]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptBanks, ()

    def clear(self) -> None:
        self._entry = None

    def get(self, key: Any, weight: Tensor, kinds: Tensor, make: Callable[[Tensor, Tensor], list[Bank]]) -> list[Bank]:
        """`key` holds all else that `make` depends on."""
        if not weight.is_cpu or not has_plain_values(weight):
            return make(weight, kinds)
        key, words = (key, weight.shape, weight.stride(), weight.dtype), _words(weight)
        entry = self._entry  # Read once, since another thread may replace it.
        if entry is None or entry[0] != key or not torch.equal(entry[1], kinds) or not torch.equal(entry[2], words):
            entry = self._entry = key, kinds.clone(), words.clone(), make(weight.detach().clone(), kinds)
        return entry[3]


def _words(weight: Tensor) -> Tensor:
    """Its bits, in the widest integers that fit, which compare fastest."""
    values = (weight if weight.is_contiguous() else weight.permute(0, 2, 3, 1)).detach().flatten()
    is_aligned = values.nbytes % 8 == 0 and values.storage_offset() * values.itemsize % 8 == 0
    return values.view(torch.int64 if is_aligned else torch.uint8)
