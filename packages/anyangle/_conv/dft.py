"""Pooling through the DFT along each cycle of taps."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from anyangle._conv.pooled import Index, PooledConv, channels_first, channels_last, largest
from anyangle._conv.symmetries import Symmetry, fold
from anyangle._onednn import Filters, Geometry, can_pack_for
from anyangle._tensors import at_least_float32, constant


@dataclass
class DftConv(PooledConv):
    """Mixes channels once for each term of the DFT, and once for the fixed taps.

    Each mixing is a convolution of its own: on CPUs that beats both one grouped convolution and `bmm`.
    The sums between them run in float32 at least, since half precision would round at every step.
    """

    symmetry: Symmetry

    def bank(self, weight: Tensor) -> Tensor:
        table = self._table(weight)
        terms = (table.flatten(0, 2) @ weight.flatten(2).flatten(0, 1).T).view(*table.shape[:3], *weight.shape[:2])
        filters = terms.permute(0, 3, 1, 2, 4).flatten(3).contiguous()  # Channels-last.
        return filters.unflatten(2, self.symmetry.term_kernel(self.size)).permute(0, 1, 4, 2, 3)

    def unbank(self, grad_bank: Tensor) -> Tensor:
        table = self._table(grad_bank)
        terms = grad_bank.flatten(3).unflatten(2, (table.shape[2], -1)).permute(0, 4, 2, 1, 3)
        taps = terms.flatten(0, 2).flatten(1).T @ table.flatten(0, 2)
        return taps.view(*terms.shape[3:], self.size, self.size)

    def _table(self, like: Tensor) -> Tensor:
        return constant(self.symmetry.weight_table, self.size, like.dtype, like.device)

    def term_geometry(self) -> Geometry:
        moves = self.symmetry.moves
        stride, dilation = (
            (1 if moves[0] else each[0], 1 if moves[1] else each[1]) for each in (self.stride, self.dilation)
        )
        return Geometry(stride, (0, 0), dilation, self.groups)

    def _windows(self, pixels: Tensor) -> list[list[Index]]:
        """For each place, the fixed one last, and for each cycle: the pixels that its tap reads."""
        counts = self.output_size(pixels)

        def along(axis: int, tap: int) -> slice:
            if not self.symmetry.moves[axis]:
                return slice(None)
            start = tap * self.dilation[axis]
            return slice(start, start + (counts[axis] - 1) * self.stride[axis] + 1, self.stride[axis])

        taps = self.symmetry.taps(self.size)
        return [[(slice(None), along(0, row), along(1, col)) for row, col in line] for line in taps]

    def _read(self, pixels: Tensor, windows: list[Index]) -> Tensor:
        if len(windows) == 1:
            return pixels[windows[0]]
        # Several cycles become further channels of each group.
        parts = [pixels[window].unflatten(3, (self.groups, -1)) for window in windows]
        return torch.cat(parts, dim=4).flatten(3)

    def expand(self, pixels: Tensor) -> Iterator[Tensor]:
        if self.size == 3 and all(self.symmetry.moves) and can_pack_for(pixels):
            # One pass for each term. The butterflies below take two, which only a compiler can fuse.
            geometry = Geometry(self.stride, (0, 0), self.dilation, pixels.shape[3])
            for filters in _analysis_filters(self.symmetry, geometry):
                yield channels_last(filters(channels_first(pixels)))
            yield pixels[self._windows(pixels)[-1][0]].contiguous()
            return
        pixels = at_least_float32(pixels)
        *moving, fixed = [self._read(pixels, windows) for windows in self._windows(pixels)]
        yield from self.symmetry.analyse(*fold(moving))
        yield fixed.contiguous()

    def unexpand(self, grad_terms: Sequence[Tensor]) -> list[Tensor]:
        """The gradient at each place."""
        *terms, fixed = [at_least_float32(grad) for grad in grad_terms]
        sums, differences = self.symmetry.synthesise(terms)
        firsts, seconds = fold([*sums, *differences])
        return [*firsts, *seconds, fixed]

    def add_unexpanded(self, grad_pixels: Tensor, grad_terms: Sequence[Tensor]) -> None:
        for windows, grad in zip(self._windows(grad_pixels), self.unexpand(grad_terms), strict=True):
            by_cycle = grad.unflatten(3, (self.groups, len(windows), -1))
            for cycle, window in enumerate(windows):
                grad_pixels[window].unflatten(3, (self.groups, -1)).add_(by_cycle[:, :, :, :, cycle])

    def finish(self, products: Iterable[Tensor], find_winners: bool) -> list[Tensor]:
        *terms, fixed = [at_least_float32(product) for product in products]
        terms[0].add_(fixed)
        sums, differences = self.symmetry.synthesise(terms)
        numbers = [each.clone().lt_(0).add_(2 * pair) for pair, each in enumerate(differences) if find_winners]
        maxima = (total.add_(each.abs_()) for total, each in zip(sums, differences, strict=True))
        return largest(maxima, numbers or None)

    def unfinish(self, grad_best: Tensor, winners: Tensor) -> Iterator[Tensor]:
        grad = at_least_float32(grad_best)
        pairs, signs = (winners >> 1).to(grad), 1 - 2 * (winners & 1).to(grad)
        sums = [pairs.clone().eq_(pair) * grad for pair in range(self.symmetry.order // 2)]
        yield from self.symmetry.analyse(sums, [total * signs for total in sums])
        yield grad


@functools.lru_cache(maxsize=64)
def _analysis_filters(symmetry: Symmetry, geometry: Geometry) -> list[Filters]:
    """For each moving term of a 3×3 kernel, the depthwise filters that make it."""
    impulses = torch.eye(9, dtype=torch.float32, device="cpu").view(3, 3, 3, 3)
    terms = symmetry.analyse(*fold([impulses[line[0]] for line in symmetry.taps(3)[:-1]]))
    return [Filters(term.repeat(geometry.groups, 1, 1, 1), geometry) for term in terms]
