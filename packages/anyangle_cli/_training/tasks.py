"""From a user's folders to the examples that a model trains on. This also fits the model's first and last layers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from anyangle_cli._crops import CropExamples, at_random, covering, fitted_side
from anyangle_cli._errors import CommandError
from anyangle_cli._examples import FileExamples, Preprocess, for_training
from anyangle_cli._folders import Folder, scan
from anyangle_cli._labels import check_class_map, read_class_map, read_class_names
from anyangle_cli._models.base import Model, Request
from anyangle_cli._reading.coding import Census, Coding
from anyangle_cli._reading.masks import value_name
from anyangle_cli._reading.pairs import Pairs, checked_pairs, pair_up
from anyangle_cli._reading.survey import fitted_bands
from anyangle_cli._reading.tables import labelled
from anyangle_cli._training.batches import Examples
from anyangle_cli._training.digests import content_digest, digest, listing_digest
from anyangle_cli._training.split import hold_out


class Prepared(NamedTuple):
    training: Examples
    validation: Examples
    folders: tuple[Folder, Folder]
    identity: dict[str, Any]
    """Digests of the data, which a checkpoint has to agree on."""
    summary: str


@dataclass(frozen=True)
class Data:
    """The user's options on what to train on."""

    images: Path
    val: Path | None
    val_fraction: float
    labels: Path | None
    val_labels: Path | None
    label_column: str | None
    class_map: Path | None
    masks: Path | None
    val_masks: Path | None
    ignore: str | None
    flip: bool
    randaugment: int

    def check(self, model: Model) -> None:
        if model.task == "objects":
            raise CommandError(
                f"{model.name} is a detector. Train one with anyangle_detectron2.train_net, or its host."
            )
        if (model.task == "masks") != bool(self.masks):
            remedy = (
                "Pass --masks" if model.task == "masks" else "For --masks, name a segmenter, as in smp:Unet/resnet18"
            )
            raise CommandError(f"{model.name} gives {model.task}. {remedy}.")
        idle = (
            ("labels", "val_labels", "label_column", "class_map", "randaugment")
            if self.masks
            else ("val_masks", "ignore")
        )
        for option in [option for option in idle if getattr(self, option)]:
            raise CommandError(f"--{option.replace('_', '-')} would be ignored: {model.name} gives {model.task}.")
        for option in ("labels", "masks"):
            if bool(getattr(self, f"val_{option}")) != bool(self.val and getattr(self, option)):
                raise CommandError(f"--val-{option} goes with --val and --{option}: give all three.")

    def prepared(self, model: Model, request: Request, tell: Callable[..., None]) -> Prepared:
        return (self._of_masks if self.masks else self._of_classes)(model, request, tell)

    def _fit_bands(self, model: Model, request: Request, folder: Folder) -> None:
        model.bands, channels = fitted_bands(folder.root, folder.files, model.bands, request.bands, model.channels)
        model.set_channels(channels)

    def _of_classes(self, model: Model, request: Request, tell: Callable[..., None]) -> Prepared:
        def read(images: Path, labels: Path | None) -> Folder:
            folder = scan(images, request.bands.stack or model.bands.stack)
            folder = labelled(folder, labels, self.label_column) if labels else folder
            tell(*folder.passed_over)
            return folder

        folder = read(self.images, self.labels)
        if len(classes := folder.classes()) < 2:
            where = f"in {self.labels}" if self.labels else f"in folders inside {self.images}, or in --labels"
            raise CommandError(f"Training needs two classes or more, {where}.")
        shown, held_out = (folder, read(self.val, self.val_labels)) if self.val else hold_out(folder, self.val_fraction)
        if self.val and not {*(held_out.classes() or [""])} <= {*classes}:
            stranger = next(file for file in held_out.files if held_out.class_of(file) not in classes)
            raise CommandError(f"{self.val / stranger} is in none of the classes of {self.images}.")
        class_map = read_class_map(self.class_map) if self.class_map else None
        if class_map is not None:
            tell(*check_class_map(class_map, classes))
        # The head stays if it has just these classes, or a class map says where they go.
        if not class_map and sorted(model.labels.names.values()) != classes:
            model.reset_head(classes)
        indices = model.labels.indices(classes, class_map, model.name)
        self._fit_bands(model, request, shown)

        def examples(folder: Folder, preprocess: Preprocess | None = None) -> FileExamples:
            return FileExamples.of(
                folder.root, folder.files, folder.labels(indices), model.config, preprocess, model.bands
            )

        training, validation = (
            examples(shown, for_training(model.config, self.flip, self.randaugment)),
            examples(held_out),
        )
        identity = {
            "the images' digest": listing_digest(training),
            "the digest of the images' content": content_digest(shown.root, shown.files),
            "the validation images' digest": digest(
                [listing_digest(validation), content_digest(held_out.root, held_out.files)]
            ),
        }
        summary = f"{len(shown.files)} images in {len(indices)} classes, and {len(held_out.files)} to validate."
        return Prepared(training, validation, (shown, held_out), identity, summary)

    def _of_masks(self, model: Model, request: Request, tell: Callable[..., None]) -> Prepared:
        assert self.masks is not None
        stack = request.bands.stack or model.bands.stack
        shown = pair_up(self.images, self.masks, stack)
        tell(*shown.images.passed_over)
        if self.val and self.val_masks:
            held_out = pair_up(self.val, self.val_masks, stack)
            tell(*held_out.images.passed_over)
        else:
            shown, held_out = (
                replace(shown, images=part) for part in hold_out(replace(shown.images, table={}), self.val_fraction)
            )
        (sizes, census), (held_out_sizes, more) = (checked_pairs(each, each.images.files) for each in (shown, held_out))
        census.add(more)
        coding = self._fit_head(model, request, census)
        self._fit_bands(model, request, shown.images)
        side = model.config["input_size"][1]
        if not (request.size or model.has_fixed_size):
            model.set_size(side := fitted_side(side, max(map(max, sizes.values()))))
        training = CropExamples(shown, at_random(sizes, side), side, model.config, model.bands, coding, self.flip)
        validation = replace(training, pairs=held_out, crops=covering(held_out_sizes, side), flip=False)
        identity = {
            "the images' digest": _pairs_digest(shown),
            "the validation images' digest": _pairs_digest(held_out),
        }
        summary = (
            f"{len(sizes)} images as {len(training)} crops of {side}×{side}, and {len(held_out_sizes)} to validate.\n"
            f"{coding}"
        )
        return Prepared(
            training, validation, (shown.images, held_out.images), identity | {"masks": coding.to_dict()}, summary
        )

    def _fit_head(self, model: Model, request: Request, census: Census) -> Coding:
        """The head stays if it was trained on these very values, or is the user's own and has as many classes."""
        coding = census.coding(self.ignore)
        is_own = (
            model.coding.values == coding.values
            if model.coding
            else request.weights and model.classes == len(coding.values)
        )
        if not is_own:
            model.reset_head([value_name(value) for value in coding.values])
        if request.classes:
            model.name_classes(read_class_names(request.classes), request.classes)
        model.coding = coding
        return coding


def _pairs_digest(pairs: Pairs) -> str:
    assert pairs.masks is not None
    files = pairs.images.files
    masks = content_digest(pairs.masks, [pairs.mask_of[file] for file in files])
    return digest([files, content_digest(pairs.images.root, files), masks])
