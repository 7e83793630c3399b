"""Reducing the reversed views of one output. Each takes them as they come, with the cells that each has seen."""

import math

import torch
from torch import Tensor

from anyangle._tensors import at_least_float32, constant
from anyangle._values.directions import Groups

REDUCTIONS = ("auto", "max", "mean", "median")


class Mean:
    def __init__(self) -> None:
        self.total: Tensor | None = None
        self.count: Tensor | int = 0

    def add(self, output: Tensor, seen: Tensor | None) -> None:
        self.dtype = output.dtype
        # In half precision, the order of the views would show in the sum.
        output = at_least_float32(output if seen is None else output.masked_fill(~seen, 0))
        self.total = output if self.total is None else self.total + output
        self.count = self.count + (1 if seen is None else seen.int())

    def result(self) -> Tensor:
        assert self.total is not None
        return (self.total / self.count).to(self.dtype)


class Maximum:
    """Of a vector's channels it takes the longest whole: a maximum of each component would not turn."""

    def __init__(self, vectors: Groups = (), axis: int = 1) -> None:
        self.best: Tensor | None = None
        self.vectors = [_Longest(tuple(channels), axis) for channels in vectors]

    def add(self, output: Tensor, seen: Tensor | None) -> None:
        for vector in self.vectors:
            vector.add(output, seen)
        if seen is not None:
            output = output.masked_fill(~seen, -math.inf)
        self.best = output if self.best is None else torch.maximum(self.best, output)

    def result(self) -> Tensor:
        assert self.best is not None
        best = self.best
        for vector in self.vectors:
            best = best.index_copy(vector.axis, vector.places(best), (vector.total / vector.count).to(best.dtype))
        return best


class _Longest:
    """Vectors that tie are averaged, since any choice among them would depend on the order of the views."""

    total: Tensor
    count: Tensor

    def __init__(self, channels: tuple[int, ...], axis: int) -> None:
        self.channels, self.axis = channels, axis
        self.length: Tensor | None = None

    def places(self, output: Tensor) -> Tensor:
        return constant(list, self.channels, torch.long, output.device)

    def add(self, output: Tensor, seen: Tensor | None) -> None:
        vector = at_least_float32(output.index_select(self.axis, self.places(output)))
        length = vector.detach().square().sum(self.axis, keepdim=True)
        if seen is not None:
            length = length.masked_fill(~seen, -math.inf)
        if self.length is None:
            self.length, self.total, self.count = length, vector, torch.ones_like(length)
            return
        stays, enters = ~(self.length < length), ~(length < self.length)  # A NaN does both.
        self.total = self.total.where(stays, 0) + vector.where(enters, 0)
        self.count = self.count * stays + enters
        self.length = torch.maximum(self.length, length)


class _KeepsAll:
    def __init__(self) -> None:
        self.outputs: list[Tensor] = []
        self.seen: list[Tensor] = []

    def add(self, output: Tensor, seen: Tensor | None) -> None:
        self.outputs.append(output)
        self.seen.append((output.new_ones((), dtype=torch.bool) if seen is None else seen).expand_as(output))


class Median(_KeepsAll):
    """Of an even number, the mean of the middle two."""

    def result(self) -> Tensor:
        seen = torch.stack(self.seen)
        outputs = torch.stack(self.outputs).masked_fill(~seen, math.inf)
        ordered, count = outputs.sort(0).values, seen.sum(0, keepdim=True)
        middle = ordered.gather(0, (count - 1) // 2) / 2 + ordered.gather(0, count // 2) / 2
        return middle[0].masked_fill(outputs.isnan().any(0), math.nan)  # Sorting would hide a NaN at the end.


class Vote(_KeepsAll):
    """The commonest value, and the smallest of those that tie."""

    def result(self) -> Tensor:
        best, most = self.outputs[0], torch.zeros_like(self.outputs[0], dtype=torch.int32)
        for candidate in self.outputs:
            votes = torch.zeros_like(most)
            for output, seen in zip(self.outputs, self.seen, strict=True):
                votes = votes + ((output == candidate) & seen).int()
            wins = (votes > most) | ((votes == most) & (candidate < best))
            best, most = candidate.where(wins, best), votes.maximum(most)
        return best


type Reduction = Mean | Maximum | Median | Vote


def reduction_for(output: Tensor, reduce: str, vectors: Groups = (), axis: int = 1) -> Reduction:
    if not (output.is_floating_point() or output.is_complex()):
        return Vote()
    return Maximum(vectors, axis) if reduce == "max" else Median() if reduce == "median" else Mean()
