"""Reading the folder, measuring each model with the core's `audit`, and writing the results."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from torch import nn

from anyangle import Audit, audit
from anyangle.extend import check_angles
from anyangle_cli._audit.advice import recommend
from anyangle_cli._audit.findings import Example, Finding, summary
from anyangle_cli._audit.report import COLOURS, render_report
from anyangle_cli._errors import CommandError, explained, note, printable
from anyangle_cli._examples import FileExamples, check_readable
from anyangle_cli._files import write_json
from anyangle_cli._folders import Folder, scan
from anyangle_cli._labels import Labels, check_class_map, read_class_map
from anyangle_cli._models import check_runs, data_config, default_device, open_model
from anyangle_cli._output import Output
from anyangle_cli._ownership import AUDIT, REPORT
from anyangle_cli._progress import shown
from anyangle_cli._training.batches import HeldOutBatches

_WORST_SHOWN = 8

type Subject = tuple[str, nn.Module, FileExamples]


@dataclass(frozen=True)
class AuditCommand:
    models: Sequence[str]
    data: Path
    out: Path
    angles: int
    most: int | None
    labels: bool
    class_map: Path | None
    size: int | None
    batch_size: int
    workers: int
    overwrite: bool

    def run(self) -> None:
        self._check_arguments()
        output = Output.of_audit(self.out, self.overwrite)
        output.check()
        folder = scan(self.data)
        note(*folder.passed_over)
        classes = folder.classes() if self.labels else []
        folder = folder.at_most(self.most)
        subjects = self._subjects(folder, classes)
        check_readable(folder.root, folder.files)

        findings = [Finding(subject[0], self._measure(*subject), Labels.of(subject[1])) for subject in subjects]
        advice = recommend(findings)
        report = render_report(str(self.data), findings, self._worst_images(subjects, findings), advice)
        models = [_as_data(finding, folder) for finding in findings]
        with output.saving() as staging:
            write_json(staging / AUDIT, {"data": str(self.data), "models": models, "recommendation": advice})
            (staging / REPORT).write_text(report, encoding="utf-8")

        console = Console(markup=False, emoji=False, highlight=False)
        console.print(_table(findings))
        for line in (f"Wrote {self.out / REPORT} and {self.out / AUDIT}", "", *advice):
            console.print(printable(line), soft_wrap=True)

    def _check_arguments(self) -> None:
        if len(self.models) > len(COLOURS):
            raise CommandError(f"An audit compares at most {len(COLOURS)} models, and got {len(self.models)}.")
        if self.class_map and not self.labels:
            raise CommandError("--no-labels leaves --class-map nothing to do. Pass one of them.")
        with explained("Bad --angles"):
            check_angles(self.angles)

    def _subjects(self, folder: Folder, classes: Sequence[str]) -> list[Subject]:
        class_map = None
        if self.class_map:
            if not classes:
                raise CommandError(f"{self.data} has no class folders for --class-map to map.")
            class_map = read_class_map(self.class_map)
            note(*check_class_map(class_map, classes))
        models = [open_model(name, self.size).to(default_device()) for name in self.models]
        # If some model needs the map, its indices are that model's, and would be wrong for one with its own names.
        is_needed = not all(Labels.of(model).has_all(classes) for model in models)
        subjects = []
        for name, model in zip(self.models, models, strict=True):
            known, its_map = Labels.of(model), class_map
            if class_map and is_needed and known.has_all(classes):
                note(f"{name} has a label for every class folder, so --class-map applies only to the other models.")
                its_map = None
            labels = folder.labels(known.indices(classes, its_map, name)) if classes else None
            check_runs(model, name)
            subjects.append((name, model, FileExamples.of(folder.root, folder.files, labels, data_config(model))))
        return subjects

    def _measure(self, name: str, model: nn.Module, examples: FileExamples) -> Audit:
        batches = HeldOutBatches(examples, self.batch_size)
        read: Iterable[Any] = shown(batches.read(self.workers), printable(name), len(batches))
        with explained(f"Cannot audit {name}"):
            return audit(model, read if examples.labels else (images for images, _ in read), self.angles, _WORST_SHOWN)

    def _worst_images(self, subjects: Sequence[Subject], findings: Sequence[Finding]) -> list[Example]:
        """The models take turns to name one, and then each is measured on those that it did not name."""
        by_rank = itertools.chain(*zip(*(finding.audit.worst for finding in findings), strict=True))
        chosen = list(dict.fromkeys(image.index for image in by_rank))[:_WORST_SHOWN]
        curves = []
        for (name, model, examples), finding in zip(subjects, findings, strict=True):
            known = {image.index: image for image in finding.audit.worst}
            if others := [index for index in chosen if index not in known]:
                labels = examples.labels and [examples.labels[index] for index in others]
                few = replace(examples, files=[examples.files[index] for index in others], labels=labels)
                known |= {others[image.index]: image for image in self._measure(name, model, few).worst}
            curves.append(known)
        return [Example(examples.files[i], examples.photo(i), [known[i] for known in curves]) for i in chosen]


def _as_data(finding: Finding, folder: Folder) -> dict[str, Any]:
    data = finding.audit.to_dict()
    for image in data["worst"]:
        image.update(file=folder.files[image["index"]], label=finding.labels.title(image["target"]))
    return {"model": finding.name, **data}


def _table(findings: Sequence[Finding]) -> Table:
    columns = [Column(printable(finding.name), justify="right", overflow="fold") for finding in findings]
    table = Table(f"{findings[0].audit.images} images, {len(findings[0].audit.angles)} angles", *columns)
    for title, values in summary(findings):
        table.add_row(title, *values)
    return table
