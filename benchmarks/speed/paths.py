"""How much faster the DFT path is than the stacked one, by a group's shape. The layer's rule comes from here."""

import functools
from collections.abc import Iterator
from unittest import mock

import torch

from anyangle import FRPCConv2d
from anyangle._conv import functional
from anyangle._conv.dft import DftConv
from anyangle._conv.stacked import StackedConv
from anyangle._conv.symmetries import FLIP_LEFT_RIGHT, ROTATE, Symmetry
from benchmarks.speed.measure import Bench
from benchmarks.tables import Row, ratio

# Channels and filters in a group, groups, kernel size, and the side of the map.
SHAPES = [
    (3, 32, 1, 7, 64),
    (16, 16, 1, 3, 56),
    (32, 32, 1, 3, 28),
    (64, 16, 1, 3, 28),
    (64, 64, 1, 3, 28),
    (64, 64, 1, 5, 28),
    (128, 16, 1, 3, 28),
    (128, 32, 1, 3, 14),
    (256, 32, 1, 3, 14),
    (256, 16, 1, 3, 14),
    (256, 64, 1, 3, 14),
    (512, 64, 1, 3, 7),
    (32, 32, 1, 7, 28),
    (512, 256, 1, 3, 7),
    (1, 1, 256, 3, 14),
    (1, 1, 96, 7, 14),
    (4, 1, 32, 3, 14),
    (8, 2, 32, 3, 14),
    (16, 16, 16, 3, 14),
    (112, 28, 8, 3, 7),
]


def cells(bench: Bench, symmetry: Symmetry, channels: int, filters: int, groups: int, size: int, side: int) -> Row:
    images = bench.randn(8, channels * groups, side, side).requires_grad_()
    fractions = {"rotate": int(symmetry is ROTATE), "flip": int(symmetry is not ROTATE)}
    filters_in_all = filters * groups * (1 + fractions["flip"])  # Flips come in two kinds.
    layers = {
        path: bench.place(FRPCConv2d(channels * groups, filters_in_all, size, 1, "same", groups=groups, **fractions))
        for path in (StackedConv, DftConv)
    }

    def run(path: type, is_training: bool) -> None:
        with torch.set_grad_enabled(is_training), mock.patch.object(functional, "_faster_path", return_value=path):
            output = layers[path](images)
        if is_training:
            torch.autograd.grad(output.sum(), [images, layers[path].weight])

    ratios = []
    for is_training in (False, True):
        work = {path.__name__: functools.partial(run, path, is_training) for path in (StackedConv, DftConv)}
        times = bench.times(work, rounds=5)
        ratios.append(ratio(times["StackedConv"] / times["DftConv"]))
    return [*ratios, functional._faster_path(symmetry, channels, filters, groups, bench.dtype.itemsize == 2).__name__]


def table(bench: Bench) -> Iterator[Row]:
    yield [
        "channels, filters, groups, kernel, map",
        "turns",
        "with backward",
        "chosen",
        "flips",
        "with backward",
        "chosen",
    ]
    for shape in SHAPES:
        yield [str(shape), *cells(bench, ROTATE, *shape), *cells(bench, FLIP_LEFT_RIGHT, *shape)]
