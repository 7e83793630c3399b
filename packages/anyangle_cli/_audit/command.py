"""Opening the models, measuring each, and writing the results."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from anyangle.extend import check_angles
from anyangle_cli._arguments import parse_recipe
from anyangle_cli._audit.advice import recommend
from anyangle_cli._audit.findings import Example, Finding, summary
from anyangle_cli._audit.inputs import Inputs
from anyangle_cli._audit.report import COLOURS, render_report
from anyangle_cli._audit.subjects import Subject
from anyangle_cli._devices import Place, placed
from anyangle_cli._errors import CommandError, explained, printable
from anyangle_cli._files import write_json
from anyangle_cli._folders import scan
from anyangle_cli._models import check_runs, open_model
from anyangle_cli._models.base import Request
from anyangle_cli._output import Output
from anyangle_cli._ownership import AUDIT, REPORT
from anyangle_cli._recipes import apply_recipes, calibrate_on, lacks_router
from anyangle_cli._training.settings import Precision

_WORST_SHOWN = 8


@dataclass(frozen=True)
class AuditCommand:
    models: Sequence[str]
    inputs: Inputs
    out: Path
    request: Request
    recipes: Sequence[str]
    upright: Path | None
    device: str | None
    precision: Precision
    overwrite: bool

    def run(self) -> None:
        self._check_arguments()
        output = Output.of_audit(self.out, self.overwrite)
        with placed(self.device, self.precision) as place:
            with place.main_first():  # The check undoes a save that was killed.
                output.check()
            subjects = self._subjects(place)
            audits = [subject.measure(_WORST_SHOWN) for subject in subjects]
            if place.is_main:
                pairs = zip(subjects, filter(None, audits), strict=True)
                self._report(
                    output,
                    subjects,
                    [Finding(each.model.name, audit, each.model.labels, self._source(each)) for each, audit in pairs],
                )

    def _check_arguments(self) -> None:
        if (count := len(self.models) * (1 + bool(self.recipes))) > len(COLOURS):
            raise CommandError(f"An audit compares at most {len(COLOURS)} models, and got {count}.")
        if self.request.weights and self.models[1:]:
            raise CommandError("--weights goes with one model. To compare it with its conversion, pass --recipe.")
        self.inputs.check()
        if self.inputs.angles is not None:
            with explained("Bad --angles"):
                check_angles(self.inputs.angles)

    def _subjects(self, place: Place) -> list[Subject]:
        """With recipes, each model is measured without them and with them."""
        recipes, models = [parse_recipe(text) for text in self.recipes], []
        for name, is_converted in itertools.product(self.models, [False, True][: 1 + bool(recipes)]):
            with place.main_first():
                models.append(model := open_model(name, self.request))
            if is_converted:
                apply_recipes(model, recipes)
                model.name += "".join(f" + {text.strip()}" for text in self.recipes)
            place.put(model.network)
        subjects = self.inputs.subjects(models, self.request, place)
        for each in subjects:
            if lacks_router(each.model):
                self._fit_router(each)
            check_runs(each.model)
        return subjects

    def _fit_router(self, subject: Subject) -> None:
        if self.upright is None:
            subject.place.tell(
                "The router is fitted on the audit's own images, which flatters it. Give others to --calibrate."
            )
        calibrate_on(
            subject.model, scan(self.upright, subject.bands.stack) if self.upright else subject.folder, subject.bands
        )

    def _source(self, subject: Subject) -> list[str]:
        """The arguments that open its model."""
        name = next(name for name in sorted(self.models, key=len, reverse=True) if subject.model.name.startswith(name))
        idle = "--size" if subject.model.task == "masks" else None  # It sets only the audit's own crops.
        options = [word for option in self.request.written if option[0] != idle for word in option]
        recipes = [each for text in self.recipes for each in ("--recipe", text)] if name != subject.model.name else []
        return [name, *options, *recipes]

    def _report(self, output: Output, subjects: Sequence[Subject], findings: Sequence[Finding]) -> None:
        examples, findings = _worst_images(subjects, findings)
        data, advice = str(self.inputs.data), [*recommend(findings), *subjects[0].remarks()]
        report = render_report(data, findings, examples, advice)
        models = [_as_data(finding, subject) for finding, subject in zip(findings, subjects, strict=True)]
        with output.saving() as staging:
            write_json(staging / AUDIT, {"data": data, "models": models, "recommendation": advice})
            (staging / REPORT).write_text(report, encoding="utf-8")
        console = Console(markup=False, emoji=False, highlight=False)
        console.print(_table(findings))
        for line in (f"Wrote {self.out / REPORT} and {self.out / AUDIT}", "", *advice):
            console.print(printable(line), soft_wrap=True)


def _worst_images(subjects: Sequence[Subject], findings: Sequence[Finding]) -> tuple[list[Example], list[Finding]]:
    """The models take turns to name one, and then each is measured on those whose whole curve it lacks."""
    by_rank = itertools.chain(*zip(*(finding.audit.worst for finding in findings), strict=True))
    chosen = list(dict.fromkeys(image.index for image in by_rank))[:_WORST_SHOWN]
    curves, completed = [], []
    for subject, finding in zip(subjects, findings, strict=True):
        known = {} if finding.audit.tilts else {image.index: image for image in finding.audit.worst}
        known |= {image.index: image for image in subject.curves([index for index in chosen if index not in known])}
        worst = [known[image.index] for image in finding.audit.worst if image.index in known]
        curves.append(known)
        completed.append(replace(finding, audit=replace(finding.audit, worst=worst)))
    first = subjects[0]
    return [Example(first.file_of(i), first.photo(i), [known[i] for known in curves]) for i in chosen], completed


def _as_data(finding: Finding, subject: Subject) -> dict[str, Any]:
    data = finding.audit.to_dict()
    for image in data["worst"]:
        image["file"] = subject.file_of(image["index"])
        image |= {"label": finding.labels.title(image["target"])} if image["target"] >= 0 else {}
    return {"model": finding.name, **data}


def _table(findings: Sequence[Finding]) -> Table:
    columns = [Column(printable(finding.name), justify="right", overflow="fold") for finding in findings]
    table = Table(f"{findings[0].audit.images} images, {len(findings[0].audit.angles)} angles", *columns)
    for title, values in summary(findings):
        table.add_row(title, *values)
    return table
