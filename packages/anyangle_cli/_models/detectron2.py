"""The folder of a Detectron2 run."""

from pathlib import Path
from typing import Any

from torch import Tensor

from anyangle_cli._errors import CommandError
from anyangle_cli._labels import Labels
from anyangle_cli._models.base import Model, image_config


class Detectron2Model(Model):
    task = "objects"

    def __init__(self, folder: Path, weights: Path | None) -> None:
        from anyangle_detectron2 import load_run

        run = load_run(str(folder), str(weights) if weights else None)
        if not run.classes:
            raise CommandError(f"{folder} holds a model without classes of objects, which the command does not run.")
        self.network, self.labels = run.model, Labels.named(run.classes)
        self.keypoint_names = run.keypoints
        # Its models take values up to 255, and normalise by themselves.
        fit = {"longest": run.longest_side, "order": [2, 1, 0] if run.colours == "BGR" else None}
        self.config = image_config(
            1 if run.colours == "L" else 3, run.shortest_side, {"mean": [0], "std": [1 / 255]}, **fit
        )

    def batch_of(self, image: Tensor) -> Any:
        return [{"image": image}]

    def _write(self, folder: Path) -> None:
        raise CommandError("A Detectron2 run needs no converting. Give --recipe to predict and audit.")
