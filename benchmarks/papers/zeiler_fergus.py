"""Table 2 and Figures 3 to 5 of the paper on flip-rotate-pooling: eight variants of the Zeiler-Fergus network."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torchvision.transforms.functional import center_crop, ten_crop

from anyangle_cli._training.batches import Batch, Examples, HeldOutBatches
from images import ClassFolders
from steps import TEST_BATCH, Steps, build
from tables import paper_figure, print_table, read, spread

_DROPOUT_PAIRS = ("zfnet", "zfnet_s", "zfnet_p", "zfnet_ps")
_BY_ANGLE = ("zfnet_p", "zfnet_ps", "zfnet_psr_full", "zfnet_psrf")


class TenViews(nn.Module):
    """The mean of the class probabilities over the four corners, the middle, and their mirror images."""

    def __init__(self, model: nn.Module, side: int) -> None:
        super().__init__()
        self.model, self.side = model, side

    def forward(self, images: Tensor) -> Tensor:
        return torch.stack([self.model(crop).float().softmax(1) for crop in ten_crop(images, self.side)]).mean(0).log()


@dataclass(frozen=True)
class Middles:
    examples: Examples
    side: int

    def __len__(self) -> int:
        return len(self.examples)

    def load(self, indices: Sequence[int]) -> Batch:
        images, labels = self.examples.load(indices)
        return center_crop(images, self.side), labels


def run(protocol: Mapping[str, Any], data: Path, steps: Steps, seed: int) -> None:
    folders, side = ClassFolders(data, **protocol["images"]), protocol["augmentation"]["side"]
    shown, test = folders.examples("train", protocol["augmentation"]), folders.examples("test")
    watched = HeldOutBatches(Middles(folders.examples("test", most=protocol.get("watched_images")), side), TEST_BATCH)
    for variant in protocol["variants"]:
        name = f"seed{seed}/{variant}"
        network = {key: variant if value == "VARIANT" else value for key, value in protocol["network"].items()}
        model = build(network, len(folders.classes), seed)
        steps.train(name, model, shown, protocol["training"] | {"transform": "none", "seed": seed}, watched)
        steps.test(name, TenViews(model, side), test)
        audited = Middles(folders.examples("test", most=protocol.get("audited_images")), side)
        steps.audit(f"{name}.audit", model, audited)


def report(protocol: Mapping[str, Any], out: Path, paper: Mapping[str, Sequence[float]]) -> None:
    rows = []
    for variant in protocol["variants"]:
        tests, audits, histories = (read(out, f"*/{variant}{kind}") for kind in ("", ".audit", ".history"))
        rows.append([f"`{variant}`", str(len(tests))])
        for column, key in enumerate(("top1", "top5")):
            rows[-1] += [paper_figure(paper, variant, column), spread([1 - test[key] for test in tests])]
        rows[-1].append(spread([audit["accuracy"]["mean"] for audit in audits]))
        rows[-1].append(f"{np.mean([history[-1]['cpu_seconds'] / len(history) for history in histories]):.0f}")
    errors = [f"top-{k} error, {whose}" for k in (1, 5) for whose in ("paper", "ours")]
    print_table(["%", "seeds", *errors, "accuracy over 64 angles", "core-seconds an epoch"], rows)
    _plot(protocol["variants"], out).savefig(out / "zfnet.png", dpi=90)


def _plot(variants: Sequence[str], out: Path) -> Figure:
    """The means over the seeds."""
    figure = Figure(figsize=(12, 3.7), layout="constrained")
    by_epoch, by_time, by_angle = figure.subplots(1, 3)
    for place, variant in enumerate(variants):
        style = {"color": f"C{place}", "label": variant}
        if variant in _DROPOUT_PAIRS:
            histories = read(out, f"*/{variant}.history")
            seconds = np.mean([[epoch["cpu_seconds"] for epoch in history] for history in histories], 0)
            errors = 100 - 100 * np.mean([[epoch["validation"]["top1"] for epoch in h] for h in histories], 0)
            by_epoch.plot(range(1, len(errors) + 1), errors, marker=".", **style)
            by_time.plot(seconds, errors, marker=".", **style)
        if variant in _BY_ANGLE:
            audits = read(out, f"*/{variant}.audit")
            by_angle.plot(audits[0]["angles"], 100 * np.mean([a["accuracy"]["turned"] for a in audits], 0), **style)
    by_epoch.set(xlabel="epoch", ylabel="top-1 error with one view, %")
    by_epoch.xaxis.get_major_locator().set_params(integer=True)
    by_time.set(xlabel="core-seconds of training")
    by_angle.set(xlabel="degrees", ylabel="accuracy, %", xticks=range(0, 361, 90))
    for axes in figure.axes:
        axes.grid(alpha=0.3)
        axes.legend()
    return figure
