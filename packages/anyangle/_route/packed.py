"""Frozen filters in oneDNN's own layout. Otherwise each call reorders them: a quarter of a small one's time."""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anyangle._tensors import Redirect, is_autocast, is_eager, pair


class PackedFilters:
    """Only for weights that never change. It fills as layers run, and a copy of it starts empty."""

    def __init__(self) -> None:
        self._packed: dict[int, tuple[Tensor, Tensor]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedFilters, ()

    def in_use(self, images: Tensor) -> contextlib.AbstractContextManager[Any]:
        is_plain = images.is_cpu and images.dtype == torch.float32 and not is_autocast(images) and is_eager()
        has_onednn = torch.backends.mkldnn.is_available() and torch._C._get_mkldnn_enabled()
        return Redirect(F.conv2d, self._conv2d) if is_plain and has_onednn else contextlib.nullcontext()

    def _conv2d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        if not isinstance(weight, nn.Parameter) or isinstance(padding, str):
            return F.conv2d(input, weight, bias, stride, padding, dilation, groups)
        geometry = pair(padding), pair(stride), pair(dilation), groups
        if id(weight) not in self._packed:  # The entry holds the weight, so its id stays its own.
            self._packed[id(weight)] = weight, torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry)
        return torch.ops.mkldnn._convolution_pointwise(
            input, self._packed[id(weight)][1], bias, *geometry, "none", [], ""
        )
