"""A whole layer: each kind of filter runs as a convolution of its own, and the channels go back in order."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anyangle._conv.filters import Share
from anyangle._conv.pooled import PooledConv, channels_first, channels_last, joined
from anyangle._tensors import Pair, at_least_float32, in_layout_of, is_autocast


class Part(NamedTuple):
    share: Share
    conv: PooledConv | None
    """None for the plain filters."""


@dataclass
class Layer:
    parts: list[Part]
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int
    dtype: torch.dtype

    def _chosen(self, kinds: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        """The filters in the order of their kinds: all, and for each part."""
        order = (kinds.long() * len(kinds) + torch.arange(len(kinds), device=kinds.device)).argsort()
        return order, order.split([part.share.filters for part in self.parts])

    def banks(self, weight: Tensor, kinds: Tensor) -> list[Tensor]:
        banks = []
        with torch.autocast(weight.device.type, enabled=False) if is_autocast(weight) else contextlib.nullcontext():
            for (_, conv), chosen in zip(self.parts, self._chosen(kinds)[1], strict=True):
                own = weight if len(self.parts) == 1 else weight.index_select(0, chosen)
                banks.append((own if conv is None else conv.bank(at_least_float32(own))).to(self.dtype))
        return banks

    def _padded(self, input: Tensor) -> Tensor:
        above, left = self.padding
        return F.pad(channels_last(input.to(self.dtype)), (0, 0, left, left, above, above)).contiguous()

    def _read(self, pixels: Tensor, by_part: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Each part's input, and which channels those are if not all."""
        filters = sum(part.share.filters for part in self.parts)
        for (share, _), chosen in zip(self.parts, by_part, strict=True):
            if share.reads_all_groups:
                yield pixels, None
            else:
                read = chosen[:: share.filters // share.groups] // (filters // self.groups)
                channels = torch.arange(pixels.shape[3], device=read.device).view(self.groups, -1)[read].flatten()
                yield _select_channels(pixels, channels), channels

    def forward(self, input: Tensor, banks: list[Tensor], kinds: Tensor, find_winners: bool) -> list[Tensor]:
        """The output and, if asked, the winners of each pooled part."""
        order, by_part = self._chosen(kinds)
        outputs, winners = [], []
        for (share, conv), bank, (pixels, _) in zip(
            self.parts, banks, self._read(self._padded(input), by_part), strict=True
        ):
            if conv is None:
                plain = F.conv2d(channels_first(pixels), bank, None, self.stride, 0, self.dilation, share.groups)
                outputs.append(channels_last(plain))
            else:
                best, *found = conv.pool(pixels, bank, find_winners)
                outputs.append(best)
                winners += found
        output = joined(outputs, 3)
        if len(outputs) > 1:
            output = _select_channels(output, order.argsort())
        return [in_layout_of(channels_first(output), input), *winners]

    def backward(
        self, input: Tensor, weight: Tensor, kinds: Tensor, winners: list[Tensor], grad: Tensor, needs: Sequence[bool]
    ) -> tuple[Tensor | None, Tensor | None]:
        order, by_part = self._chosen(kinds)
        padded, grad = self._padded(input), channels_last(grad).contiguous()
        if len(self.parts) > 1:
            grad = _select_channels(grad, order)
        grad_padded = at_least_float32(torch.zeros_like(padded)) if needs[0] else None
        grad_filters, found = [], iter(winners)
        for (share, conv), bank, (pixels, channels), grad_part in zip(
            self.parts,
            self.banks(weight, kinds),
            self._read(padded, by_part),
            grad.split([part.share.filters for part in self.parts], 3),
            strict=True,
        ):
            is_gathered = grad_padded is not None and channels is not None
            grad_pixels = at_least_float32(torch.zeros_like(pixels)) if is_gathered else grad_padded
            if conv is None:
                geometry = (None, self.stride, (0, 0), self.dilation, False, (0, 0), share.groups, (*needs, False))
                own, grad_bank, _ = torch.ops.aten.convolution_backward(
                    channels_first(grad_part.contiguous()), channels_first(pixels), bank, *geometry
                )
                if grad_pixels is not None:
                    grad_pixels.add_(channels_last(own))
            else:
                grad_bank = conv.unpool(pixels, bank, next(found), grad_part.contiguous(), grad_pixels, needs[1])
            if needs[1]:
                grad_filters.append(at_least_float32(grad_bank) if conv is None else conv.unbank(grad_bank))
            if grad_padded is not None and channels is not None and grad_pixels is not None:
                grad_padded.flatten(0, 2).index_add_(1, channels, grad_pixels.flatten(0, 2))

        grad_input = grad_weight = None
        if grad_padded is not None:
            inner = grad_padded.narrow(1, self.padding[0], input.shape[2]).narrow(2, self.padding[1], input.shape[3])
            grad_input = in_layout_of(channels_first(inner), input)
        if needs[1]:
            grad_weight = joined(grad_filters, 0)
            if len(self.parts) > 1:
                grad_weight = grad_weight.index_select(0, order.argsort())
        return grad_input, grad_weight


def _select_channels(pixels: Tensor, channels: Tensor) -> Tensor:
    # index_select is several times faster on a matrix.
    return pixels.flatten(0, 2).index_select(1, channels).view(*pixels.shape[:3], len(channels))


class PoolVariants(torch.autograd.Function):
    """Keeps the input and the weight, as a plain convolution does, and one byte for each pooled output."""

    @staticmethod
    def forward(input: Tensor, weight: Tensor, kinds: Tensor, layer: Layer) -> tuple[Tensor, ...]:
        output, *winners = layer.forward(input, layer.banks(weight, kinds), kinds, find_winners=True)
        # Autograd forbids changing a Function's output in place if it is a view, and hosts do so.
        return output.detach(), *winners

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        *tensors, ctx.layer = inputs
        ctx.save_for_backward(*tensors, *output[1:])
        ctx.mark_non_differentiable(*output[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, kinds, *winners = ctx.saved_tensors
        return *ctx.layer.backward(input, weight, kinds, winners, grad, ctx.needs_input_grad[:2]), None, None
