"""Accuracy against cost for the plain model, ttach, FME and Route. It needs `pip install ttach`.

Routers are fitted on every second photo, and all methods are tested on the others, taking turns.
"""

import argparse
import copy
import time
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt
import timm
import torch
import ttach
from torch import Tensor, nn

from anyangle import FME, Route, calibrate, convert_model, orientation
from photos import accuracy, logits, read

DIAL = (1.2, 1.5, 2, 3, 4)
BATCHES = (1, 16)
DEFAULT = f"Route(cost={Route().cost:g})"


def best_ttach(plain: nn.Module, images: Tensor, labels: Tensor) -> tuple[str, nn.Module]:
    """Its merge is chosen on the test photos themselves, which can only favour it."""
    views = [logits(plain, images.rot90(turns, (2, 3))) for turns in range(4)]

    def score(choice: tuple[str, bool]) -> float:
        merger = ttach.base.Merger(choice[0], len(views))
        for view in views:
            merger.append(view.softmax(1) if choice[1] else view)
        return accuracy(merger.result, labels)

    merges = [(mode, True) for mode in ("mean", "gmean", "max", "tsharpen")] + [("mean", False), ("max", False)]
    mode, is_softmax = max(merges, key=score)
    model = nn.Sequential(plain, nn.Softmax(1)) if is_softmax else plain
    wrapper = ttach.ClassificationTTAWrapper(model, ttach.Compose([ttach.Rotate90([0, 90, 180, 270])]), mode)
    return f"ttach, {mode} of {'probabilities' if is_softmax else 'logits'}", wrapper


def with_equiadapt(plain: nn.Module, upright: Tensor, epochs: int = 20) -> nn.Module:
    """Its C4 canonicaliser, trained by its prior loss on the photos that our routers get."""
    from types import SimpleNamespace

    import equiadapt

    options = SimpleNamespace(beta=1.0, input_crop_ratio=0.9, resize_shape=64)
    network = equiadapt.ESCNNEquivariantNetwork((3, 64, 64), out_channels=8, kernel_size=5, num_layers=3)
    canonicaliser = equiadapt.GroupEquivariantImageCanonicalization(network, options, tuple(upright.shape[1:]))
    optimiser = torch.optim.AdamW(canonicaliser.parameters(), 3e-3)
    canonicaliser.device = upright.device
    with torch.enable_grad():
        for _ in range(epochs):
            for rows in torch.randperm(len(upright)).split(16):
                canonicaliser.get_groupelement(upright[rows])
                optimiser.zero_grad()
                canonicaliser.get_prior_regularization_loss().backward()
                optimiser.step()
    return nn.Sequential(canonicaliser, plain).eval()


def measure(methods: dict[str, nn.Module], images: Tensor) -> tuple[dict[str, Tensor], dict[tuple[str, int], float]]:
    """A router's cost depends on the image, so every photo is timed."""
    outputs, seconds = defaultdict(list), defaultdict(float)
    for model in methods.values():
        model(images[:16]), model(images[:1])
    for chunk in images.split(max(BATCHES)):
        for name, model in methods.items():
            for size in BATCHES:
                start = time.perf_counter()
                outputs[name, size] += [model(batch) for batch in chunk.split(size)]
                seconds[name, size] += time.perf_counter() - start
    return {key: torch.cat(value) for key, value in outputs.items()}, seconds


def compare(name: str, data: Path, has_equiadapt: bool, panel: plt.Axes) -> None:
    plain = timm.create_model(name, pretrained=True).eval()
    photos, classes = read(data, plain)
    shown, images, labels = photos[::2], photos[1::2].contiguous(), classes[1::2]
    peer, wrapper = best_ttach(plain, images, labels)
    methods = {"plain, upright": plain, peer: wrapper}
    if has_equiadapt:
        methods["equiadapt"] = with_equiadapt(plain, shown)
    methods["FME()"] = convert_model(copy.deepcopy(plain), FME())
    methods['Route(by="confidence")'] = convert_model(copy.deepcopy(plain), Route(by="confidence"))
    notes = defaultdict(lambda: " | ")
    for cost in DIAL:
        row, start = f"Route(cost={cost:g})", time.perf_counter()
        methods[row] = calibrate(convert_model(copy.deepcopy(plain), Route(cost=cost)), shown.split(16))
        elapsed = time.perf_counter() - start
        notes[row] = f"{100 * (orientation(methods[row], images).degrees == 0).float().mean():.0f} | {elapsed:.0f}"

    outputs, seconds = measure(methods, images)
    print(f"\n| `{name}` | top-1 % | time, batch 1 | time, batch 16 | turn found, % | calibration, s |\n{'|---' * 6}|")
    points = {}
    for row in methods:
        costs = [seconds[row, size] / seconds["plain, upright", size] for size in BATCHES]
        points[row] = costs[-1], accuracy(outputs[row, BATCHES[-1]], labels)
        print(f"| {row} | {points[row][1]:.1f} | {' | '.join(f'{cost:.2f}×' for cost in costs)} | {notes[row]} |")
    turned = [logits(methods[DEFAULT], images.rot90(turns, (2, 3))) for turns in range(4)]
    speeds = " and ".join(f"{seconds[peer, size] / seconds[DEFAULT, size]:.2f}×" for size in BATCHES)
    print(
        f"\n{DEFAULT}: {speeds} ttach's throughput; "
        f"top-1 by turn {[round(accuracy(each, labels), 1) for each in turned]}; "
        f"largest change of a logit {max((each - turned[0]).abs().max() for each in turned):.1e} by turn, "
        f"{(outputs[DEFAULT, 1] - outputs[DEFAULT, 16]).abs().max():.1e} by batch",
        flush=True,
    )

    dial = [points.pop(f"Route(cost={cost:g})") for cost in DIAL]
    panel.plot(*zip(*dial, strict=True), "o-", label=f"Route, cost {DIAL[0]} to {DIAL[-1]}")
    for (row, point), marker in zip(points.items(), "*sv^D", strict=False):
        panel.plot(*point, marker, markersize=9, label="ttach, best merge" if row == peer else row)
    panel.set(title=name, xlabel="time against the plain model, batch 16", ylabel="top-1 % at any quarter turn")
    panel.grid(alpha=0.3)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="ImageNet photos, in folders named by WordNet id")
    parser.add_argument("--plot", type=Path, default=Path("routing.png"))
    parser.add_argument("--equiadapt", action="store_true", help="add a row for it; needs `pip install equiadapt`")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    figure, panels = plt.subplots(1, 2, figsize=(9, 4.2), layout="constrained")
    for name, panel in zip(("resnet18", "resnet50"), panels, strict=True):
        compare(name, arguments.data, arguments.equiadapt, panel)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(arguments.plot, dpi=100)


if __name__ == "__main__":
    main()
