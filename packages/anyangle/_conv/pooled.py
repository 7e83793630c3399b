"""The maximum of a convolution over the variants of its filters, forward and backward.

Pixels here are channels-last by shape: (images, rows, columns, channels).
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from anyangle._onednn import Filters, Geometry
from anyangle._tensors import Pair, at_least_float32, even_step, is_traced, keep_freed_pages

# Elements in all the terms of a tile. On a CPU, larger ones fault in fresh pages, and smaller ones cost calls.
_CPU_TILE = 10 << 20
_ACCELERATOR_TILE = 1 << 28
CROWDED = 0.6
"""The part of a tile for a step that holds all terms and all products at once."""

Index = tuple[slice, ...]
Bank = Sequence[Filters]
"""The filters of each term."""


def channels_first(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 3, 1, 2)


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 2, 3, 1)


def joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    """Unlike `cat`, it does not copy a single part."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def largest(responses: Iterable[Tensor], numbers: Iterable[Tensor | int] | None) -> list[Tensor]:
    """The maximum and, given numbers for the responses, the winner's. It overwrites the first response."""
    remaining, numbered = iter(responses), iter(numbers or ())
    best = next(remaining)
    winners = [] if numbers is None else [torch.zeros_like(best).add_(next(numbered))]
    for other in remaining:
        for winner in winners:
            # The numbers rise. Comparing in place keeps floats, which is several times faster than booleans.
            winner.clamp_min_(other.clone().gt_(best).mul_(next(numbered)))
        best.clamp_min_(other)
    return [best, *winners]


@dataclass
class PooledConv:
    """One convolution's geometry. A subclass says how the responses to all variants are computed.

    `expand` makes terms of the pixels, each term is convolved with its own filters from `bank`, and `finish`
    picks the largest response from those products. The backward pass takes the same steps in reverse.
    """

    size: int
    stride: Pair
    dilation: Pair
    groups: int

    forward_tile = 1.0

    def bank(self, weight: Tensor) -> Tensor:
        """(terms, filters, channels in a group, rows, columns)."""
        raise NotImplementedError

    def unbank(self, grad_bank: Tensor) -> Tensor:
        raise NotImplementedError

    def term_geometry(self) -> Geometry:
        return Geometry(self.stride, (0, 0), self.dilation, self.groups)

    def expand(self, pixels: Tensor) -> Iterable[Tensor]:
        raise NotImplementedError

    def add_unexpanded(self, grad_pixels: Tensor, grad_terms: Sequence[Tensor]) -> None:
        raise NotImplementedError

    def finish(self, products: Iterable[Tensor], find_winners: bool) -> list[Tensor]:
        """The largest responses and, if asked, the number of the variant that gave each."""
        raise NotImplementedError

    def unfinish(self, grad_best: Tensor, winners: Tensor) -> Iterable[Tensor]:
        raise NotImplementedError

    def pool(self, pixels: Tensor, bank: Bank, find_winners: bool) -> list[Tensor]:
        tiles = []
        for source, _ in self.tiles(pixels, bank, self.forward_tile):
            products = (
                channels_last(filters(channels_first(term.to(pixels.dtype))))
                for term, filters in zip(self.expand(pixels[source]), bank, strict=True)
            )
            best, *winners = self.finish(products, find_winners)
            results = [best.to(pixels.dtype), *(each.to(torch.uint8) for each in winners)]
            tiles.append([result.flatten(0, 1) for result in results])
        images_and_rows = (pixels.shape[0], self.output_size(pixels)[0])
        return [joined(parts, 0).unflatten(0, images_and_rows) for parts in zip(*tiles, strict=True)]

    def unpool(
        self,
        pixels: Tensor,
        bank: Bank,
        winners: Tensor,
        grad_best: Tensor,
        grad_pixels: Tensor | None,
        for_bank: bool,
    ) -> Tensor | None:
        """Add to the pixels' gradient, and give the bank's. The terms are recomputed tile by tile."""
        stride, padding, dilation, groups = self.term_geometry()
        geometry = (None, stride, padding, dilation, False, (0, 0), groups, (grad_pixels is not None, for_bank, False))
        totals: list[Tensor] = []
        for source, target in self.tiles(pixels, bank, CROWDED):
            grads = [
                torch.ops.aten.convolution_backward(
                    channels_first(grad.to(pixels.dtype)),
                    channels_first(term.to(pixels.dtype)),
                    filters.weight,
                    *geometry,
                )
                for grad, term, filters in zip(
                    self.unfinish(grad_best[target], winners[target]),
                    self.expand(pixels[source]),
                    bank,
                    strict=True,
                )
            ]
            if grad_pixels is not None:
                self.add_unexpanded(grad_pixels[source], [channels_last(grad[0]) for grad in grads])
            if for_bank:
                own = [at_least_float32(grad[1]) for grad in grads]
                totals = [total.add_(grad) for total, grad in zip(totals, own, strict=True)] if totals else own
        return joined([total[None] for total in totals], 0) if for_bank else None

    def output_size(self, pixels: Tensor) -> Pair:
        rows, columns = ((pixels.shape[1 + axis] - self.reach(axis)) // self.stride[axis] + 1 for axis in (0, 1))
        return rows, columns

    def reach(self, axis: int) -> int:
        return (self.size - 1) * self.dilation[axis] + 1

    def tiles(self, pixels: Tensor, bank: Bank, part: float) -> Iterator[tuple[Index, Index]]:
        """Indices into the input and the output, in the output's order: whole images, or bands of one."""
        everything = (slice(None),)
        if is_traced() or pixels.numel() == 0:
            yield everything, everything
            return
        keep_freed_pages()
        rows, columns = self.output_size(pixels)
        weight = bank[0].weight
        widest = max(len(weight), weight.shape[1] * bank[0].geometry.groups)
        # Each tile reads the whole bank, so a large bank needs large tiles to pay for it.
        elements = int(part * _CPU_TILE) if pixels.is_cpu else _ACCELERATOR_TILE
        budget = max(elements // max(2, len(bank)), 2 * weight.numel())
        most_rows = max(1, budget // (widest * columns))
        band, images = even_step(rows, most_rows), even_step(pixels.shape[0], max(1, most_rows // rows))
        for first in range(0, pixels.shape[0], images):
            batch = slice(first, first + images)
            for top in range(0, rows, band):
                bottom = min(top + band, rows)
                source = slice(top * self.stride[0], (bottom - 1) * self.stride[0] + self.reach(0))
                yield (batch, source), (batch, slice(top, bottom))
