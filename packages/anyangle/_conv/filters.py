"""Which filters of a layer are turned or flipped. Each filter has a kind: see `SYMMETRIES`."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from anyangle._checks import check_choice, check_fraction
from anyangle._conv.symmetries import SYMMETRIES, Symmetry

SELECTIONS = ("isotropic", "random")


class Share(NamedTuple):
    """The filters of one kind, as a grouped convolution of their own."""

    filters: int
    groups: int
    reads_all_groups: bool
    """Whether its groups are the layer's. If not, it runs on a gathered part of the input."""


def shares_of(kinds: Sequence[int], groups: int) -> tuple[Share, ...]:
    """One share for each kind. These are plain integers, so running a layer never reads a tensor's values."""
    known = range(len(SYMMETRIES) + 1)
    if not set(kinds) <= set(known):
        raise ValueError(
            "A filter's kind is 0 (plain), 1 (rotate), 2 (flip left-right) or 3 (flip up-down), "
            f"not {sorted(set(kinds) - set(known))}."
        )
    group_size = len(kinds) // groups
    shares = []
    for kind in known:
        per_group = Counter(index // group_size for index, found in enumerate(kinds) if found == kind)
        filters, unit = sum(per_group.values()), math.gcd(*per_group.values()) or 1
        shares.append(Share(filters, filters // unit, len(per_group) == filters // unit == groups))
    return tuple(shares)


@dataclass(frozen=True)
class FilterChoice:
    rotate: float
    flip: float
    select: str = "isotropic"
    seed: int = 0

    def __post_init__(self) -> None:
        check_fraction("rotate", self.rotate)
        check_fraction("flip", self.flip)
        if self.rotate + self.flip > 1 + 1e-9:
            raise ValueError(
                f"rotate={self.rotate} and flip={self.flip} are fractions of the same filters, "
                f"and sum past 1. Choose them so that rotate + flip is at most 1."
            )
        check_choice("select", self.select, SELECTIONS)
        if not isinstance(self.seed, int) or not 0 <= self.seed < 2**63:
            raise ValueError(f"seed must be an integer from 0 to 2**63 - 1, not {self.seed!r}.")

    def _quotas(self, candidates: int) -> list[int]:
        turned = math.floor(self.rotate * candidates + 0.5)
        flipped = min(math.floor(self.flip * candidates + 0.5), candidates - turned)
        return [turned, flipped - flipped // 2, flipped // 2]

    def _contest(self, filters: int, groups: int) -> tuple[int, int, int]:
        """(contests, candidates in each, filters in a candidate).

        A grouped layer stays one grouped convolution for each kind if every group gives the same number of
        filters, or if whole groups are taken. Take whichever meets the fractions better.
        """

        def miss(candidates: int) -> float:
            wanted = (self.rotate, self.flip / 2, self.flip / 2)
            quotas = self._quotas(candidates)
            return sum(abs(quota / candidates - part) for quota, part in zip(quotas, wanted, strict=True))

        group_size = filters // groups
        if groups == 1 or miss(group_size) <= miss(groups):
            return groups, group_size, 1
        return 1, groups, group_size

    def first_kinds(self, filters: int, groups: int) -> list[int]:
        """Kinds that do not depend on the weights: the first filters turn, and the next flip."""
        contests, candidates, candidate_size = self._contest(filters, groups)
        kinds = [kind for kind, quota in enumerate(self._quotas(candidates), 1) for _ in range(quota)]
        kinds += [0] * (candidates - len(kinds))
        return [kind for kind in kinds for _ in range(candidate_size)] * contests

    @torch.no_grad()
    def kinds(self, weight: Tensor, groups: int) -> Tensor:
        """Choose each filter's kind, as a uint8 tensor beside `weight`."""
        if weight.is_meta:
            return weight.new_empty(len(weight), dtype=torch.uint8)
        contests, candidates, candidate_size = self._contest(len(weight), groups)
        if self.select == "random":
            generator = torch.Generator().manual_seed(self.seed)
            draws = torch.rand(contests, candidates, generator=generator, device="cpu", dtype=torch.float64)
            costs = [draws] * len(SYMMETRIES)
        else:
            taps = weight.cpu().double().reshape(contests, candidates, -1, weight.shape[-1] ** 2)
            correlations = taps.mT @ taps
            costs = [_relative_change(correlations, symmetry, weight.shape[-1]) for symmetry in SYMMETRIES]
        kinds = torch.zeros(contests, candidates, dtype=torch.uint8, device="cpu")
        for kind, (cost, quota) in enumerate(zip(costs, self._quotas(candidates), strict=True), 1):
            ranking = cost.masked_fill(kinds > 0, math.inf).argsort(dim=1, stable=True)
            kinds.scatter_(1, ranking[:, :quota], kind)
        return kinds.flatten().repeat_interleave(candidate_size).to(weight.device)


def _relative_change(correlations: Tensor, symmetry: Symmetry, size: int) -> Tensor:
    """Half the mean of |variant - filter|² / |filter|², from the taps' (..., k², k²) correlations."""
    taps = list(range(size * size))
    overlaps = [correlations[..., taps, sources].sum(-1) for sources in symmetry.variants(size)]
    return (1 - torch.stack(overlaps).mean(0) / overlaps[0]).nan_to_num(0.0)
