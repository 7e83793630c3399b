"""Spending an ensemble's training mostly on steps with one view, of which the same arithmetic buys several."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from anyangle.extend import count_operations, one_view


@dataclass(frozen=True)
class Phases:
    """A run's length, its epochs and its schedule all count in whole steps: those through the ensemble."""

    replaced: int = 0
    """How many of the first whole steps give way to steps with one view."""
    passes: int = 1
    """How many of those stand for each."""

    @staticmethod
    def of(model: nn.Module, images: Tensor, length: int, ensemble_share: float) -> "Phases":
        with torch.no_grad():
            model.eval()(images)  # A first call may confirm the model, and that would count.
        whole = count_operations(model, images)
        with one_view(model):
            passes = round(whole / max(1, count_operations(model, images)))
        return Phases(length - math.ceil(ensemble_share * length), passes) if passes > 1 else Phases()

    def steps(self, length: int) -> int:
        return length + self.replaced * (self.passes - 1)

    def has_one_view(self, step: int) -> bool:
        return step < self.replaced * self.passes

    def place(self, step: int) -> float:
        """How many whole steps lie before this step."""
        return step / self.passes if self.has_one_view(step) else step - self.steps(0)
