"""Table 4 of the paper on the feature map ensemble: MNIST-rot-12k."""

import functools
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from anyangle import FME, convert_model
from anyangle_cli._training.scores import means, totals_of
from digits import Digits, rotated_mnist
from steps import TEST_BATCH, Steps, build
from tables import paper_figure, print_table, read, spread


def run(protocol: Mapping[str, Any], data: Path, steps: Steps, seed: int) -> None:
    """With `validation`, that many training digits are held out, and the test digits are never scored."""
    training, held_out = protocol["digits"]["train"], protocol.get("validation", 0)
    images, labels = rotated_mnist(data, training + protocol["digits"]["test"], protocol.get("centred", False))
    shown = slice(training - held_out)
    scored = slice(training - held_out, training) if held_out else slice(training, None)
    for name, candidate in protocol["candidates"].items():
        model = build(candidate["network"], 10, seed)
        for layer in model.modules() if candidate.get("xavier") else ():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
        if candidate["fme"]:
            convert_model(model, FME(**candidate["fme"]))
        examples = Digits(images[shown], labels[shown], **candidate.get("augmentation", {}))
        steps.train(f"seed{seed}/{name}", model, examples, candidate["training"] | {"transform": "none", "seed": seed})
        for views in candidate["test"]["views"]:
            convert_model(model, FME(views, candidate["test"]["reduce"]))
            steps.keep(f"seed{seed}/{name}.{views}", functools.partial(scores, model, images[scored], labels[scored]))


@torch.no_grad()
def scores(model: nn.Module, images: Tensor, labels: Tensor) -> dict[str, float]:
    """`swaps` is the fraction of all digits that are a 6 taken for a 9, or a 9 for a 6."""
    device = next(model.parameters()).device
    logits = torch.cat([model(batch.to(device)).cpu() for batch in images.split(TEST_BATCH)])
    answers = logits.argmax(1)
    swaps = (answers.minimum(labels) == 6) & (answers.maximum(labels) == 9)
    return means(totals_of(logits, labels).tolist()) | {"swaps": swaps.double().mean().item()}


def report(protocol: Mapping[str, Any], out: Path, paper: Mapping[str, Sequence[float]]) -> None:
    rows: list[Sequence[str]] = [(name, "", paper_figure(paper, name, 0), "", "") for name in paper]
    for name, candidate in protocol["candidates"].items():
        for views in candidate["test"]["views"]:
            results = read(out, f"*/{name}.{views}")
            top1, swaps = (spread([result[key] for result in results], digits=2) for key in ("top1", "swaps"))
            loss = f"{statistics.mean(result['loss'] for result in results):.3f}"
            rows.append((name, f"{views}, {candidate['test']['reduce']}", top1, swaps, loss))
    top1 = "held-out top-1 %" if "validation" in protocol else "top-1 %"
    print_table(["model", "views", top1, "6 and 9 swapped, %", "loss"], rows)
