"""`anyangle train`: fine-tune a model, through its conversion, on a folder of classes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from timm.optim import list_optimizers
from torch import nn
from tqdm import tqdm

from anyangle import describe, recorded_recipes
from anyangle.extend import check_choice
from anyangle_cli._arguments import parse_options, parse_recipe
from anyangle_cli._convert import apply_recipes, calibrate_on, has_router
from anyangle_cli._errors import CommandError, explained, note, printable
from anyangle_cli._examples import FileExamples, Preprocess, check_readable, for_training
from anyangle_cli._files import write_json
from anyangle_cli._folders import Folder, scan
from anyangle_cli._labels import ClassMap, Labels, check_class_map, read_class_map
from anyangle_cli._models import check_not_source, check_runs, data_config, folder_of, open_model, save_model
from anyangle_cli._output import Output
from anyangle_cli._ownership import CHECKPOINT, CONFIG, CURVES, HISTORY, WEIGHTS
from anyangle_cli._training.batches import HeldOutBatches, seed_from
from anyangle_cli._training.curves import save_curves
from anyangle_cli._training.digests import content_digest, digest, listing_digest
from anyangle_cli._training.loop import Epoch, Trainer, start_accelerator
from anyangle_cli._training.settings import Precision, Settings
from anyangle_cli._training.split import hold_out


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
        output = Output.of_training(self.out, self.overwrite)
        accelerator = start_accelerator(self.precision)
        try:
            with accelerator.main_process_first():  # The check undoes a save that was killed.
                output.check()
            tell = accelerator.on_main_process(note)
            shown, held_out, classes = self._folders(tell)
            class_map = read_class_map(self.class_map) if self.class_map else None
            if class_map is not None:
                tell(*check_class_map(class_map, classes))
            seed_from("weights", self.settings.seed)
            with accelerator.local_main_process_first():  # One download for each machine.
                model = open_model(self.model, self.size, options, self.pretrained)
            indices = self._fit_head(model, classes, class_map)
            apply_recipes(model, self.model, recipes)
            if has_router(model):
                calibrate_on(model.to(accelerator.device), self.model, shown)
            check_runs(model, self.model)
            history = self._train(accelerator, model, shown, held_out, indices)
            if accelerator.is_main_process:
                with output.saving() as staging:
                    save_model(model, staging)
                    _save_history(history, staging)
                accelerator.print(f"Saved the model, {CURVES} and {HISTORY} in {printable(self.out)}")
        finally:
            accelerator.end_training()

    def _check_arguments(self) -> None:
        check_not_source(self.out, self.model)
        for folder in filter(None, (self.data, self.val)):
            if self.out.resolve().is_relative_to(folder.resolve()):
                raise CommandError(f"--out lies inside {folder}, where its plot would count as an image.")
        with explained("--optimiser takes timm's names"):
            check_choice("optimiser", self.settings.optimiser, list_optimizers())  # type: ignore[arg-type]

    def _folders(self, tell: Callable[..., None]) -> tuple[Folder, Folder, list[str]]:
        folder = scan(self.data)
        tell(*folder.passed_over)
        if len(classes := folder.classes()) < 2:
            raise CommandError(f"Training needs a folder for each of two classes or more, inside {self.data}.")
        if self.val is None:
            return *hold_out(folder, self.val_fraction), classes
        held_out = scan(self.val)
        tell(*held_out.passed_over)
        if not held_out.classes() or not set(held_out.classes()) <= set(classes):
            stranger = next(file for file in held_out.files if held_out.class_of(file) not in classes)
            raise CommandError(f"{self.val / stranger} is in none of the classes of {self.data}.")
        return folder, held_out, classes

    def _fit_head(self, model: Any, classes: list[str], class_map: ClassMap | None) -> dict[str, int]:
        """Keep the head if it has just these classes, or a class map says where they go. Otherwise start a new one."""
        labels = Labels.of(model)
        if class_map or sorted(labels.names.values()) == classes:
            return labels.indices(classes, class_map, self.model)
        model.reset_classifier(len(classes))
        new = {"num_classes": len(classes), "label_names": classes, "label_descriptions": None}
        model.eval().pretrained_cfg = {**model.pretrained_cfg, **new}
        return {name: index for index, name in enumerate(classes)}

    def _train(
        self, accelerator: Accelerator, model: nn.Module, shown: Folder, held_out: Folder, indices: Mapping[str, int]
    ) -> list[Epoch]:
        config, settings = data_config(model), self.settings

        def examples(folder: Folder, preprocess: Preprocess | None = None) -> FileExamples:
            return FileExamples.of(folder.root, folder.files, folder.labels(indices), config, preprocess)

        training = examples(shown, for_training(config, self.flip, self.randaugment))
        validation = examples(held_out)
        trainer = Trainer(
            accelerator,
            model,
            training,
            settings,
            self.out / CHECKPOINT,
            HeldOutBatches(validation, settings.batch_size, settings.transform) if held_out.files else None,
            self._identity(model, training, validation),
            self.workers,
            self.checkpoint_seconds,
            self._report,
            replace_other_run=self.overwrite,
        )
        if not trainer.progress.step:  # A resumed run has read these very bytes before.
            for folder in (shown, held_out):
                check_readable(folder.root, folder.files)
        accelerator.print(describe(model))
        accelerator.print(
            f"{len(shown.files)} images in {len(indices)} classes, and {len(held_out.files)} to validate."
        )
        if trainer.progress.step:
            accelerator.print(f"Resuming at step {trainer.progress.step} of {trainer.steps}.")
        with explained(f"Training {self.model} failed"):
            return trainer.train()

    def _identity(self, model: nn.Module, training: FileExamples, validation: FileExamples) -> dict[str, Any]:
        """All that decides the result, besides the settings. A checkpoint has to agree on each."""
        source = folder_of(self.model)
        saved = [name for name in (CONFIG, WEIGHTS, "pytorch_model.bin") if source and (source / name).exists()]
        return {
            "model": self.model,
            "the saved model's digest": source and content_digest(source, saved),
            "recipes": str(list(recorded_recipes(model.state_dict()))),
            "the images' digest": listing_digest(training),
            "the digest of the images' content": content_digest(training.root, training.files),
            "the validation images' digest": digest(
                [listing_digest(validation), content_digest(validation.root, validation.files)]
            ),
            **{key: getattr(self, key) for key in ("size", "pretrained", "flip", "randaugment", "precision")},
            "model_options": list(self.model_options),
        }

    def _report(self, history: list[Epoch]) -> None:
        last = history[-1]
        scores = [
            f"{split} loss {last[split]['loss']:.3f}, accuracy {last[split]['top1']:.1%}"
            for split in ("train", "validation")
            if split in last
        ]
        tqdm.write(f"epoch {last['epoch']}/{self.settings.epochs}: {'; '.join(scores)}")
        if not (self.out / CONFIG).exists():  # An earlier model keeps its history until the new one is saved.
            _save_history(history, self.out)


def _save_history(history: list[Epoch], folder: Path) -> None:
    write_json(folder / HISTORY, history)
    save_curves(history, folder / CURVES)
