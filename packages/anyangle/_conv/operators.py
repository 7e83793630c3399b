"""Under `torch.compile` on a CPU, a layer is one operator each way.

Traced, it would hold all terms of the whole input at once, and transform its weights in every call.
An operator works in tiles whatever the input's size, and keeps its weights.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from anyangle._conv.dft import DftConv
from anyangle._conv.filters import Share
from anyangle._conv.fused import FusedBackward, FusedForward
from anyangle._conv.kept import KeptBanks
from anyangle._conv.parts import Layer, Part
from anyangle._conv.plain import PlainConv
from anyangle._conv.pooled import PooledConv, channels_first, channels_last
from anyangle._conv.stacked import StackedConv
from anyangle._conv.symmetries import SYMMETRIES

_KEPT = WeakIdKeyDictionary()
"""For each weight, since an operator cannot be handed its module."""


def suits(layer: Layer, input: Tensor) -> bool:
    """An exported graph must hold only torch's own operators."""
    is_compiled = torch.compiler.is_compiling() and not torch.compiler.is_exporting()
    return is_compiled and input.is_cpu and any(isinstance(part.conv, DftConv) for part in layer.parts)


class OperatorLayer(Layer):
    """Its input is padded already, which the compiler fuses with the step before."""

    def _numbers(self) -> list[int]:
        first = self.parts[0].conv
        numbers = [*first.stride, *first.dilation, self.groups]
        for share, conv in self.parts:
            kind = SYMMETRIES.index(conv.symmetry) + 1 if isinstance(conv, DftConv | StackedConv) else 0
            numbers += [kind, int(isinstance(conv, DftConv)), share.filters, share.groups, int(share.reads_all_groups)]
        return numbers

    def run(
        self, input: Tensor, weight: Tensor, kinds: Tensor, find_winners: bool, kept: KeptBanks | None = None
    ) -> list[Tensor]:
        output, *winners = torch.ops.anyangle.pool(channels_last(input), weight, kinds, self._numbers(), find_winners)
        return [channels_first(output), *winners]

    def backward(
        self, input: Tensor, weight: Tensor, kinds: Tensor, winners: list[Tensor], grad: Tensor, needs: Sequence[bool]
    ) -> tuple[Tensor | None, Tensor | None]:
        pixels, grad = channels_last(input), channels_last(grad).contiguous()
        grads = torch.ops.anyangle.unpool(pixels, weight, kinds, self._numbers(), winners, grad, list(needs))
        return channels_first(grads[0]) if needs[0] else None, grads[-1] if needs[1] else None


def _layer(pixels: Tensor, weight: Tensor, numbers: Sequence[int], fused: type[DftConv] = FusedForward) -> Layer:
    geometry, parts = (int(weight.shape[-1]), (numbers[0], numbers[1]), (numbers[2], numbers[3])), []
    for kind, is_dft, filters, groups, reads_all_groups in itertools.batched(numbers[5:], 5):
        conv: PooledConv = PlainConv(*geometry, groups)
        if kind:
            conv = (fused if is_dft else StackedConv)(*geometry, groups, SYMMETRIES[kind - 1])
        parts.append(Part(Share(filters, groups, bool(reads_all_groups)), conv))
    return Layer(parts, (0, 0), numbers[4], pixels.dtype)


def _pool(pixels: Tensor, weight: Tensor, kinds: Tensor, numbers: list[int], find_winners: bool) -> list[Tensor]:
    if find_winners:  # The weights are about to change.
        _KEPT.pop(weight, None)
    kept = None if find_winners else _KEPT.setdefault(weight, KeptBanks())
    output, *winners = _layer(pixels, weight, numbers).run(channels_first(pixels), weight, kinds, find_winners, kept)
    return [each.contiguous() for each in (channels_last(output), *winners)]


def _pool_shapes(pixels: Tensor, weight: Tensor, kinds: Tensor, numbers: list[int], find_winners: bool) -> list[Tensor]:
    parts = _layer(pixels, weight, numbers).parts
    cells = pixels.shape[0], *parts[0].conv.output_size(pixels)
    widths = [0 if isinstance(conv, PlainConv) else share.filters for share, conv in parts if find_winners]
    return [pixels.new_empty(*cells, len(weight)), *(kinds.new_empty(*cells, width) for width in widths)]


def _unpool(
    pixels: Tensor,
    weight: Tensor,
    kinds: Tensor,
    numbers: list[int],
    winners: list[Tensor],
    grad: Tensor,
    needs: list[bool],
) -> list[Tensor]:
    layer = _layer(pixels, weight, numbers, FusedBackward)
    for_input, for_weight = layer.backward(channels_first(pixels), weight, kinds, winners, channels_first(grad), needs)
    grads = [] if for_input is None else [channels_last(for_input).to(pixels.dtype)]
    grads += [] if for_weight is None else [for_weight.to(weight.dtype)]
    return [each.contiguous() for each in grads]


def _unpool_shapes(
    pixels: Tensor,
    weight: Tensor,
    kinds: Tensor,
    numbers: list[int],
    winners: list[Tensor],
    grad: Tensor,
    needs: list[bool],
) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in itertools.compress((pixels, weight), needs)]


_LIBRARY = torch.library.Library("anyangle", "DEF")  # `custom_op` would add a tenth to the time of our import.
for _name, _kernel, _shapes in (("pool", _pool, _pool_shapes), ("unpool", _unpool, _unpool_shapes)):
    _LIBRARY.define(_name + torch.library.infer_schema(_kernel, mutates_args=()), tags=torch.Tag.needs_exact_strides)
    _LIBRARY.impl(_name, _kernel, "CPU")
    _LIBRARY.impl(_name, _shapes, "Meta")
