"""Peak memory, growth with the input, and the time to set up."""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

import timm
from torch import nn

import anyangle_timm  # noqa: F401
from anyangle import FME, FRPC, FRPCConv2d, convert_model
from benchmarks.speed.measure import Bench, inference, training_step
from benchmarks.tables import Row, ratio

NETWORKS = ("resnet18", "resnet50")


def memory(bench: Bench) -> Iterator[Row]:
    yield ["work", *(f"`{name}_fme`" for name in NETWORKS)]
    for title, shape in (("batch 64", (64, 3, 224, 224)), ("one 2048² image", (1, 3, 2048, 2048))):
        images = bench.randn(*shape)

        def peak(name: str, images=images, **options: str) -> int:
            return bench.peak_bytes(inference(bench.place(timm.create_model(name, **options)), images))

        plain = {name: peak(name) for name in NETWORKS}
        for views in (4, 16):
            cells = [ratio(peak(f"{name}_fme", fme_views=f"c{views}") / plain[name], 1.3) for name in NETWORKS]
            yield [f"inference, {views} views, {title}", *cells]

    def training_peak(name: str, is_checkpointed: bool) -> int:
        model = bench.place(timm.create_model(name))
        model.set_grad_checkpointing(is_checkpointed)
        return bench.peak_bytes(training_step(model, bench.randn(8, 3, 224, 224)))

    peaks = [training_peak(f"{name}_fme", True) / training_peak(name, False) for name in NETWORKS]
    yield ["training at batch 8 with checkpointing, against plain without", *(ratio(each, 1.5) for each in peaks)]


def scaling(bench: Bench) -> Iterator[Row]:
    """Ten times the input should take at most ten times the time and the memory."""
    yield ["work", "10× the batch: time", "memory", "10× the area: time", "memory"]
    cases = [
        ("RPC, 256→256, forward", FRPCConv2d(256, 256, 3, padding=1, rotate=1, flip=0), inference, (16, 256, 14)),
        ("`resnet18_frpc`, inference", timm.create_model("resnet18_frpc"), inference, (4, 3, 224)),
        ("`resnet18_fme`, inference", timm.create_model("resnet18_fme"), inference, (4, 3, 224)),
        ("`resnet18`, inference", timm.create_model("resnet18"), inference, (4, 3, 224)),
        ("`resnet18_frpc`, training", timm.create_model("resnet18_frpc"), training_step, (4, 3, 224)),
        ("`resnet18_fme`, training", timm.create_model("resnet18_fme"), training_step, (2, 3, 224)),
    ]
    for title, model, run, (batch, channels, side) in cases:
        sizes = {"usual": (batch, side, side), "batch": (10 * batch, side, side), "area": (batch, 2 * side, 5 * side)}
        work = {
            name: run(bench.place(model), bench.randn(count, channels, *size)) for name, (count, *size) in sizes.items()
        }
        costs = bench.times(work), {name: bench.peak_bytes(each) for name, each in work.items()}
        yield [title, *(ratio(cost[name] / cost["usual"]) for name in ("batch", "area") for cost in costs)]


def setup(bench: Bench) -> Iterator[Row]:
    def seconds(samples: list[float], at_most: float) -> str:
        value = statistics.median(samples)
        return f"{value:.3f}" if value <= at_most else f"**{value:.3f}**"

    def converting(recipe: FME | FRPC, head: type[nn.Linear] | None = None) -> float:
        model = timm.create_model("resnet50")
        model.fc = model.fc if head is None else head(model.num_features, 10)
        model = bench.place(model)
        start = time.perf_counter()
        convert_model(model, recipe)
        return time.perf_counter() - start

    yield ["work", "seconds"]
    for recipe in (FME(), FRPC()):
        yield [
            f"`convert_model(resnet50, {type(recipe).__name__}())`",
            seconds([converting(recipe) for _ in range(3)], 0.1),
        ]
    own_head = type("OwnHead", (nn.Linear,), {"__module__": __name__})
    yield [
        "`FME()` with a head of the user's own, and so a run",
        seconds([converting(FME(), own_head) for _ in range(5)], 1),
    ]
    script = "import time, timm; start = time.perf_counter(); import anyangle_timm; print(time.perf_counter() - start)"
    imports = [float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(5)]
    yield ["`import anyangle_timm`, after timm", seconds(imports, 0.2)]
