"""Convolving with filters in oneDNN's own layout. `conv2d` reorders them in every call, which small inputs feel."""

import contextlib
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anyangle._tensors import Pair, Redirect, has_plain_values, is_autocast, pair


class Geometry(NamedTuple):
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1


def can_pack_for(maps: Tensor) -> bool:
    """Packed filters have no gradient, and no rule for any transform of torch's."""
    return (
        not torch.is_grad_enabled()
        and has_plain_values(maps)
        and type(maps) in (Tensor, nn.Parameter)
        and maps.is_cpu
        and maps.dtype == torch.float32
        and maps.numel() > 0
        and not is_autocast(maps)
        and torch.backends.mkldnn.is_available()
        and torch._C._get_mkldnn_enabled()
    )


class Filters:
    """A convolution whose weight no longer changes. The best layout depends on the input's shape."""

    def __init__(self, weight: Tensor, geometry: Geometry) -> None:
        self.weight, self.geometry = weight, geometry
        self._can_pack = can_pack_for(weight)
        self._packed: tuple[torch.Size, Tensor] | None = None

    def _fits(self, maps: Tensor) -> bool:
        """Otherwise `conv2d` would give another layout, or a better error."""
        is_channels_last = maps.ndim == 4 and maps.is_contiguous(memory_format=torch.channels_last)
        return is_channels_last and maps.shape[1] == self.weight.shape[1] * self.geometry.groups

    def __call__(self, maps: Tensor, bias: Tensor | None = None) -> Tensor:
        stride, padding, dilation, groups = self.geometry
        if not (self._can_pack and can_pack_for(maps) and self._fits(maps)):
            return F.conv2d(maps, self.weight, bias, stride, padding, dilation, groups)
        geometry = padding, stride, dilation, groups
        packed = self._packed  # Read once, since another thread may replace it.
        if packed is None or packed[0] != maps.shape:
            reordered = torch.ops.mkldnn._reorder_convolution_weight(self.weight, *geometry, maps.shape)
            packed = self._packed = maps.shape, reordered
        return torch.ops.mkldnn._convolution_pointwise.default(maps, packed[1], bias, *geometry, "none", [], "")


class PackedFilters:
    """Only for as long as the weights do not change. It fills as layers run, and a copy of it starts empty."""

    def __init__(self) -> None:
        self._filters: dict[tuple[int, Geometry], Filters] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedFilters, ()

    def in_use(self, images: Tensor) -> contextlib.AbstractContextManager[Any]:
        return Redirect(F.conv2d, self._conv2d) if can_pack_for(images) else contextlib.nullcontext()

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
        geometry = Geometry(pair(stride), pair(padding), pair(dilation), groups)
        key = id(weight), geometry  # The entry holds the weight, so its id stays its own.
        if key not in self._filters:
            self._filters[key] = Filters(weight, geometry)
        return self._filters[key](input, bias)
