"""How much faster the DFT path is than the stacked one, by a group's shape. The layer's rule comes from here."""

import functools

import torch

from anyangle._conv.dft import DftConv
from anyangle._conv.functional import _faster_path
from anyangle._conv.stacked import StackedConv
from anyangle._conv.symmetries import FLIP_LEFT_RIGHT, ROTATE, Symmetry
from timing import median_milliseconds

# Channels and filters in a group, groups, kernel size, and the side of the map.
SHAPES = [
    (3, 32, 1, 7, 64),
    (16, 16, 1, 3, 56),
    (32, 32, 1, 3, 28),
    (64, 16, 1, 3, 28),
    (64, 64, 1, 3, 28),
    (64, 64, 1, 5, 28),
    (128, 32, 1, 3, 14),
    (256, 16, 1, 3, 14),
    (256, 64, 1, 3, 14),
    (512, 64, 1, 3, 7),
    (512, 256, 1, 3, 7),
    (1, 1, 256, 3, 14),
    (1, 1, 96, 7, 14),
    (4, 1, 32, 3, 14),
    (8, 2, 32, 3, 14),
    (16, 16, 16, 3, 14),
    (112, 28, 8, 3, 7),
]


def cells(symmetry: Symmetry, channels: int, filters: int, groups: int, size: int, side: int) -> str:
    pixels = torch.randn(8, side + size - 1, side + size - 1, channels * groups, requires_grad=True)
    weight = torch.randn(filters * groups, channels, size, size, requires_grad=True)

    def run(path: type, is_training: bool) -> None:
        with torch.set_grad_enabled(is_training):
            output = path(symmetry, size, (1, 1), (1, 1), groups)(pixels, weight)
        if is_training:
            torch.autograd.grad(output.sum(), [pixels, weight])

    ratios = []
    for is_training in (False, True):
        work = {path.__name__: functools.partial(run, path, is_training) for path in (StackedConv, DftConv)}
        times = median_milliseconds(work, rounds=9)
        ratios.append(f"{times['StackedConv'] / times['DftConv']:.2f}×")
    return " | ".join([*ratios, _faster_path(symmetry, channels, filters, groups).__name__])


def main() -> None:
    print(
        "| channels, filters, groups, kernel, map | turns | with backward | chosen | flips | with backward | chosen |"
    )
    print("|---" * 7 + "|")
    for shape in SHAPES:
        print(f"| {shape} | {cells(ROTATE, *shape)} | {cells(FLIP_LEFT_RIGHT, *shape)} |", flush=True)


if __name__ == "__main__":
    main()
