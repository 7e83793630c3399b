"""The ways a filter is turned or flipped, and the short algorithm for each.

A symmetry permutes a kernel's taps in cycles of n. With x_j the input at place j of a cycle, the response to
variant k is the sum of w_(j + k) · x_j, which the DFT along the cycle diagonalises:

    responses = synthesise(weight terms * analyse(x)) + the response of the fixed taps

The product mixes channels and is most of the cost. Eight turns take 11 and one for the centre, where
stacking the filters takes 72. The sum is symmetric in j and k, so `synthesise` is the transpose of `analyse`,
and the backward pass uses the same two functions.

Both leave out the DFT's outermost step, between opposite places: they take and give sums and differences.
The larger of two opposite responses is then sum + |difference|.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

Tap = tuple[int, int]
"""A place in a kernel: (row, column)."""

Halves = tuple[Sequence[Tensor], Sequence[Tensor]]
"""For each pair of opposite places, their sum; and their difference."""


def fold(places: Sequence[Tensor]) -> Halves:
    pairs = list(zip(places[: len(places) // 2], places[len(places) // 2 :], strict=True))
    return [first + second for first, second in pairs], [first - second for first, second in pairs]


@dataclass(eq=False)
class Symmetry:
    order: int
    """How many variants a filter has."""
    moves: tuple[bool, bool]
    """Whether taps change their row, and their column. Along an axis that stays, terms are plain convolutions."""
    cycles: Callable[[int], list[list[Tap]]]
    """For a kernel size, the lists of `order` taps along which one step moves each weight."""
    analyse: Callable[[Sequence[Tensor], Sequence[Tensor]], Iterator[Tensor]]
    """From halves to terms, the first of which is the sum of all places. It overwrites its arguments."""
    synthesise: Callable[[Sequence[Tensor]], Halves]
    """From terms to halves. It overwrites its arguments."""
    to_terms: list[list[float]] = field(init=False)
    """(terms + 1, order + 1): from the weights on a cycle, and a fixed one, to the terms' weights."""

    def __post_init__(self) -> None:
        # The weights' side follows from the other two, as the solution of a small linear system.
        places = torch.eye(self.order, dtype=torch.float64, device="cpu")
        analysis = torch.stack(list(self.analyse(*fold(places.unbind()))))
        products = (analysis[:, :, None] * analysis[:, None]).flatten(1).T
        wanted = torch.cat([places.roll(-variant, 0) for variant in range(self.order)])
        self.to_terms = torch.block_diag(torch.linalg.pinv(products) @ wanted, places[:1, :1]).tolist()

    def taps(self, size: int) -> list[list[Tap]]:
        """An (order + 1) × cycles table of taps, the first of each line that moves as one. The last row is fixed."""
        cycles = [
            cycle for cycle in self.cycles(size) if all(self.moves[axis] or not cycle[0][axis] for axis in (0, 1))
        ]
        fixed = (size // 2 * self.moves[0], size // 2 * self.moves[1])
        return [*([cycle[place] for cycle in cycles] for place in range(self.order)), [fixed] * len(cycles)]

    def term_kernel(self, size: int) -> tuple[int, int]:
        return 1 if self.moves[0] else size, 1 if self.moves[1] else size

    def weight_table(self, size: int) -> list[list[list[list[float]]]]:
        """(terms, taps of a term's kernel, cycles, size²): from a kernel's flat taps straight to its terms."""
        taps, (rows, columns) = self.taps(size), self.term_kernel(size)
        offsets = [row * size + col for row in range(rows) for col in range(columns)]
        table = [[[[0.0] * size**2 for _ in taps[0]] for _ in offsets] for _ in self.to_terms]
        for place, line in enumerate(taps):
            for cycle, (row, col) in enumerate(line):
                repeats = line.count((row, col))  # Cycles that read one fixed tap share its weight.
                for by_offset, factors in zip(table, self.to_terms, strict=True):
                    for by_cycle, offset in zip(by_offset, offsets, strict=True):
                        by_cycle[cycle][row * size + col + offset] = factors[place] / repeats
        return table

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


_HALF_ROOT = math.sqrt(0.5)


def _butterfly(first: Tensor, second: Tensor, factor: float = 1) -> tuple[Tensor, Tensor]:
    """first ± factor · second, reusing the memory of `first`."""
    return first.add(second, alpha=factor), first.sub_(second, alpha=factor)


def _analyse_ring(sums: Sequence[Tensor], differences: Sequence[Tensor]) -> Iterator[Tensor]:
    """Frequencies 0 and 4, then 2, 1 and 3. A complex one takes three real products, by Gauss's trick."""
    even, real_2 = _butterfly(sums[0], sums[2])
    odd, imaginary_2 = _butterfly(sums[1], sums[3])
    yield from _butterfly(even, odd)
    yield from (real_2, imaginary_2, real_2 + imaginary_2)
    along, across = _butterfly(differences[1], differences[3])
    real_1, real_3 = _butterfly(differences[0], across, _HALF_ROOT)
    imaginary_1, imaginary_3 = _butterfly(differences[2], along, _HALF_ROOT)
    yield from (real_1, imaginary_1, real_1 + imaginary_1)
    yield from (real_3, imaginary_3, real_3 + imaginary_3)


def _synthesise_ring(terms: Sequence[Tensor]) -> Halves:
    (real_2, imaginary_2), (real_1, imaginary_1), (real_3, imaginary_3) = [
        (terms[first].add_(terms[first + 2]), terms[first + 1].add_(terms[first + 2])) for first in (2, 5, 8)
    ]
    even, odd = _butterfly(terms[0], terms[1])
    sum_0, sum_2 = _butterfly(even, real_2)
    sum_1, sum_3 = _butterfly(odd, imaginary_2)
    difference_0, across = _butterfly(real_1, real_3)
    difference_2, along = _butterfly(imaginary_1, imaginary_3)
    difference_1, difference_3 = _butterfly(along.mul_(_HALF_ROOT), across, _HALF_ROOT)
    return (sum_0, sum_1, sum_2, sum_3), (difference_0, difference_1, difference_2, difference_3)


def _analyse_pair(sums: Sequence[Tensor], differences: Sequence[Tensor]) -> Iterator[Tensor]:
    yield from (*sums, *differences)


def _synthesise_pair(terms: Sequence[Tensor]) -> Halves:
    return terms[:1], terms[1:]


ROTATE = Symmetry(8, (True, True), _ring_cycles, _analyse_ring, _synthesise_ring)
FLIP_LEFT_RIGHT = Symmetry(2, (False, True), _left_right_cycles, _analyse_pair, _synthesise_pair)
FLIP_UP_DOWN = Symmetry(2, (True, False), _up_down_cycles, _analyse_pair, _synthesise_pair)

SYMMETRIES = (ROTATE, FLIP_LEFT_RIGHT, FLIP_UP_DOWN)
"""A filter's kind is its place here, counted from 1; kind 0 is a plain filter. Checkpoints store kinds."""
