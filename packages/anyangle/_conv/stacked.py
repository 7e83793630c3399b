"""Pooling by convolving with every variant."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from anyangle._conv.pooled import PooledConv, channels_first, largest
from anyangle._conv.symmetries import Symmetry
from anyangle._tensors import constant


@dataclass
class StackedConv(PooledConv):
    """It wins where there are too few channels to pay for the transforms."""

    symmetry: Symmetry

    def _terms(self) -> int:
        # A depthwise layer stays depthwise only if each variant runs apart, and backends run that far faster.
        return 1 if self.groups == 1 else self.symmetry.order

    def bank(self, weight: Tensor) -> Tensor:
        sources = constant(self.symmetry.variants, self.size, torch.long, weight.device)
        # Moving whole planes is much faster than gathering single weights, and gives channels-last filters.
        taps = weight.flatten(2).permute(2, 0, 1).contiguous().index_select(0, sources.flatten())
        variants = taps.unflatten(0, (-1, self.size, self.size)).permute(0, 3, 1, 2, 4).flatten(0, 1)
        return channels_first(variants).unflatten(0, (self._terms(), -1))

    def unbank(self, grad_bank: Tensor) -> Tensor:
        sources = constant(self.symmetry.variants, self.size, torch.long, grad_bank.device)
        variants = grad_bank.flatten(0, 1).unflatten(0, (self.symmetry.order, -1))
        planes = variants.permute(0, 3, 4, 1, 2).flatten(0, 2)
        taps = planes.new_zeros(self.size**2, *planes.shape[1:]).index_add(0, sources.flatten(), planes)
        return taps.permute(1, 2, 0).unflatten(2, (self.size, self.size))

    def expand(self, pixels: Tensor) -> Sequence[Tensor]:
        return [pixels] * self._terms()

    def add_unexpanded(self, grad_pixels: Tensor, grad_terms: Sequence[Tensor]) -> None:
        for grad in grad_terms:
            grad_pixels.add_(grad)

    def finish(self, products: Iterable[Tensor], find_winners: bool) -> list[Tensor]:
        if self._terms() == 1:
            first, *others = next(iter(products)).chunk(self.symmetry.order, 3)
            products = [first.contiguous(), *others]
        return largest(products, range(self.symmetry.order) if find_winners else None)

    def unfinish(self, grad_best: Tensor, winners: Tensor) -> Iterable[Tensor]:
        numbers = winners.to(grad_best)
        grads = (numbers.clone().eq_(variant) * grad_best for variant in range(self.symmetry.order))
        return [torch.cat(list(grads), 3)] if self._terms() == 1 else grads
