"""Whole models against the plain ones, on 224×224 images."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import timm
import torch
import ttach
from torch import nn

import anyangle_timm  # noqa: F401
from anyangle import FME, SDropout, convert_model
from benchmarks.speed.measure import Bench, inference, operations, training_step
from benchmarks.tables import Row, ratio

SIDE = 224
TRAINING_BATCH = 16


class Pair(NamedTuple):
    title: str
    plain: Callable[[], nn.Module]
    ours: Callable[[], nn.Module]
    batches: tuple[int, ...] = (1, 16)
    most_for_inference: float = math.inf
    most_for_training: float = math.inf
    faces_ttach: bool = False


def named(plain: str, name: str, options: dict | None = None, **settings: object) -> Pair:
    options = options or {}
    title = ", ".join([f"`{name}`", *(f"`{key}={value!r}`" for key, value in options.items())])
    return Pair(
        title, lambda: timm.create_model(plain, **options), lambda: timm.create_model(name, **options), **settings
    )


def converted(plain: str, recipe: object, options: dict | None = None, **settings: object) -> Pair:
    pair = named(plain, plain, options, **settings)
    return pair._replace(
        title=f"{pair.title}, `{type(recipe).__name__}()`", ours=lambda: convert_model(pair.plain(), recipe)
    )


ENSEMBLE = {"batches": (1, 16, 64), "most_for_inference": 4, "most_for_training": 3.9, "faces_ttach": True}
POOLED = {"most_for_inference": 1.1, "most_for_training": 1.12}
PAIRS = [
    named("resnet18", "resnet18_fme", **ENSEMBLE),
    named("resnet50", "resnet50_fme", **ENSEMBLE),
    named("resnet18", "resnet18_fme", {"features_only": True}),
    converted("mobilenetv3_large_100", FME()),
    named("resnet18", "resnet18_frpc", **POOLED),
    named("resnet50", "resnet50_frpc", **POOLED),
    named("convnext_atto", "convnext_atto_frpc"),
    named("zfnet_p", "zfnet_psrf", batches=(), most_for_training=1.3),
    converted("resnet18", SDropout(), {"drop_rate": 0.5}, batches=(), most_for_training=1.03),
]
COMPILED = [PAIRS[index] for index in (0, 4)]


def build(bench: Bench, pair: Pair) -> dict[str, nn.Module]:
    return {"plain": bench.place(pair.plain()), "ours": bench.place(pair.ours())}


def with_ttach(models: dict[str, nn.Module]) -> dict[str, nn.Module]:
    turns = ttach.Compose([ttach.Rotate90([0, 90, 180, 270])])
    return models | {"ttach": ttach.ClassificationTTAWrapper(models["plain"], turns)}


def inference_cell(bench: Bench, pair: Pair, models: dict[str, nn.Module], batch: int) -> str:
    images = bench.randn(batch, 3, SIDE, SIDE)
    models = with_ttach(models) if pair.faces_ttach else models
    times = bench.times({name: inference(model, images) for name, model in models.items()})
    cell = ratio(times["ours"] / times["plain"], pair.most_for_inference)
    return f"{cell} ({ratio(times['ttach'] / times['ours'], at_least=1.4)})" if pair.faces_ttach else cell


def training_cell(bench: Bench, pair: Pair, models: dict[str, nn.Module]) -> str:
    images = bench.randn(TRAINING_BATCH, 3, SIDE, SIDE)
    work = {name: training_step(model, images) for name, model in models.items()}
    times = bench.times(work, rounds=None if pair.most_for_training > 2 else 5)  # Tight targets need more rounds.
    return ratio(times["ours"] / times["plain"], pair.most_for_training)


def eager(bench: Bench) -> Iterator[Row]:
    yield ["model", "operations", "batch 1", "batch 16", "batch 64", f"training step, batch {TRAINING_BATCH}"]
    for pair in PAIRS:
        models = build(bench, pair)
        counts = {name: operations(model, bench.randn(1, 3, SIDE, SIDE)) for name, model in models.items()}
        cells = [inference_cell(bench, pair, models, batch) if batch in pair.batches else "" for batch in (1, 16, 64)]
        yield [pair.title, ratio(counts["ours"] / counts["plain"]), *cells, training_cell(bench, pair, models)]


def compiled(bench: Bench) -> Iterator[Row]:
    yield ["model", "batch 1", "batch 16", f"training step, batch {TRAINING_BATCH}"]
    for pair in COMPILED:
        torch.compiler.reset()
        models = {
            name: torch.compile(model, fullgraph=True, dynamic=False) for name, model in build(bench, pair).items()
        }
        untargeted = Pair(pair.title, pair.plain, pair.ours)
        cells = [inference_cell(bench, untargeted, models, batch) for batch in (1, 16)]
        yield [pair.title, *cells, training_cell(bench, untargeted, models)]
