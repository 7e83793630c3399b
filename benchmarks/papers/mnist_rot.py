"""Table 4 of the paper on the feature map ensemble: MNIST-rot-12k."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from anyangle import FME, convert_model
from images import Digits, rotated_mnist
from steps import Steps, build
from tables import paper_figure, print_table, read, spread


def run(protocol: Mapping[str, Any], data: Path, steps: Steps, seed: int) -> None:
    """With `validation`, that many training digits are held out, and the test digits are never read."""
    training, held_out = protocol["digits"]["train"], protocol.get("validation", 0)
    images, labels = rotated_mnist(data, training + protocol["digits"]["test"], protocol.get("centred", False))
    shown = slice(training - held_out)
    scored = slice(training - held_out, training) if held_out else slice(training, None)
    for name, candidate in protocol["candidates"].items():
        examples = Digits(images[shown], labels[shown], **candidate.get("augmentation", {}))
        for stage, model, tests in _stages(f"seed{seed}/{name}", candidate, examples, steps, seed):
            for views in tests["views"]:
                convert_model(model, FME(views, tests["reduce"]))
                steps.test(f"{stage}.{views}", model, Digits(images[scored], labels[scored]))


def _stages(
    name: str, candidate: Mapping[str, Any], examples: Digits, steps: Steps, seed: int
) -> Iterator[tuple[str, nn.Module, Mapping[str, Any]]]:
    """Each stage goes on from the weights of the one before."""
    weights = None
    for title, stage in candidate["stages"].items():
        model = build(candidate["network"], 10, seed)
        for layer in model.modules() if candidate.get("xavier") else ():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
        if "fme" in stage:
            convert_model(model, FME(**stage["fme"]))
        if weights:
            model.load_state_dict(weights)
        steps.train(f"{name}.{title}", model, examples, stage["training"] | {"transform": "none", "seed": seed})
        weights = model.state_dict()
        if "test" in stage:
            yield f"{name}.{title}", model, stage["test"]


def report(protocol: Mapping[str, Any], out: Path, paper: Mapping[str, Sequence[float]]) -> None:
    rows: list[Sequence[str]] = [(name, "", "", paper_figure(paper, name, 0)) for name in paper]
    for name, candidate in protocol["candidates"].items():
        for title, stage in candidate["stages"].items():
            for views in stage.get("test", {}).get("views", ()):
                results = read(out, f"*/{name}.{title}.{views}")
                loss = f"{statistics.mean(result['loss'] for result in results):.3f}"
                top1 = spread([result["top1"] for result in results], digits=2)
                rows.append((f"{name}, {title}", f"{views}, {stage['test']['reduce']}", loss, top1))
    print_table(["model", "views", "loss", "held-out top-1 %" if "validation" in protocol else "top-1 %"], rows)
