"""`anyangle train`: fine-tune a model, through its conversion, on classes or masks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from timm.optim import list_optimizers
from tqdm import tqdm

from anyangle import describe, recorded_recipes
from anyangle.extend import HoldsRouter, check_choice
from anyangle_cli._arguments import parse_recipe
from anyangle_cli._errors import CommandError, explained, note, printable
from anyangle_cli._examples import check_readable
from anyangle_cli._files import write_json
from anyangle_cli._models import check_not_source, check_runs, folder_of, open_model
from anyangle_cli._models.base import Model, Request
from anyangle_cli._output import Output
from anyangle_cli._ownership import CHECKPOINT, CONFIG, CURVES, HISTORY, WEIGHTS
from anyangle_cli._recipes import apply_recipes, calibrate_on
from anyangle_cli._training.batches import HeldOutBatches, seed_from
from anyangle_cli._training.curves import save_curves
from anyangle_cli._training.digests import content_digest
from anyangle_cli._training.loop import Epoch, Trainer, start_accelerator
from anyangle_cli._training.settings import Precision, Settings
from anyangle_cli._training.tasks import Data, Prepared


@dataclass(frozen=True)
class TrainCommand:
    model: str
    data: Data
    out: Path
    settings: Settings
    request: Request
    recipes: Sequence[str]
    model_options: Sequence[str]
    precision: Precision
    workers: int
    checkpoint_seconds: float
    overwrite: bool

    def run(self) -> None:
        self._check_arguments()
        recipes, request = [parse_recipe(text) for text in self.recipes], self.request
        output = Output.of_training(self.out, self.overwrite)
        accelerator = start_accelerator(self.precision)
        try:
            with accelerator.main_process_first():  # The check undoes a save that was killed.
                output.check()
            seed_from("weights", self.settings.seed)
            with accelerator.local_main_process_first():  # One download for each machine.
                # A segmenter's classes are named once its masks have been read.
                model = open_model(self.model, replace(request, classes=None) if self.data.masks else request, True)
            self.data.check(model)
            prepared = self.data.prepared(model, request, accelerator.on_main_process(note))
            model.prepare_training()
            apply_recipes(model, recipes)
            if isinstance(model.network, HoldsRouter):
                model.network.to(accelerator.device)
                calibrate_on(model, prepared.folders[0], model.bands)
            check_runs(model)
            history = self._train(accelerator, model, prepared)
            if accelerator.is_main_process:
                with output.saving() as staging:
                    model.save(staging)
                    _save_history(history, staging)
                accelerator.print(f"Saved the model, {CURVES} and {HISTORY} in {printable(self.out)}")
        finally:
            accelerator.end_training()

    def _check_arguments(self) -> None:
        check_not_source(self.out, self.model)
        for folder in filter(None, (self.data.images, self.data.val, self.data.masks, self.data.val_masks)):
            if self.out.resolve().is_relative_to(folder.resolve()):
                raise CommandError(f"--out lies inside {folder}, where its plot would count as an image.")
        with explained("--optimiser takes timm's names"):
            check_choice("optimiser", self.settings.optimiser, list_optimizers())  # type: ignore[arg-type]

    def _train(self, accelerator: Accelerator, model: Model, prepared: Prepared) -> list[Epoch]:
        settings, validation = self.settings, prepared.validation
        trainer = Trainer(
            accelerator,
            model.network,
            prepared.training,
            settings,
            self.out / CHECKPOINT,
            HeldOutBatches(validation, settings.batch_size, settings.transform) if len(validation) else None,
            self._identity(model) | prepared.identity,
            self.workers,
            self.checkpoint_seconds,
            self._report,
            replace_other_run=self.overwrite,
        )
        if not trainer.progress.step:  # A resumed run has read these very bytes before.
            for folder in prepared.folders:
                check_readable(folder.root, folder.files, model.bands, model.channels)
        accelerator.print(describe(model.network))
        accelerator.print(prepared.summary)
        if model.bands.ranges:
            ranges = "; ".join(f"{low:g} to {high:g}" for low, high in model.bands.ranges)
            accelerator.print(f"The bands' ranges are {ranges}.")
        if trainer.progress.step:
            accelerator.print(f"Resuming at step {trainer.progress.step} of {trainer.steps}.")
        with explained(f"Training {self.model} failed"):
            return trainer.train()

    def _identity(self, model: Model) -> dict[str, Any]:
        """All that decides the result, besides the settings and the data. A checkpoint has to agree on each."""
        source, request, weights = folder_of(self.model), self.request, self.request.weights
        saved = [name for name in (CONFIG, WEIGHTS, "pytorch_model.bin") if source and (source / name).exists()]
        return {
            "model": self.model,
            "the saved model's digest": source and content_digest(source, saved),
            "the digest of --weights": weights and content_digest(weights.parent, [weights.name]),
            "recipes": str(list(recorded_recipes(model.network.state_dict()))),
            "bands": str(model.bands.to_dict()),
            **{key: getattr(request, key) for key in ("size", "pretrained", "mean", "std")},
            **{key: getattr(self.data, key) for key in ("flip", "randaugment")},
            "precision": self.precision,
            "model_options": list(self.model_options),
        }

    def _report(self, history: list[Epoch]) -> None:
        last = history[-1]
        key, title = ("iou", "mean IoU") if self.data.masks else ("top1", "accuracy")
        scores = [
            f"{split} loss {last[split]['loss']:.3f}, {title} {last[split][key]:.1%}"
            for split in ("train", "validation")
            if split in last
        ]
        tqdm.write(f"epoch {last['epoch']}/{self.settings.epochs}: {'; '.join(scores)}")
        if not (self.out / CONFIG).exists():  # An earlier model keeps its history until the new one is saved.
            _save_history(history, self.out)


def _save_history(history: list[Epoch], folder: Path) -> None:
    write_json(folder / HISTORY, history)
    save_curves(history, folder / CURVES)
