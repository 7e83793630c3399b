"""`anyangle train`: fine-tune a model, through its conversion, on a folder of classes."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from timm.optim import list_optimizers
from torch import nn
from tqdm import tqdm

from anyangle import describe, recorded_recipes
from anyangle._checks import check_choice
from anyangle_cli._arguments import parse_options, parse_recipe
from anyangle_cli._convert import apply_recipes, calibrate_on, has_router
from anyangle_cli._errors import CommandError, explained, printable
from anyangle_cli._examples import FileExamples, Preprocess, check_readable, for_training
from anyangle_cli._files import check_writable, write_json
from anyangle_cli._folders import Folder, scan
from anyangle_cli._labels import Labels, read_class_map
from anyangle_cli._models import check_model_folder, check_runs, data_config, open_model, save_model
from anyangle_cli._training.batches import HeldOutBatches, seed_from
from anyangle_cli._training.curves import save_curves
from anyangle_cli._training.loop import Epoch, Trainer, start_accelerator
from anyangle_cli._training.settings import Precision, Settings
from anyangle_cli._training.split import hold_out

_CHECKPOINT, _CURVES, _HISTORY = "checkpoint.pt", "curves.png", "history.json"


@dataclass(frozen=True)
class TrainCommand:
    model: str
    data: Path
    out: Path
    settings: Settings
    recipes: Sequence[str]
    val: Path | None
    val_fraction: float
    class_map: Path | None
    size: int | None
    model_options: Sequence[str]
    pretrained: bool
    flip: bool
    randaugment: int
    precision: Precision
    workers: int
    checkpoint_seconds: float
    overwrite: bool

    def run(self) -> None:
        self._check_arguments()
        recipes, options = [parse_recipe(text) for text in self.recipes], parse_options(self.model_options)
        shown, held_out, classes = self._folders()
        accelerator = start_accelerator(self.precision)
        try:
            seed_from("weights", self.settings.seed)
            with accelerator.local_main_process_first():  # One download for each machine.
                model = open_model(self.model, self.size, options, self.pretrained)
            indices = self._fit_head(model, classes)
            apply_recipes(model, self.model, recipes)
            if not (self.out / _CHECKPOINT).exists():
                for folder in (shown, held_out):
                    check_readable(folder.root, folder.files)
            if has_router(model):
                calibrate_on(model.to(accelerator.device), self.model, shown)
            check_runs(model, self.model)
            self._train(accelerator, model, shown, held_out, indices)
        finally:
            accelerator.end_training()

    def _check_arguments(self) -> None:
        may_replace = self.overwrite or (self.out / _CHECKPOINT).exists()
        check_model_folder(self.out, self.model, may_replace)
        check_writable([self.out / _CURVES, self.out / _HISTORY], may_replace)
        for folder in filter(None, (self.data, self.val)):
            if self.out.resolve().is_relative_to(folder.resolve()):
                raise CommandError(f"--out lies inside {folder}, where its plot would count as an image.")
        with explained("--optimiser takes timm's names"):
            check_choice("optimiser", self.settings.optimiser, list_optimizers())  # type: ignore[arg-type]

    def _folders(self) -> tuple[Folder, Folder, list[str]]:
        folder = scan(self.data)
        if len(classes := folder.classes()) < 2:
            raise CommandError(f"Training needs a folder for each of two classes or more, inside {self.data}.")
        if self.val is None:
            return *hold_out(folder, self.val_fraction), classes
        held_out = scan(self.val)
        if not held_out.classes() or not set(held_out.classes()) <= set(classes):
            stranger = next(file for file in held_out.files if held_out.class_of(file) not in classes)
            raise CommandError(f"{self.val / stranger} is in none of the classes of {self.data}.")
        return folder, held_out, classes

    def _fit_head(self, model: Any, classes: list[str]) -> dict[str, int]:
        """Keep the head if it has just these classes, or a class map says where they go. Otherwise start a new one."""
        labels = Labels.of(model)
        if self.class_map or sorted(labels.names.values()) == classes:
            return labels.indices(classes, read_class_map(self.class_map) if self.class_map else None, self.model)
        model.reset_classifier(len(classes))
        new = {"num_classes": len(classes), "label_names": classes, "label_descriptions": None}
        model.eval().pretrained_cfg = {**model.pretrained_cfg, **new}
        return {name: index for index, name in enumerate(classes)}

    def _train(
        self, accelerator: Accelerator, model: nn.Module, shown: Folder, held_out: Folder, indices: Mapping[str, int]
    ) -> None:
        config, settings = data_config(model), self.settings

        def examples(folder: Folder, preprocess: Preprocess | None = None) -> FileExamples:
            return FileExamples.of(folder.root, folder.files, folder.labels(indices), config, preprocess)

        training = examples(shown, for_training(config, self.flip, self.randaugment))
        validation = HeldOutBatches(examples(held_out), settings.batch_size, settings.transform)
        identity = {
            "model": self.model,
            "recipes": str(list(recorded_recipes(model.state_dict()))),
            "the images' digest": _digest(training),
            **{key: getattr(self, key) for key in ("size", "pretrained", "flip", "randaugment", "precision")},
            "model_options": list(self.model_options),
        }
        trainer = Trainer(
            accelerator,
            model,
            training,
            settings,
            self.out / _CHECKPOINT,
            validation if held_out.files else None,
            identity,
            self.workers,
            self.checkpoint_seconds,
            self._report,
            replace_other_run=self.overwrite,
        )
        accelerator.print(describe(model))
        accelerator.print(
            f"{len(shown.files)} images in {len(indices)} classes, and {len(held_out.files)} to validate."
        )
        if trainer.progress.step:
            accelerator.print(f"Resuming at step {trainer.progress.step} of {trainer.steps}.")
        with explained(f"Training {self.model} failed"):
            history = trainer.train()
        if accelerator.is_main_process:
            self._save_history(history)
            save_model(model, self.out)
            (self.out / _CHECKPOINT).unlink()
            accelerator.print(f"Saved the model, {_CURVES} and {_HISTORY} in {printable(self.out)}")

    def _report(self, history: list[Epoch]) -> None:
        last = history[-1]
        scores = [
            f"{split} loss {last[split]['loss']:.3f}, accuracy {last[split]['top1']:.1%}"
            for split in ("train", "validation")
            if split in last
        ]
        tqdm.write(f"epoch {last['epoch']}/{self.settings.epochs}: {'; '.join(scores)}")
        self._save_history(history)

    def _save_history(self, history: list[Epoch]) -> None:
        write_json(self.out / _HISTORY, history)
        save_curves(history, self.out / _CURVES)


def _digest(examples: FileExamples) -> str:
    """Changes if an image is added, removed, renamed or relabelled, or its file changes in size."""
    digest = hashlib.sha256()
    for file, label in zip(examples.files, examples.labels or (), strict=True):
        digest.update(ascii((file, label, (examples.root / file).stat().st_size)).encode())
    return digest.hexdigest()[:12]
