"""The running maximum or mean over the reversed views of one output."""

import math

import torch
from torch import Tensor

from anyangle._ensemble.directions import Groups
from anyangle._tensors import at_least_float32, constant


class Mean:
    def __init__(self) -> None:
        self.total: Tensor | None = None
        self.count: Tensor | int = 0

    def add(self, output: Tensor, seen: Tensor | None) -> None:
        """`seen` marks the cells that take part, if not all do."""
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

    def __init__(self, vectors: Groups = ()) -> None:
        self.best: Tensor | None = None
        self.vectors = [_Longest(tuple(channels)) for channels in vectors]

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
            best = best.index_copy(1, vector.places(best), (vector.total / vector.count).to(best.dtype))
        return best


class _Longest:
    """Vectors that tie are averaged, since any choice among them would depend on the order of the views."""

    total: Tensor
    count: Tensor

    def __init__(self, channels: tuple[int, ...]) -> None:
        self.channels = channels
        self.length: Tensor | None = None

    def places(self, output: Tensor) -> Tensor:
        return constant(list, self.channels, torch.long, output.device)

    def add(self, output: Tensor, seen: Tensor | None) -> None:
        vector = at_least_float32(output.index_select(1, self.places(output)))
        length = vector.detach().square().sum(1, keepdim=True)
        if seen is not None:
            length = length.masked_fill(~seen, -math.inf)
        if self.length is None:
            self.length, self.total, self.count = length, vector, torch.ones_like(length)
            return
        stays, enters = ~(self.length < length), ~(length < self.length)  # A NaN does both.
        self.total = self.total.where(stays, 0) + vector.where(enters, 0)
        self.count = self.count * stays + enters
        self.length = torch.maximum(self.length, length)
