"""The maximum of a convolution over the variants of its filters, forward and backward.

Tensors here are channels-last by shape: (images, rows, columns, channels).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from anyangle._conv.symmetries import Symmetry, stack_variants
from anyangle._tensors import Pair, at_least_float32

# Elements in the largest temporary of a tile. On a CPU, larger ones leave the cache and fault in fresh pages.
_CPU_TILE = 3 << 20
_ACCELERATOR_TILE = 1 << 28


def _channels_first(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 3, 1, 2)


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 2, 3, 1)


def _mix_terms(table: Tensor, terms: Tensor) -> Tensor:
    """Apply a (new, old) table to (images, rows, columns, old, channels)."""
    flat = terms.flatten(0, 2)
    mixed = torch.bmm(table.to(terms).expand(flat.shape[0], -1, -1), flat)
    return mixed.view(*terms.shape[:3], *mixed.shape[1:])


@dataclass(frozen=True)
class PooledConv:
    """One convolution's geometry. A subclass says how the responses to all variants are computed.

    They are `finish(conv2d(expand(pixels), bank(weight)))`. Both `expand` and `finish` are linear, and the
    backward pass calls their transposes.
    """

    symmetry: Symmetry
    size: int
    stride: Pair
    dilation: Pair
    groups: int

    def bank(self, weight: Tensor) -> Tensor:
        raise NotImplementedError

    def conv_options(self) -> dict[str, Any]:
        raise NotImplementedError

    def expand(self, pixels: Tensor) -> Tensor:
        raise NotImplementedError

    def add_unexpanded(self, grad_pixels: Tensor, grad_expanded: Tensor) -> None:
        raise NotImplementedError

    def finish(self, products: Tensor) -> Tensor:
        """Responses, as (images, rows, columns, variants, filters)."""
        raise NotImplementedError

    def unfinish(self, grad_responses: Tensor) -> Tensor:
        raise NotImplementedError

    def __call__(self, pixels: Tensor, weight: Tensor) -> Tensor:
        """Pool over the variants of `weight`, on pixels that are padded already."""
        bank = self.bank(weight).to(pixels.dtype)
        if torch.is_grad_enabled() and (pixels.requires_grad or bank.requires_grad):
            return _PoolVariants.apply(pixels, bank, self)[0]
        return self.pool(pixels, bank, find_winners=False)[0]

    def pool(self, pixels: Tensor, bank: Tensor, find_winners: bool) -> list[Tensor]:
        """The largest responses and, if asked, which variant gave each."""
        tiles: list[list[Tensor]] = []
        for source, _ in self.tiles(pixels, bank):
            products = F.conv2d(_channels_first(self.expand(pixels[source])), bank, **self.conv_options())
            responses = self.finish(_channels_last(products)).flatten(0, 2)
            if find_winners:
                # Unlike Tensor.max, pooling is vectorised over channels when it also returns indices.
                best, winners = F.max_pool2d(
                    _channels_first(responses[:, :, None]), (self.symmetry.order, 1), return_indices=True
                )
                tiles.append([best.flatten(1), winners.flatten(1).to(torch.uint8)])
            else:
                tiles.append([responses.amax(1)])
        shape = (pixels.shape[0], *self.output_size(pixels), tiles[0][0].shape[1])
        return [torch.cat(parts).view(shape) for parts in zip(*tiles, strict=True)]

    def output_size(self, pixels: Tensor) -> Pair:
        rows, columns = ((pixels.shape[1 + axis] - self.reach(axis)) // self.stride[axis] + 1 for axis in (0, 1))
        return rows, columns

    def reach(self, axis: int) -> int:
        return (self.size - 1) * self.dilation[axis] + 1

    def tiles(self, pixels: Tensor, bank: Tensor) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
        """Indices into the input and the output, in the output's order: whole images, or bands of one."""
        everything = (slice(None),)
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or pixels.numel() == 0:
            yield everything, everything
            return
        rows, columns = self.output_size(pixels)
        widest = max(bank.shape[0], bank.shape[1] * self.conv_options()["groups"])
        # Each tile reads the whole bank, so a large bank needs large tiles to pay for it.
        budget = max(_CPU_TILE if pixels.is_cpu else _ACCELERATOR_TILE, 2 * bank.numel())
        band = max(1, budget // (widest * columns))
        images = max(1, band // rows)
        for first in range(0, pixels.shape[0], images):
            batch = slice(first, first + images)
            for top in range(0, rows, band):
                bottom = min(top + band, rows)
                source = slice(top * self.stride[0], (bottom - 1) * self.stride[0] + self.reach(0))
                yield (batch, source), (batch, slice(top, bottom))


@dataclass(frozen=True)
class DftConv(PooledConv):
    """Mixes channels once for each term of the DFT, as one grouped 1×1 convolution."""

    def bank(self, weight: Tensor) -> Tensor:
        taps = self.symmetry.taps(self.size)
        table = self.symmetry.to_weight_terms.to(weight)
        filters, channels = weight.shape[:2]
        # One table from the kernel's flat taps to (terms, cycles), so the weights are read only once.
        places = torch.tensor([[row * self.size + col for row, col in line] for line in taps])
        picks = F.one_hot(places, self.size**2).to(weight)
        picks = picks / picks.sum((0, 1))  # A fixed tap that several cycles read is shared between them.
        terms = torch.tensordot(table, picks, dims=1).flatten(0, 1) @ weight.reshape(-1, self.size**2).T
        terms = terms.view(len(table), len(taps[0]), filters, channels).transpose(1, 2)
        return terms.reshape(len(table) * filters, len(taps[0]) * channels, 1, 1)

    def conv_options(self) -> dict[str, Any]:
        return {"groups": self.groups * len(self.symmetry.to_input_terms)}

    def _windows(self, pixels: Tensor) -> list[tuple[slice, ...]]:
        """For each tap, the pixels that it reads."""
        counts = self.output_size(pixels)

        def along(axis: int, tap: int) -> slice:
            start = tap * self.dilation[axis]
            return slice(start, start + (counts[axis] - 1) * self.stride[axis] + 1, self.stride[axis])

        taps = self.symmetry.taps(self.size)
        return [(slice(None), along(0, row), along(1, col)) for line in taps for row, col in line]

    def expand(self, pixels: Tensor) -> Tensor:
        patches = torch.stack([pixels[window] for window in self._windows(pixels)], dim=3)
        patches = patches.unflatten(4, (self.groups, -1)).unflatten(3, (self.symmetry.order + 1, -1))
        return _mix_terms(self.symmetry.to_input_terms, patches.transpose(4, 5).flatten(4)).flatten(3)

    def add_unexpanded(self, grad_pixels: Tensor, grad_expanded: Tensor) -> None:
        table = self.symmetry.to_input_terms
        patches = _mix_terms(table.T, grad_expanded.unflatten(3, (len(table), -1)))
        patches = patches.unflatten(4, (self.groups, -1, grad_pixels.shape[3] // self.groups))
        patches = patches.transpose(4, 5).flatten(5).flatten(3, 4)
        for tap, window in enumerate(self._windows(grad_pixels)):
            grad_pixels[window].add_(patches[:, :, :, tap])

    def finish(self, products: Tensor) -> Tensor:
        table = self.symmetry.from_products
        return _mix_terms(table, products.unflatten(3, (table.shape[1], -1)))

    def unfinish(self, grad_responses: Tensor) -> Tensor:
        return _mix_terms(self.symmetry.from_products.T, grad_responses).flatten(3)


@dataclass(frozen=True)
class StackedConv(PooledConv):
    """Convolves with every variant. It wins where there are too few channels to pay for the transforms."""

    def bank(self, weight: Tensor) -> Tensor:
        return stack_variants(weight, self.symmetry).flatten(0, 1)

    def _copies(self) -> int:
        # Repeating the input keeps a depthwise layer depthwise, which backends run far faster.
        return 1 if self.groups == 1 else self.symmetry.order

    def conv_options(self) -> dict[str, Any]:
        return {"stride": self.stride, "dilation": self.dilation, "groups": self.groups * self._copies()}

    def expand(self, pixels: Tensor) -> Tensor:
        return pixels if self._copies() == 1 else torch.cat([pixels] * self._copies(), dim=3)

    def add_unexpanded(self, grad_pixels: Tensor, grad_expanded: Tensor) -> None:
        grad_pixels.add_(grad_expanded.unflatten(3, (self._copies(), -1)).sum(3))

    def finish(self, products: Tensor) -> Tensor:
        return products.unflatten(3, (self.symmetry.order, -1))

    def unfinish(self, grad_responses: Tensor) -> Tensor:
        return grad_responses.flatten(3)


class _PoolVariants(torch.autograd.Function):
    """Keeps the input and one byte for each output, and recomputes the expansion tile by tile."""

    @staticmethod
    def forward(pixels: Tensor, bank: Tensor, conv: PooledConv) -> tuple[Tensor, Tensor]:
        best, winners = conv.pool(pixels, bank, find_winners=True)
        return best, winners

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        pixels, bank, ctx.conv = inputs
        ctx.save_for_backward(pixels, bank, output[1])
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx: Any, grad_best: Tensor, _: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        pixels, bank, winners = ctx.saved_tensors
        conv: PooledConv = ctx.conv
        options = conv.conv_options()
        grad_pixels = torch.zeros_like(pixels) if ctx.needs_input_grad[0] else None
        grad_bank = None
        for source, target in conv.tiles(pixels, bank):
            grad = grad_best[target][:, :, :, None]
            routed = grad.new_zeros(*grad.shape[:3], conv.symmetry.order, grad.shape[4])
            routed.scatter_(3, winners[target][:, :, :, None].long(), grad)
            grad_products = _channels_first(conv.unfinish(routed))
            expanded = _channels_first(conv.expand(pixels[source]))
            if ctx.needs_input_grad[1]:
                part = conv2d_weight(expanded, bank.shape, grad_products, **options)
                part = at_least_float32(part)
                grad_bank = part if grad_bank is None else grad_bank + part
            if grad_pixels is not None:
                grad_expanded = conv2d_input(expanded.shape, bank, grad_products, **options)
                conv.add_unexpanded(grad_pixels[source], _channels_last(grad_expanded))
        return grad_pixels, grad_bank, None
