"""One pooled layer, against a plain convolution and against stacking its filters."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from anyangle import FRPCConv2d
from anyangle._conv.symmetries import ROTATE
from anyangle._onednn import Filters
from benchmarks.speed.measure import Bench, Work, inference, operations
from benchmarks.tables import Row, ratio

Layer = Callable[[Tensor], Tensor]


class Shape(NamedTuple):
    batch: int
    channels: int
    filters: int
    side: int
    kernel: int = 3
    stride: int = 1
    groups: int = 1
    is_frpc: bool = False
    """A quarter turned and a quarter flipped, as against all turned."""

    def __str__(self) -> str:
        notes = [f"{self.kernel}×{self.kernel}"] * (self.kernel != 3) + [f"stride {self.stride}"] * (self.stride > 1)
        notes += ["depthwise" if self.groups == self.channels else f"{self.groups} groups"] * (self.groups > 1)
        size = f"{'FRPC' if self.is_frpc else 'RPC'}, batch {self.batch}, {self.channels}→{self.filters}, {self.side}²"
        return ", ".join([size, *notes])

    def targets(self, has_backward: bool) -> tuple[float, float]:
        """The most against plain, and the least speed against stacked."""
        if self.is_frpc:
            return math.inf if has_backward else 1.4, 0
        if self.channels >= 256 and (self.kernel, self.stride, self.groups) == (3, 1, 1):
            return (math.inf if has_backward else 2) if self.batch == 1 else 1.9 if has_backward else 1.6, 0
        return math.inf, 3 if self.channels <= 128 and self.groups == 1 else 2


SHAPES = [
    Shape(16, 256, 256, 14),
    Shape(16, 256, 384, 13),
    Shape(16, 512, 512, 7),
    Shape(4, 320, 320, 37),
    Shape(2, 1024, 1024, 10),
    Shape(1, 256, 256, 14),
    Shape(8, 32, 32, 56),
    Shape(8, 64, 64, 56),
    Shape(8, 128, 128, 28),
    Shape(1, 96, 96, 30),
    Shape(8, 128, 256, 28, stride=2),
    Shape(8, 96, 256, 27, kernel=5),
    Shape(8, 64, 64, 28, kernel=7),
    Shape(8, 256, 256, 28, groups=32),
    Shape(8, 384, 384, 14, groups=384),
    Shape(8, 192, 192, 28, kernel=7, groups=192),
    Shape(16, 256, 256, 14, is_frpc=True),
    Shape(16, 512, 512, 7, is_frpc=True),
    Shape(4, 640, 640, 23, is_frpc=True),
]
COMPILED = [SHAPES[index] for index in (0, 2, 3, 5, 6, 7, 8, 11, 14, 16)]


def check_close(actual: object, expected: object) -> None:
    """By the norm, since rounding can change which variant wins, and so a few gradients."""
    for own, other in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert (own - other).norm() < max(0.01, 20 * torch.finfo(other.dtype).eps) * other.norm()


class Contest:
    def __init__(self, bench: Bench, shape: Shape) -> None:
        self.bench, self.shape = bench, shape
        arguments = (shape.channels, shape.filters, shape.kernel, shape.stride, shape.kernel // 2, 1, shape.groups)
        self.plain = bench.place(nn.Conv2d(*arguments, bias=False))
        fractions = {} if shape.is_frpc else {"rotate": 1, "flip": 0}
        self.ours = bench.place(FRPCConv2d(*arguments, bias=False, **fractions))
        self.plain.weight = self.ours.weight
        self.turns = torch.tensor(ROTATE.variants(shape.kernel), device=bench.device).flatten()
        self.images = bench.randn(shape.batch, shape.channels, shape.side, shape.side).requires_grad_()
        self.direction = torch.randn_like(self.plain(self.images))

    def stacked(self, images: Tensor, layout: torch.memory_format, has_indices: bool) -> Tensor:
        conv, groups = self.plain, self.plain.groups
        planes = conv.weight.flatten(2).permute(2, 0, 1).contiguous().index_select(0, self.turns)
        turns = planes.unflatten(1, (groups, -1)).unflatten(0, (8, *conv.kernel_size)).permute(3, 0, 4, 1, 2, 5)
        filters = turns.flatten(0, 2).permute(0, 3, 1, 2).contiguous(memory_format=layout)
        responses = F.conv2d(
            images.contiguous(memory_format=layout), filters, None, conv.stride, conv.padding, 1, groups
        )
        responses = responses.unflatten(1, (groups, 8, -1))
        return (responses.max(2).values if has_indices else responses.amax(2)).flatten(1, 2)

    def work(self, layer: Layer, has_backward: bool) -> Work:
        if has_backward:
            return lambda: torch.autograd.grad(layer(self.images), [self.images, self.plain.weight], self.direction)
        return inference(layer, self.images)

    def best_stacked(self, has_backward: bool) -> Layer:
        """The fastest of four forms: either memory layout, with `amax` or with `max`."""
        forms = {
            f"{layout} {has_indices}": functools.partial(self.stacked, layout=layout, has_indices=has_indices)
            for layout in (torch.contiguous_format, torch.channels_last)
            for has_indices in (False, True)
        }
        work = {name: self.work(form, has_backward) for name, form in forms.items()}
        first, second = self.bench.times(work, rounds=1), self.bench.times(work, rounds=1)
        best = forms[min(forms, key=lambda name: min(first[name], second[name]))]
        with torch.no_grad():
            check_close(self.ours(self.images), best(self.images))
        return best

    def mixing(self) -> Work:
        """Our channel-mixing convolutions alone, on terms that are ready."""
        with mock.patch.object(Filters, "__call__", autospec=True, side_effect=Filters.__call__) as spy:
            self.work(self.ours, False)()
        calls = [call.args for call in spy.call_args_list if call.args[0].geometry.groups == self.shape.groups]
        return torch.no_grad()(lambda: [filters(term).shape for filters, term in calls])

    def cells(self, has_backward: bool, is_compiled: bool) -> list[str]:
        layers = {"plain": self.plain, "ours": self.ours}
        if not self.shape.is_frpc:
            layers["stacked"] = self.best_stacked(has_backward)
        if is_compiled:
            torch.compiler.reset()
            layers = {name: torch.compile(layer, fullgraph=True) for name, layer in layers.items()}
        work = {name: self.work(layer, has_backward) for name, layer in layers.items()}
        if is_compiled:
            self.bench.times(work, rounds=1)
            check_close(work["ours"](), self.work(self.ours, has_backward)())
        elif not has_backward:
            work["mixing"] = self.mixing()
        times = self.bench.times(work)
        at_most, at_least = self.shape.targets(has_backward)
        return [
            ratio(times["ours"] / times["plain"], at_most),
            ratio(times["stacked"] / times["ours"], at_least=at_least) if "stacked" in times else "",
            *([ratio(times["mixing"] / times["plain"])] if "mixing" in times else []),
        ]


def eager(bench: Bench) -> Iterator[Row]:
    yield [
        *("layer", "operations", "forward", "speed against stacked", "mixing alone"),
        *("with backward", "speed against stacked", "peak memory with backward"),
    ]
    for shape in SHAPES:
        contest = Contest(bench, shape)
        counts = [operations(layer, contest.images) for layer in (contest.ours, contest.plain)]
        cells = [*contest.cells(False, False), *contest.cells(True, False)]
        peaks = [bench.peak_bytes(contest.work(layer, True)) for layer in (contest.ours, contest.plain)]
        yield [str(shape), ratio(counts[0] / counts[1]), *cells, ratio(peaks[0] / peaks[1])]


def compiled(bench: Bench) -> Iterator[Row]:
    yield ["layer", "forward", "speed against stacked", "with backward", "speed against stacked"]
    for shape in COMPILED:
        contest = Contest(bench, shape)
        yield [str(shape), *contest.cells(False, True), *contest.cells(True, True)]
