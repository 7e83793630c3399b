"""Opening the model, sharing the files among the processes, and going on after a kill."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import typer

from anyangle import describe
from anyangle_cli._arguments import parse_recipe
from anyangle_cli._devices import Place, placed
from anyangle_cli._errors import CommandError, printable
from anyangle_cli._folders import scan, scan_file_or_folder
from anyangle_cli._models import check_runs, open_model
from anyangle_cli._models.base import Model, Request
from anyangle_cli._ownership import PREDICTION
from anyangle_cli._predict.base import Predictor
from anyangle_cli._predict.classes import ClassPredictor
from anyangle_cli._predict.masks import MaskPredictor
from anyangle_cli._predict.objects import ObjectPredictor
from anyangle_cli._predict.previews import PREVIEWS, save_previews
from anyangle_cli._predict.results import Entry, Results
from anyangle_cli._progress import counting
from anyangle_cli._reading.scenes import path_of
from anyangle_cli._recipes import apply_recipes, calibrate_on, lacks_router
from anyangle_cli._training.digests import digest, weights_digest
from anyangle_cli._training.settings import Precision

_PREDICTORS = {"classes": ClassPredictor, "masks": MaskPredictor, "objects": ObjectPredictor}
_MOST_ERRORS_SHOWN = 20


@dataclass(frozen=True)
class PredictCommand:
    model: str
    data: Path
    out: Path
    request: Request
    recipes: Sequence[str]
    upright: Path | None
    tile: int | None
    uncertainty: bool
    threshold: float | None
    batch_size: int
    device: str | None
    precision: Precision
    overwrite: bool

    def run(self) -> None:
        if self.data.is_dir() and self.out.resolve().is_relative_to(self.data.resolve()):
            raise CommandError(f"--out lies inside {self.data}, where its results would count as images.")
        with placed(self.device, self.precision) as place:
            results = Results(self.out, self.overwrite)
            results.check([], [])
            predictor = self._predictor(place, results)
            folder, started = predictor.folder, None
            stamps = {file: _stamp(path_of(folder.root, file)) for file in folder.files}
            if place.is_main:
                names = [*predictor.names(), PREVIEWS]
                results.check(names, (path_of(folder.root, file) for file in folder.files))
                done = results.start(self._identity(predictor))
                done = {file: entry for file, entry in done.items() if entry["stamp"] == stamps.get(file)}
                started = {*done}, results.next_attempt()
            finished, attempt = place.gathered(started)[0] or ((), 0)
            if finished:
                place.tell(f"Resuming: {len(finished)} of {len(folder.files)} images are done.")
            batches = predictor.batches()[place.share.rank :: place.share.processes]
            batches = [files for files in batches if any(file not in finished for file in files)]
            with (
                results.journal(attempt, place.share.rank) as keep,
                counting("predicting", sum(map(len, batches)), "image") as bar,
            ):
                for entries in predictor.predict(batches):
                    for entry in entries:
                        keep(entry | {"stamp": stamps[entry["file"]]})
                    bar.update(len(entries))
            place.gathered(None)
            failures = self._finish(predictor, done | results.journalled()) if place.is_main else 0
        if failures:
            raise CommandError(
                f"{failures} of {len(folder.files)} images failed, and {self.out / PREDICTION} lists them. Mend or "
                "remove them, and repeat the command: it keeps the other results."
            )

    def _predictor(self, place: Place, results: Results) -> Predictor:
        recipes = [parse_recipe(text) for text in self.recipes]
        with place.main_first():
            model = open_model(self.model, self.request)
        self._check_options(model)
        bands = model.bands.overridden(self.request.bands)
        folder = scan_file_or_folder(self.data, bands.stack)
        place.tell(*folder.passed_over)
        apply_recipes(model, recipes)
        place.put(model.network)
        if self.upright:
            calibrate_on(model, scan(self.upright, bands.stack), bands)
        elif lacks_router(model):
            raise CommandError("Route needs --calibrate: a folder of upright images to fit its router on.")
        if model.task == "classes":
            check_runs(model)
        options = {"threshold": self.threshold} if self.threshold is not None else {}
        return _PREDICTORS[model.task](
            model, folder, bands, place, results, self.uncertainty, self.tile, self.batch_size, **options
        )

    def _check_options(self, model: Model) -> None:
        options: dict[str, dict[str, object]] = {
            "classes": {"--tile": self.tile, "--threshold": self.threshold},
            "masks": {"--threshold": self.threshold, "--size": self.request.size},
            "objects": {"--uncertainty": self.uncertainty or None},
        }
        for option in [option for option, value in options[model.task].items() if value is not None]:
            raise CommandError(f"{option} would be ignored: {model.name} gives {model.task}.")

    def _identity(self, predictor: Predictor) -> dict[str, Any]:
        """All that decides an answer, besides its file."""
        model = predictor.model
        return {
            "model": weights_digest(model.network),
            "recipes": describe(model.network) if model.task == "objects" else list(self.recipes),
            "classes": digest([model.labels.listed(), model.coding]),
            "preprocessing": model.config,
            "bands": predictor.bands.to_dict(),
            "data": str(self.data.resolve()),
            **{key: getattr(self, key) for key in ("tile", "uncertainty", "threshold", "precision")},
        }

    def _finish(self, predictor: Predictor, known: dict[str, Entry]) -> int:
        results, entries = predictor.results, [known[file] for file in predictor.folder.files]
        answered, summaries = [entry for entry in entries if "error" not in entry], []
        results.staging.mkdir(exist_ok=True)
        if predictor.summary:
            predictor.summarise(answered, results.staging / predictor.summary)
            summaries.append(predictor.summary)
        if answered:
            save_previews(predictor, answered, results.staging / PREVIEWS)
            summaries.append(PREVIEWS)
        errors = [entry["error"] for entry in entries if "error" in entry]
        predictor.place.tell(*errors[:_MOST_ERRORS_SHOWN])
        if not answered:  # An earlier result is worth more than none.
            results.abandon()
            raise CommandError(f"None of the {len(entries)} images could be used, so nothing was written.")
        results.commit(entries, summaries)
        what = f"{len(answered)} mask{'s' * (len(answered) != 1)}" if not predictor.summary else predictor.summary
        typer.echo(f"Wrote {what} and {PREVIEWS} in {printable(self.out)}")
        return len(errors)


def _stamp(path: Path) -> list[int] | None:
    """By which a resumed run knows that a file has changed."""
    return [(status := path.stat()).st_size, status.st_mtime_ns] if path.exists() else None
