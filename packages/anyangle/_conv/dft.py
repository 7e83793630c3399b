"""Pooling through the DFT along each cycle of taps."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from anyangle._conv.pooled import Index, PooledConv
from anyangle._conv.symmetries import fold
from anyangle._tensors import Pair, at_least_float32, constant


class DftConv(PooledConv):
    """Mixes channels once for each term of the DFT, and once for the fixed taps.

    Each mixing is a 1×1 convolution of its own: on CPUs that beats both one grouped convolution and `bmm`.
    The sums between them run in float32 at least, since half precision would round at every step.
    """

    def bank(self, weight: Tensor) -> Tensor:
        table = self._table(weight)
        terms = table.flatten(0, 1) @ weight.flatten(2).flatten(0, 1).T
        return terms.view(*table.shape[:2], *weight.shape[:2]).transpose(1, 2).flatten(2)[..., None, None]

    def unbank(self, grad_bank: Tensor) -> Tensor:
        table = self._table(grad_bank)
        terms = grad_bank.flatten(2).unflatten(2, (table.shape[1], -1)).transpose(1, 2)
        taps = terms.flatten(0, 1).flatten(1).T @ table.flatten(0, 1)
        return taps.view(*terms.shape[2:], self.size, self.size)

    def _table(self, like: Tensor) -> Tensor:
        return constant(self.symmetry.weight_table, self.size, like.dtype, like.device)

    def term_geometry(self) -> tuple[Pair, Pair, int]:
        return (1, 1), (1, 1), self.groups

    def _windows(self, pixels: Tensor) -> list[list[Index]]:
        """For each place, the fixed one last, and for each cycle: the pixels that its tap reads."""
        counts = self.output_size(pixels)

        def along(axis: int, tap: int) -> slice:
            start = tap * self.dilation[axis]
            return slice(start, start + (counts[axis] - 1) * self.stride[axis] + 1, self.stride[axis])

        taps = self.symmetry.taps(self.size)
        return [[(slice(None), along(0, row), along(1, col)) for row, col in line] for line in taps]

    def expand(self, pixels: Tensor) -> Iterator[Tensor]:
        pixels = at_least_float32(pixels)

        def read(windows: list[Index]) -> Tensor:
            if len(windows) == 1:
                return pixels[windows[0]]
            # Several cycles become further channels of each group.
            parts = [pixels[window].unflatten(3, (self.groups, -1)) for window in windows]
            return torch.cat(parts, dim=4).flatten(3)

        *moving, fixed = [read(windows) for windows in self._windows(pixels)]
        yield from self.symmetry.analyse(*fold(moving))
        yield fixed.contiguous()

    def add_unexpanded(self, grad_pixels: Tensor, grad_terms: Sequence[Tensor]) -> None:
        *terms, fixed = [at_least_float32(grad) for grad in grad_terms]
        sums, differences = self.symmetry.synthesise(terms)
        firsts, seconds = fold([*sums, *differences])
        for windows, grad in zip(self._windows(grad_pixels), [*firsts, *seconds, fixed], strict=True):
            by_cycle = grad.unflatten(3, (self.groups, len(windows), -1))
            for cycle, window in enumerate(windows):
                grad_pixels[window].unflatten(3, (self.groups, -1)).add_(by_cycle[:, :, :, :, cycle])

    def finish(self, products: Sequence[Tensor], find_winners: bool) -> list[Tensor]:
        *terms, fixed = [at_least_float32(product) for product in products]
        terms[0].add_(fixed)
        sums, differences = self.symmetry.synthesise(terms)
        # Comparing in place keeps floats, which is several times faster than making booleans.
        variants = [each.clone().lt_(0).add_(2 * pair) for pair, each in enumerate(differences) if find_winners]
        best, *others = [total.add_(each.abs_()) for total, each in zip(sums, differences, strict=True)]
        for pair, other in enumerate(others, 1):
            if find_winners:
                variants[0].lerp_(variants[pair], other.clone().gt_(best))
            best.clamp_min_(other)
        return [best.to(products[0].dtype), *(winners.to(torch.uint8) for winners in variants[:1])]

    def unfinish(self, grad_best: Tensor, winners: Tensor) -> Iterator[Tensor]:
        grad = at_least_float32(grad_best)
        pairs, signs = (winners >> 1).to(grad), 1 - 2 * (winners & 1).to(grad)
        sums = [pairs.clone().eq_(pair) * grad for pair in range(self.symmetry.order // 2)]
        yield from self.symmetry.analyse(sums, [total * signs for total in sums])
        yield grad
