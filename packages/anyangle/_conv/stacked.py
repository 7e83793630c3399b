"""Pooling by convolving with every variant."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from anyangle._conv.pooled import PooledConv, channels_first
from anyangle._tensors import Pair, constant


class StackedConv(PooledConv):
    """It wins where there are too few channels to pay for the transforms."""

    def bank(self, weight: Tensor) -> Tensor:
        sources = constant(self.symmetry.variants, self.size, torch.long, weight.device)
        # Moving whole planes is much faster than gathering single weights, and gives channels-last filters.
        taps = weight.flatten(2).permute(2, 0, 1).contiguous().index_select(0, sources.flatten())
        variants = taps.unflatten(0, (-1, self.size, self.size)).permute(0, 3, 1, 2, 4).flatten(0, 1)
        return channels_first(variants)[None]

    def unbank(self, grad_bank: Tensor) -> Tensor:
        sources = constant(self.symmetry.variants, self.size, torch.long, grad_bank.device)
        planes = grad_bank[0].unflatten(0, (self.symmetry.order, -1)).permute(0, 3, 4, 1, 2).flatten(0, 2)
        taps = planes.new_zeros(self.size**2, *planes.shape[1:]).index_add(0, sources.flatten(), planes)
        return taps.permute(1, 2, 0).unflatten(2, (self.size, self.size))

    def _copies(self) -> int:
        # Repeating the input keeps a depthwise layer depthwise, which backends run far faster.
        return 1 if self.groups == 1 else self.symmetry.order

    def term_geometry(self) -> tuple[Pair, Pair, int]:
        return self.stride, self.dilation, self.groups * self._copies()

    def expand(self, pixels: Tensor) -> Sequence[Tensor]:
        return [pixels if self._copies() == 1 else torch.cat([pixels] * self._copies(), dim=3)]

    def add_unexpanded(self, grad_pixels: Tensor, grad_terms: Sequence[Tensor]) -> None:
        for part in grad_terms[0].chunk(self._copies(), dim=3):
            grad_pixels.add_(part)

    def finish(self, products: Sequence[Tensor], find_winners: bool) -> list[Tensor]:
        responses = products[0].unflatten(3, (self.symmetry.order, -1))
        if not find_winners:
            return [responses.amax(3)]
        # Unlike Tensor.max, pooling stays vectorised when it also returns indices.
        columns = channels_first(responses.flatten(0, 2)[:, :, None])
        best, winners = F.max_pool2d(columns, (self.symmetry.order, 1), return_indices=True)
        shape = (*responses.shape[:3], responses.shape[4])
        return [best.reshape(shape), winners.to(torch.uint8).reshape(shape)]

    def unfinish(self, grad_best: Tensor, winners: Tensor) -> Sequence[Tensor]:
        grads = grad_best.new_zeros(*grad_best.shape[:3], self.symmetry.order, grad_best.shape[3])
        return [grads.scatter_(3, winners.unsqueeze(3).long(), grad_best.unsqueeze(3)).flatten(3)]
