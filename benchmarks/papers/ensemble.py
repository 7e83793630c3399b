"""Tables 2, 3 and 5 of the paper on the feature map ensemble: FME against augmentation and test-time views."""

import copy
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from anyangle import FME, FeatureEnsemble, convert_model
from images import ClassFolders
from steps import Steps, build
from tables import paper_figure, print_table, read, spread

_TEST_TIME_VIEWS = ("none", "max", "mean")


class WithViews(nn.Module):
    """Test-time augmentation: the maximum or mean of the class probabilities over the quarter turns."""

    def __init__(self, model: nn.Module, reduce: str) -> None:
        super().__init__()
        self.ensemble = FeatureEnsemble(nn.Sequential(model, nn.Softmax(1)), "c4", reduce)

    def forward(self, images: Tensor) -> Tensor:
        return self.ensemble(images).log()


def run(protocol: Mapping[str, Any], data: Path, steps: Steps, seed: int) -> None:
    """The upright model is trained once, and each seed fine-tunes it anew."""
    folders = ClassFolders(data, **protocol["images"])
    shown = folders.examples("train", protocol["augmentation"])
    tuned_on = folders.examples("train", protocol["augmentation"], protocol.get("fine_tune_images"))
    test = folders.examples("test")

    def test_with_views(name: str, model: nn.Module, transform: Any) -> None:
        steps.test(f"{name}.none", model, test, transform)
        for reduce in _TEST_TIME_VIEWS[1:]:
            steps.test(f"{name}.{reduce}", WithViews(model, reduce), test, transform)

    def fine_tuned(name: str, transform: str, *recipes: FME) -> nn.Module:
        model = build(protocol["network"], len(folders.classes), seed)
        model.load_state_dict(weights)
        settings = protocol["training"] | protocol["fine_tuning"] | {"transform": transform, "seed": seed}
        return steps.train(name, convert_model(model, *recipes) if recipes else model, tuned_on, settings)

    upright = build(protocol["network"], len(folders.classes), seed=0)
    steps.train("upright", upright, shown, protocol["training"] | {"transform": "none"})
    steps.test("upright", upright, test)
    weights = copy.deepcopy(upright.state_dict())
    for transform in protocol["transforms"]:
        test_with_views(f"{transform}/baseline", upright, transform)
        name = f"{transform}/seed{seed}/augmented"
        test_with_views(name, fine_tuned(name, transform), transform)
        for reduce in protocol["reductions"]:
            name = f"{transform}/seed{seed}/fme.{reduce}"
            steps.test(name, fine_tuned(name, transform, FME(reduce=reduce)), test, transform)


def report(protocol: Mapping[str, Any], out: Path, paper: Mapping[str, Sequence[float]]) -> None:
    others = [f"{model}.{views}" for model in ("baseline", "augmented") for views in _TEST_TIME_VIEWS]

    def scores(transform: str, method: str) -> list[float]:
        return [result["top1"] for result in read(out, f"{transform}/**/{method}")]

    methods = [*others, *(f"fme.{reduce}" for reduce in protocol["reductions"])]
    rows, lead = [[method] for method in methods], ["fme.max over the best other"]
    for transform in protocol["transforms"]:
        column = "ABC".index(transform)
        for row, method in zip(rows, methods, strict=True):
            row += [paper_figure(paper, method, column), spread(scores(transform, method))]
        theirs = {method: figures[column] for method, figures in paper.items()}
        ours = {method: 100 * statistics.mean(scores(transform, method)) for method in methods}
        for figures in (theirs, ours):
            best = max(figures.get(other) or 0 for other in others)
            lead.append(f"{figures['fme.max'] - best:+.1f}" if figures.get("fme.max") is not None else "")
    header = [f"{transform}, {whose}" for transform in protocol["transforms"] for whose in ("paper", "ours")]
    print_table(["top-1 %", *header], [*rows, lead])
    print(f"\nOn upright images, the baseline gets {read(out, 'upright')[0]['top1']:.1%}.")
