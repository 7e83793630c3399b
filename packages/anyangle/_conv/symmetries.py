"""The ways a filter is turned or flipped, and the short algorithm for each.

Every symmetry permutes a kernel's taps in cycles. The responses to all variants of a filter are then a
cyclic correlation, which the DFT along the cycle diagonalises. So each algorithm is three small tables:

    responses = from_products @ ((to_input_terms @ taps of the input) * (to_weight_terms @ taps of the filter))

The product in the middle mixes channels and is nearly all of the cost: 12 terms for eight turns, where
stacking the filters takes 72.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Tap = tuple[int, int]
"""A place in a kernel: (row, column)."""


@dataclass(frozen=True)
class Symmetry:
    order: int
    """How many variants a filter has."""
    cycles: Callable[[int], list[list[Tap]]]
    """For a kernel size, the lists of `order` taps along which one step moves each weight."""
    to_input_terms: Tensor
    """(terms, order + 1). The last column reads a tap that does not move."""
    to_weight_terms: Tensor
    """(terms, order + 1)."""
    from_products: Tensor
    """(order, terms)."""

    def taps(self, size: int) -> list[list[Tap]]:
        """An (order + 1) × cycles table of taps. Its last row repeats the fixed taps to fill its length."""
        cycles = self.cycles(size)
        moving = {tap for cycle in cycles for tap in cycle}
        fixed = [(row, col) for row in range(size) for col in range(size) if (row, col) not in moving]
        rows = [[cycle[place] for cycle in cycles] for place in range(self.order)]
        return [*rows, fixed * (len(cycles) // len(fixed))]

    def variants(self, size: int) -> list[list[int]]:
        """For each variant, the flat index of the weight that lands on each tap."""
        sources = [list(range(size * size)) for _ in range(self.order)]
        for cycle in self.cycles(size):
            flat = [row * size + col for row, col in cycle]
            for step in range(self.order):
                for place in range(self.order):
                    sources[step][flat[place]] = flat[place - step]
        return sources


def _ring_cycles(size: int) -> list[list[Tap]]:
    """Ring r has 8r taps and moves r places for 45 degrees, so it falls into r cycles of eight."""
    centre = size // 2
    cycles = []
    for radius in range(1, centre + 1):
        low, high = centre - radius, centre + radius
        ring = (
            [(low, col) for col in range(low, high)]
            + [(row, high) for row in range(low, high)]
            + [(high, col) for col in range(high, low, -1)]
            + [(row, low) for row in range(high, low, -1)]
        )
        cycles += [ring[start::radius] for start in range(radius)]
    return cycles


def _left_right_cycles(size: int) -> list[list[Tap]]:
    return [[(row, col), (row, size - 1 - col)] for col in range(size // 2) for row in range(size)]


def _up_down_cycles(size: int) -> list[list[Tap]]:
    return [[(row, col), (size - 1 - row, col)] for row in range(size // 2) for col in range(size)]


def _dft_symmetry(order: int, cycles: Callable[[int], list[list[Tap]]]) -> Symmetry:
    # Each term is (frequency, phase, share of the output). A complex frequency takes three real products,
    # at phases a third of a circle apart: that rounds better than Gauss's trick and has a closed form.
    terms = [(0, 0.0, 1.0), (order // 2, 0.0, 1.0)]
    terms += [(f, 2 * math.pi * third / 3, 8 / 3) for f in range(1, order // 2) for third in range(3)]
    inputs, weights, outputs = [], [], []
    for frequency, phase, share in terms:
        angles = [2 * math.pi * frequency * place / order for place in range(order)]
        # The 1 / order goes to the input, whose terms then cannot overflow half precision.
        inputs.append([math.cos(phase - angle) / order for angle in angles] + [0.0])
        weights.append([math.cos(phase + angle) for angle in angles] + [0.0])
        outputs.append([share * math.cos(angle - 2 * phase) for angle in angles])
    fixed_tap = [0.0] * order + [1.0]

    def table(rows: list[list[float]]) -> Tensor:
        return torch.tensor(rows, dtype=torch.float64, device="cpu")

    return Symmetry(
        order,
        cycles,
        to_input_terms=table([*inputs, fixed_tap]),
        to_weight_terms=table([*weights, fixed_tap]),
        from_products=table([*outputs, [1.0] * order]).T.contiguous(),
    )


ROTATE = _dft_symmetry(8, _ring_cycles)
FLIP_LEFT_RIGHT = _dft_symmetry(2, _left_right_cycles)
FLIP_UP_DOWN = _dft_symmetry(2, _up_down_cycles)

SYMMETRIES = (ROTATE, FLIP_LEFT_RIGHT, FLIP_UP_DOWN)
"""A filter's kind is its place here, counted from 1; kind 0 is a plain filter. Checkpoints store kinds."""


def stack_variants(weight: Tensor, symmetry: Symmetry) -> Tensor:
    """All variants of the filters (out, in, k, k), as (order, out, in, k, k)."""
    sources = torch.tensor(symmetry.variants(weight.shape[-1]), device=weight.device)
    flat = weight.flatten(2).flatten(0, 1)
    return torch.stack([flat.index_select(1, source) for source in sources]).view(-1, *weight.shape)
