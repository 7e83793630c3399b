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

from anyangle import FME, Route, calibrate, convert_model
from photos import accuracy, logits, read

DIAL = (1.2, 1.5, 2, 4)
FEW = 64
"""The photos that also run one by one, and at each turn."""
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


def measure(methods: dict[str, nn.Module], images: Tensor, size: int) -> tuple[dict[str, Tensor], dict[str, float]]:
    """The outputs, and the time against the first method. A router's cost depends on the image, so each is timed."""
    outputs, seconds = defaultdict(list), defaultdict(float)
    for model in methods.values():
        model(images[:1])
    for chunk in images.split(16):
        for name, model in methods.items():
            start = time.perf_counter()
            outputs[name] += [model(batch) for batch in chunk.split(size)]
            seconds[name] += time.perf_counter() - start
    first = next(iter(seconds.values()))
    return {name: torch.cat(each) for name, each in outputs.items()}, {name: seconds[name] / first for name in methods}


def compare(name: str, data: Path, has_equiadapt: bool, panel: plt.Axes) -> None:
    plain = timm.create_model(name, pretrained=True).eval()
    photos, classes = read(data, plain)
    shown, images, labels = photos[::2], photos[1::2].contiguous(), classes[1::2]
    peer, wrapper = best_ttach(plain, images, labels)
    methods = {"plain, upright": plain, peer: wrapper}
    methods["FME()"] = convert_model(copy.deepcopy(plain), FME())
    methods['Route(by="confidence")'] = convert_model(copy.deepcopy(plain), Route(by="confidence"))
    if has_equiadapt:
        methods["equiadapt"] = with_equiadapt(plain, shown)
    notes = defaultdict(lambda: " | ")
    for cost in DIAL:
        row, start = f"Route(cost={cost:g})", time.perf_counter()
        methods[row] = calibrate(convert_model(copy.deepcopy(plain), Route(cost=cost)), shown.split(16))
        held_out = methods[row]._anyangle_router.settings.held_out_accuracy
        notes[row] = f"{100 * held_out:.0f} | {time.perf_counter() - start:.0f}"

    few = images[:FEW]
    (alone, single), (outputs, batched) = measure(methods, few, 1), measure(methods, images, 16)
    print(f"\n| `{name}` | top-1 % | time, batch 1 | time, batch 16 | held-out turns found, % | calibration, s |")
    print("|---" * 6 + "|")
    points = {row: (batched[row], accuracy(outputs[row], labels)) for row in methods}
    for row in methods:
        print(f"| {row} | {points[row][1]:.1f} | {single[row]:.2f}× | {batched[row]:.2f}× | {notes[row]} |")
    upright = outputs[DEFAULT][:FEW]
    by_turn = max((logits(methods[DEFAULT], few.rot90(turns, (2, 3))) - upright).abs().max() for turns in (1, 2, 3))
    print(
        f"\n{DEFAULT}: {single[peer] / single[DEFAULT]:.2f}× and {batched[peer] / batched[DEFAULT]:.2f}× ttach's "
        f"throughput; a logit changes by at most {by_turn:.1e} with the turn, "
        f"{(alone[DEFAULT] - upright).abs().max():.1e} with the batch",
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
    parser.add_argument(
        "--equiadapt", action="store_true", help="add its row for resnet18; needs `pip install equiadapt`"
    )
    arguments = parser.parse_args()
    torch.manual_seed(0)
    figure, panels = plt.subplots(1, 2, figsize=(9, 4.2), layout="constrained")
    for name, panel in zip(("resnet18", "resnet50"), panels, strict=True):
        compare(name, arguments.data, arguments.equiadapt and name == "resnet18", panel)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(arguments.plot, dpi=100)


if __name__ == "__main__":
    main()
