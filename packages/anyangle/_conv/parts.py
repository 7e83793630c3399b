"""A whole layer: each kind of filter runs as a convolution of its own, and the channels go back in order."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anyangle._conv.filters import Share
from anyangle._conv.kept import KeptBanks
from anyangle._conv.pooled import Bank, PooledConv, channels_first, channels_last, joined
from anyangle._onednn import Filters
from anyangle._tensors import Pair, at_least_float32, in_layout_of, is_autocast


class Part(NamedTuple):
    share: Share
    conv: PooledConv


@dataclass
class Layer:
    parts: list[Part]
    padding: Pair
    groups: int
    dtype: torch.dtype

    def _chosen(self, kinds: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        """The filters in the order of their kinds: all, and for each part."""
        order = (kinds.long() * len(kinds) + torch.arange(len(kinds), device=kinds.device)).argsort()
        return order, order.split([part.share.filters for part in self.parts])

    def banks(self, weight: Tensor, kinds: Tensor) -> list[Bank]:
        banks: list[Bank] = []
        with torch.autocast(weight.device.type, enabled=False) if is_autocast(weight) else contextlib.nullcontext():
            for (_, conv), chosen in zip(self.parts, self._chosen(kinds)[1], strict=True):
                own = weight if len(self.parts) == 1 else weight.index_select(0, chosen)
                bank = conv.bank(at_least_float32(own)).to(self.dtype).unbind()
                banks.append([Filters(each, conv.term_geometry()) for each in bank])
        return banks

    def padded(self, input: Tensor) -> Tensor:
        (above, left), pixels = self.padding, channels_last(input.to(self.dtype))
        return (F.pad(pixels, (0, 0, left, left, above, above)) if above or left else pixels).contiguous()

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

    def run(
        self, input: Tensor, weight: Tensor, kinds: Tensor, find_winners: bool, kept: KeptBanks | None = None
    ) -> list[Tensor]:
        """The output and, if asked, the winners of each part."""
        banks = self.banks(weight, kinds) if kept is None else kept.get(self, weight, kinds, self.banks)
        order, by_part = self._chosen(kinds)
        outputs, winners = [], []
        for (_, conv), bank, (pixels, _) in zip(
            self.parts, banks, self._read(self.padded(input), by_part), strict=True
        ):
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
        padded, grad = self.padded(input), channels_last(grad).contiguous()
        if len(self.parts) > 1:
            grad = _select_channels(grad, order)
        grad_padded = at_least_float32(torch.zeros_like(padded)) if needs[0] else None
        grad_filters = []
        for (_, conv), bank, (pixels, channels), found, grad_part in zip(
            self.parts,
            self.banks(weight, kinds),
            self._read(padded, by_part),
            winners,
            grad.split([part.share.filters for part in self.parts], 3),
            strict=True,
        ):
            is_gathered = grad_padded is not None and channels is not None
            grad_pixels = at_least_float32(torch.zeros_like(pixels)) if is_gathered else grad_padded
            grad_bank = conv.unpool(pixels, bank, found, grad_part.contiguous(), grad_pixels, needs[1])
            if grad_bank is not None:
                grad_filters.append(conv.unbank(grad_bank))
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
    # Along the last axis, index_select is several times slower.
    return pixels.gather(3, channels.expand(*pixels.shape[:3], -1))


class PoolVariants(torch.autograd.Function):
    """Keeps the input and the weight, as a plain convolution does, and one byte for each pooled output."""

    @staticmethod
    def forward(input: Tensor, weight: Tensor, kinds: Tensor, layer: Layer) -> tuple[Tensor, ...]:
        output, *winners = layer.run(input, weight, kinds, find_winners=True)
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
