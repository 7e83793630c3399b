"""Eager RPC with rotate=1 against stacked filters and a plain convolution, in float32 on the CPU.

The stacked baseline is the best of four: either memory layout, with `amax` or with `max`. Like ours, it starts
from the layer's weights. "Stacked beforehand" is the harder baseline of filters that were stacked once and kept.
"""

import argparse
import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from anyangle import FRPCConv2d
from timing import median_milliseconds

# Batch, input channels, filters, and the side of the map.
SHAPES = [
    (16, 256, 256, 14),
    (16, 256, 384, 13),
    (16, 512, 512, 7),
    (1, 256, 256, 14),
    (4, 320, 320, 37),
    (2, 1024, 1024, 10),
    (64, 256, 256, 14),
    (8, 64, 64, 56),
]
RING = [0, 1, 2, 5, 8, 7, 6, 3]
LAYOUTS = [torch.contiguous_format, torch.channels_last]
MAXIMA = [lambda responses: responses.amax(1), lambda responses: responses.max(1).values]


def stack(weight: Tensor, layout: torch.memory_format) -> Tensor:
    sources = [dict(zip(RING, RING[step:] + RING[:step], strict=True)) for step in range(8)]
    order = torch.tensor([[turn.get(tap, tap) for tap in range(9)] for turn in sources])
    planes = weight.flatten(2).permute(2, 0, 1).contiguous().index_select(0, order.flatten())
    turns = planes.unflatten(0, (8, 3, 3)).permute(0, 3, 1, 2, 4).flatten(0, 1)
    return turns.permute(0, 3, 1, 2).contiguous(memory_format=layout)


def contenders(layer: FRPCConv2d, images: Tensor, is_training: bool) -> dict[str, Callable[[], Tensor]]:
    def stacked(images: Tensor, layout: torch.memory_format, maximum: Callable, ready: Tensor | None) -> Tensor:
        filters = stack(layer.weight, layout) if ready is None else ready
        return maximum(F.conv2d(images.contiguous(memory_format=layout), filters, padding=1).unflatten(1, (8, -1)))

    work = {"plain": lambda: F.conv2d(images, layer.weight, padding=1), "ours": lambda: layer(images)}
    for layout in LAYOUTS:
        ready = stack(layer.weight.detach(), layout)
        for number, maximum in enumerate(MAXIMA):
            work[f"stacked {layout} {number}"] = functools.partial(stacked, images, layout, maximum, None)
            if not is_training:
                work[f"kept {layout} {number}"] = functools.partial(stacked, images, layout, maximum, ready)
            torch.testing.assert_close(stacked(images, layout, maximum, ready), layer(images), atol=1e-4, rtol=0)
    return work


def row(shape: tuple[int, int, int, int], rounds: int) -> str:
    batch, channels, filters, side = shape
    layer = FRPCConv2d(channels, filters, 3, padding=1, bias=False, rotate=1, flip=0)
    images = torch.randn(batch, channels, side, side, requires_grad=True)
    direction = torch.randn(batch, filters, side, side)

    def with_backward(forward: Callable[[], Tensor]) -> object:
        return torch.autograd.grad(forward(), [images, layer.weight], direction)

    with torch.no_grad():
        inference = median_milliseconds(contenders(layer, images, False), rounds)
    steps = {name: functools.partial(with_backward, run) for name, run in contenders(layer, images, True).items()}
    cells = [f"{batch}, {channels}→{filters}, {side}²"]
    for times in (inference, median_milliseconds(steps, rounds)):
        cells += [f"{times['ours']:.1f}", f"{times['ours'] / times['plain']:.1f}×"]
        for baseline in ("stacked", "kept"):
            if rivals := [time for name, time in times.items() if name.startswith(baseline)]:
                cells.append(f"{min(rivals) / times['ours']:.1f}×")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    columns = "ms | cost against plain | speed against stacked"
    print(f"| batch, channels, map | forward, {columns} | against stacked beforehand | with backward, {columns} |")
    print("|---" * 8 + "|")
    for shape in SHAPES:
        print(row(shape, rounds), flush=True)


if __name__ == "__main__":
    main()
