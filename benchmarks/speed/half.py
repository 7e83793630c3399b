"""bf16 on one image: the time, and how far the outputs stray from those in float64."""

import copy
from collections.abc import Iterator
from dataclasses import replace

import timm
import torch
from torch import Tensor, nn

import anyangle_timm  # noqa: F401
from anyangle import FRPCConv2d
from benchmarks.speed.measure import Bench, inference
from benchmarks.tables import Row, ratio


def _layers(channels: int, **fractions: float) -> tuple[nn.Module, nn.Module]:
    ours, plain = FRPCConv2d(channels, channels, 3, padding=1, **fractions), nn.Conv2d(channels, channels, 3, padding=1)
    plain.weight, plain.bias = ours.weight, ours.bias
    return plain, ours


def _models(plain: str, name: str) -> tuple[nn.Module, nn.Module]:
    original, ours = timm.create_model(plain, zero_init_last=False), timm.create_model(name)
    ours.load_state_dict(original.state_dict())
    return original, ours


@torch.no_grad()
def _error(model: nn.Module, images: Tensor) -> float:
    exact = copy.deepcopy(model).cpu().double()(images.cpu().double())
    return ((model(images).cpu() - exact).norm() / exact.norm()).item()


def table(bench: Bench) -> Iterator[Row]:
    bench = replace(bench, dtype=torch.bfloat16)
    yield ["bf16, batch 1", "time", "error of the plain one", "our error"]
    cases = {
        "RPC, 256→256, 14²": (_layers(256, rotate=1, flip=0), (256, 14)),
        "RPC, 64→64, 56²": (_layers(64, rotate=1, flip=0), (64, 56)),
        "FRPC, 256→256, 14²": (_layers(256), (256, 14)),
        "`resnet18_frpc`": (_models("resnet18", "resnet18_frpc"), (3, 224)),
        "`resnet18_fme`": (_models("resnet18", "resnet18_fme"), (3, 224)),
    }
    for title, (pair, (channels, side)) in cases.items():
        (plain, ours), images = (bench.place(each).eval() for each in pair), bench.randn(1, channels, side, side)
        times = bench.times({"plain": inference(plain, images), "ours": inference(ours, images)})
        yield [title, ratio(times["ours"] / times["plain"]), *(f"{_error(each, images):.2%}" for each in (plain, ours))]
