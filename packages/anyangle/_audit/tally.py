"""Sums over images, from which a curve and its standard error follow. Those of several processes add up."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from anyangle._audit.result import Curve
from anyangle._audit.scores import mean_ratio

_FEWEST_FOR_A_POINT = 20


@dataclass(frozen=True)
class Tally:
    images: int
    counts: Tensor
    """(turned or control, angles, hits or all, classes)."""
    runs: Tensor
    """How many images ran at each angle."""
    sums: Tensor
    products: Tensor
    """These two are of each image's mean counts over the angles."""

    @staticmethod
    def of(counts: Tensor, weights: Tensor) -> "Tally":
        """From counts (2, angles, images, 2, classes), and each angle's share (angles, images) in an image's mean."""
        means = torch.einsum("ai,aikc->ikc", weights, counts[0].double()).flatten(1)
        return Tally(len(means), counts.sum(2), (weights > 0).sum(1), means.sum(0), means.T @ means)

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(ours + theirs for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    def curve(self, tilts: Tensor) -> Curve:
        """`tilts` holds the indices (tilts, 4) of the angles between the quarter turns, with neighbours in a row."""
        counts = self.counts.clone()
        if (self.runs < self.images).any():  # Neighbouring angles share their images, until each point has enough.
            points = max(1, min(len(tilts), int(self.runs[tilts[:, 0]].sum()) // _FEWEST_FOR_A_POINT))
            for group in tilts.tensor_split(points):
                counts[:, group] = counts[:, group].sum(1, keepdim=True)
        turned, control = mean_ratio(counts).tolist()
        return Curve(turned, control, self._standard_error())

    def _standard_error(self) -> float:
        """Of a mean of ratios, to first order. For an accuracy that is exact."""
        hits, totals = (self.sums / self.images).view(2, -1)
        slopes = (torch.cat([1 / totals, -hits / totals**2]) / (totals > 0).sum()).where(totals.repeat(2) > 0, 0)
        variance = (slopes @ self.products @ slopes).item() / self.images
        return math.sqrt(max(0.0, variance) / max(1, self.images - 1))
