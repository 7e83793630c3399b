"""From the user's folder and its labels, masks or annotations to a subject for each model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from anyangle.extend import Pair
from anyangle_cli._audit.subjects import Scorer, Subject
from anyangle_cli._crops import CropExamples, covering, tile_for
from anyangle_cli._devices import Place
from anyangle_cli._errors import CommandError, needing
from anyangle_cli._examples import FileExamples, check_readable
from anyangle_cli._folders import Folder, scan
from anyangle_cli._labels import ClassMap, check_class_map, composed, read_class_map
from anyangle_cli._models.base import Model, Request
from anyangle_cli._reading.bands import Bands
from anyangle_cli._reading.coding import Coding
from anyangle_cli._reading.pairs import Pairs, checked_pairs, pair_up
from anyangle_cli._reading.scenes import Stack, opened
from anyangle_cli._reading.tables import labelled

_ANGLES = {"classes": 64, "masks": 64, "objects": 16}
_BATCHES = {"classes": 16, "masks": 2}


@dataclass(frozen=True)
class Inputs:
    """The user's options on what to measure."""

    data: Path
    labels: Path | None
    label_column: str | None
    no_labels: bool
    class_map: Path | None
    masks: Path | None
    ignore: str | None
    annotations: Path | None
    most: int | None
    angles: int | None
    every_angle: bool
    batch_size: int | None
    workers: int

    def check(self) -> None:
        given = [option for option in ("labels", "masks", "annotations", "no_labels") if getattr(self, option)]
        if given[1:]:
            raise CommandError(f"Pass only one of {' and '.join(_flag(option) for option in given)}.")
        if self.class_map and self.no_labels:
            raise CommandError("--no-labels leaves --class-map nothing to do. Pass one of them.")
        for option, needed in (("label_column", "labels"), ("ignore", "masks")):
            if getattr(self, option) and not getattr(self, needed):
                raise CommandError(f"{_flag(option)} goes with {_flag(needed)}.")

    def subjects(self, models: Sequence[Model], request: Request, place: Place) -> list[Subject]:
        task = models[0].task
        if other := next((model for model in models if model.task != task), None):
            raise CommandError(f"{models[0].name} gives {task}, and {other.name} gives {other.task}. Audit them apart.")
        idle = {
            "classes": ("masks", "annotations"),
            "masks": ("labels", "annotations", "class_map"),
            "objects": ("labels", "masks"),
        }
        for option in [option for option in idle[task] if getattr(self, option)]:
            raise CommandError(f"{_flag(option)} does not suit {models[0].name}, which gives {task}.")
        bands = [model.bands.overridden(request.bands) for model in models]
        if len({each.stack for each in bands} - {None}) > 1:
            raise CommandError("The models read a stack in different ways. Pass --stack.")
        stack = next(filter(None, (each.stack for each in bands)), None)
        bands = [replace(each, stack=stack) for each in bands]
        build = {"classes": self._classifiers, "masks": self._segmenters, "objects": self._detectors}[task]
        subjects = build(list(zip(models, bands, strict=True)), stack, place, request)
        for each in {(str(each.bands), each.model.channels): each for each in subjects}.values():
            files = each.folder.files[place.share.rank :: place.share.processes]
            check_readable(each.folder.root, files, each.bands, each.model.channels)
        return subjects

    def _scorer(self, model: Model, bands: Bands, place: Place, folder: Folder, *measured: Any) -> Subject:
        angles, batch = self.angles or _ANGLES[model.task], self.batch_size or _BATCHES[model.task]
        examples, files, has_labels = measured
        return Scorer(
            model, folder, bands, place, angles, examples, files, has_labels, batch, self.workers, self.every_angle
        )

    def _indices(self, models: Sequence[Model], classes: Sequence[str], place: Place) -> list[dict[str, int]]:
        class_map: ClassMap | None = None
        if self.class_map:
            if not classes:
                raise CommandError(f"{self.data} has no class folders for --class-map to map.")
            class_map = read_class_map(self.class_map)
            place.tell(*check_class_map(class_map, classes))
        # If some model needs the map, its indices are that model's, and would be wrong for one with its own names.
        is_needed, indices = not all(model.labels.has_all(classes) for model in models), []
        for model in models:
            if is_spared := bool(class_map and is_needed and model.labels.has_all(classes)):
                place.tell(
                    f"{model.name} has a label for every class folder, so --class-map applies only to the other models."
                )
            indices.append(model.labels.indices(classes, None if is_spared else class_map, model.name))
        return indices

    def _classifiers(
        self, models: Sequence[tuple[Model, Bands]], stack: Stack | None, place: Place, _: Request
    ) -> list[Subject]:
        folder = scan(self.data, stack)
        folder = labelled(folder, self.labels, self.label_column) if self.labels else folder
        place.tell(*folder.passed_over)
        classes = [] if self.no_labels else folder.classes()
        folder, subjects = folder.at_most(self.most), []
        for (model, bands), indices in zip(
            models, self._indices([each for each, _ in models], classes, place), strict=True
        ):
            labels = folder.labels(indices) if classes else None
            examples = FileExamples.of(folder.root, folder.files, labels, model.config, bands=bands)
            subjects.append(self._scorer(model, bands, place, folder, examples, folder.files, bool(classes)))
        return subjects

    def _segmenters(
        self, models: Sequence[tuple[Model, Bands]], stack: Stack | None, place: Place, request: Request
    ) -> list[Subject]:
        pairs = pair_up(self.data, self.masks, stack) if self.masks else Pairs(scan(self.data, stack), None, {}, stack)
        place.tell(*pairs.images.passed_over)
        folder, subjects = pairs.images.at_most(self.most), []
        sizes, census = checked_pairs(pairs, folder.files)
        side = request.size or min(tile_for(model, max(map(max, sizes.values()))) for model, _ in models)
        crops = covering(sizes, side)
        for model, bands in models:
            saved = model.coding or Coding.of_indices(model.classes)
            coding = census.coding_like(saved, self.ignore, model.name) if self.masks else None
            examples = CropExamples(pairs, crops, side, model.config, bands, coding)
            subjects.append(
                self._scorer(model, bands, place, folder, examples, [crop.file for crop in crops], bool(self.masks))
            )
        return subjects

    def _detectors(
        self, models: Sequence[tuple[Model, Bands]], stack: Stack | None, place: Place, _: Request
    ) -> list[Subject]:
        with needing("detect"):
            from anyangle_cli._audit.objects import Detector

        angles = self.angles or _ANGLES["objects"]
        if self.annotations is None:
            folder = scan(self.data, stack)
            place.tell(*folder.passed_over)
            return [Detector(model, folder.at_most(self.most), bands, place, angles) for model, bands in models]
        folder, objects = self._annotated(self.annotations, stack)
        classes = sorted({name for each in objects.values() for _, name in each})
        return [
            Detector(
                model,
                folder,
                bands,
                place,
                angles,
                {file: [(each, indices[name]) for each, name in own] for file, own in objects.items()},
            )
            for (model, bands), indices in zip(
                models, self._indices([each for each, _ in models], classes, place), strict=True
            )
        ]

    def _annotated(self, path: Path, stack: Stack | None) -> tuple[Folder, dict[str, list[tuple[Any, str]]]]:
        """The images, and each one's annotations with the names of their classes."""
        with needing("detect"):
            from anyangle_annotations import read_annotations

        def size_of(image: str) -> Pair:
            with opened(Path(), image, stack) as scene:
                return scene.size

        try:
            data = read_annotations(str(path), str(self.data), size_of)
        except ValueError as error:
            raise CommandError(str(error)) from error
        root = self.data.absolute()
        paths = {image["id"]: Path(image["file_name"]).absolute() for image in data["images"]}
        files = {
            key: (each.relative_to(root) if each.is_relative_to(root) else each).as_posix()
            for key, each in paths.items()
        }
        folder = Folder(self.data, sorted({*files.values()})).at_most(self.most)
        objects: dict[str, list[tuple[Any, str]]] = {file: [] for file in folder.files}
        names = {category["id"]: composed(category["name"]) for category in data["categories"]}
        for each in data.get("annotations", ()):
            objects.get(files[each["image_id"]], []).append((each, names[each["category_id"]]))
        for image in (image for image in data["images"] if files[image["id"]] in objects):
            if (size := size_of(image["file_name"])) != (image["height"], image["width"]):
                raise CommandError(
                    f"{image['file_name']} is {size[1]}×{size[0]}, and its annotations say "
                    f"{image['width']}×{image['height']}."
                )
        if not any(objects.values()):
            raise CommandError(f"{path} has no objects in these images.")
        return folder, objects


def _flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"
