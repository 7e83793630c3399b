"""A detector's AP at each angle."""

import math
import statistics
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyangle import Audit
from anyangle.extend import (
    Cost,
    Curve,
    Objects,
    View,
    WorstImage,
    apply_view,
    box_ious,
    control_image,
    count_operations,
    enclosing_boxes,
    exact_frames,
    inverse,
    size_of,
    turned,
)
from anyangle_cli._audit.precision import Detections, average_precision
from anyangle_cli._audit.subjects import Subject
from anyangle_cli._audit.truth import Truth, shape_in_box, shape_of, truth_in
from anyangle_cli._detecting import detected
from anyangle_cli._errors import explained, printable
from anyangle_cli._progress import shown
from anyangle_cli._reading.bands import Scaled
from anyangle_cli._reading.scenes import opened

_SURE = 0.5
"""From this score up, an upright detection is the model's own answer."""
_LEAST_SCORE = 0.001
_GROUPS = 5
_COUNTED_IMAGES = 16

type Scored = tuple[Truth, Detections]


class _Image(NamedTuple):
    place: int
    scored: dict[tuple[str, bool], list[Scored]]
    """By measure and whether it is the control, for each angle."""
    change: float
    seconds: list[float]
    sources: Counter[str]


@dataclass
class Detector(Subject):
    objects: Mapping[str, Sequence[tuple[Mapping[str, Any], int]]] | None = None
    """For each file: its annotations, with the model's labels."""

    def __post_init__(self) -> None:
        self.views = [turned(View(), False, Fraction(360 * step, self.angles)) for step in range(self.angles)]
        self.images: list[_Image] = []

    def measure(self, worst: int) -> Audit | None:
        share = self.place.share
        with explained(f"Cannot audit {self.model.name}"), self.place.inference():
            indices = shown(range(share.rank, len(self.folder.files), share.processes), printable(self.model.name))
            own = [self._run(index) for index in indices]
        self.images = sorted(
            (image for part in self.place.gathered(own) for image in part), key=lambda image: image.place
        )
        if not self.place.is_main:
            return None
        change, seconds = (
            max(image.change for image in self.images),
            [each for image in self.images for each in image.seconds],
        )
        parameters = sum(each.numel() for each in self.model.network.parameters())
        with self.place.inference():
            # The arithmetic depends on an image's size, and for a route on its content.
            counted = range(0, len(self.images), math.ceil(len(self.images) / _COUNTED_IMAGES))
            counts = [count_operations(detected, self.model, self._values(index)) for index in counted]
        return Audit(
            angles=[360 * step / self.angles for step in range(self.angles)],
            images=len(self.images),
            accuracy=self._curve("accuracy") if self.objects is not None else None,
            agreement=self._curve("agreement"),
            largest_change=change,
            is_invariant=change < 1e-3,
            first_inequivariant_layer=None,
            worst=sorted(self.curves(range(len(self.images))), key=lambda image: -image.drop)[:worst],
            cost=Cost(parameters, round(statistics.fmean(counts)), statistics.fmean(seconds)),
            measure="AP",
        )

    def remarks(self) -> list[str]:
        sources = sum((image.sources for image in self.images), Counter[str]())
        counts = ", and ".join(f"{source} for {count}" for source, count in sources.most_common())
        return (
            [f"Between the quarter turns, the true boxes go around the turned objects: {counts}."]
            if sources and self.angles > 4
            else []
        )

    def curves(self, indices: Sequence[int]) -> list[WorstImage]:
        """An image's own score is the mean, over its objects, of the score with which each is found."""

        def found(truth: Truth, detections: Detections) -> float:
            is_hit = (box_ious(truth.boxes, detections.boxes) > 0.5) & (truth.labels[:, None] == detections.labels)
            best = torch.nn.functional.pad(is_hit * detections.scores, (0, 1)).amax(1)
            return best[~truth.is_ignored].mean().nan_to_num(0.0).item()

        key = "agreement" if self.objects is None else "accuracy", False
        return [
            WorstImage(index, -1, [found(*pair) for pair in self.images[index].scored[key]], [-1] * self.angles)
            for index in indices
        ]

    def _values(self, index: int) -> Tensor:
        with opened(self.folder.root, self.folder.files[index], self.bands.stack) as scene:
            return Scaled(scene, self.bands, self.model.channels).whole()

    def _run(self, index: int) -> _Image:
        values, seconds = self._values(index)[None], []
        mean, size = values.nanmean((2, 3), keepdim=True).nan_to_num(), size_of(values)
        centred = (values - mean).nan_to_num()  # So that blank corners have the image's mean colour.

        def run(image: Tensor) -> Objects:
            start, objects = time.perf_counter(), detected(self.model, (image + mean)[0])
            fields = {"boxes": objects.boxes.cpu(), "labels": objects.labels.cpu(), "scores": objects.scores.cpu()}
            seconds.append(time.perf_counter() - start)
            return Objects(objects.size, fields).rows(fields["scores"] >= _LEAST_SCORE)

        found = {View(turns=turns): run(apply_view(View(turns=turns), centred)) for turns in range(4)}
        upright = found[View()]
        change = max(_change(upright, objects.turned(inverse(view))) for view, objects in found.items())
        is_exact = change < 1e-3 and View(turns=1) in exact_frames(self.model.network)
        # An exact model answers alike at the four angles that share a tilt.
        views = [replace(view, turns=0) if is_exact and view.tilt else view for view in self.views]
        found |= {view: run(apply_view(view, centred)) for view in dict.fromkeys(views) if view not in found}
        controls = {
            tilt: run(control_image(centred, tilt)) if tilt else upright for tilt in {view.tilt for view in views}
        }

        sure = upright.rows(upright.scores >= min(_SURE, upright.scores.max().item() if len(upright) else 1))
        shapes = {
            "agreement": [shape_in_box(box, label) for box, label in zip(sure.boxes, sure.labels.tolist(), strict=True)]
        }
        if self.objects is not None:
            shapes["accuracy"] = [shape_of(*pair, size) for pair in self.objects[self.folder.files[index]]]
        scored = {}
        for measure, each in shapes.items():
            by_tilt = {
                tilt: (truth_in(View(tilt=tilt), each, size, True), _boxed(objects))
                for tilt, objects in controls.items()
            }
            by_view = {view: (truth_in(view, each, size), _boxed(objects)) for view, objects in found.items()}
            scored[measure, False], scored[measure, True] = (
                [by_view[view] for view in views],
                [by_tilt[view.tilt] for view in views],
            )
        return _Image(index, scored, change, seconds, Counter(shape.source for shape in shapes.get("accuracy", ())))

    def _curve(self, measure: str) -> Curve:
        """Its standard error is from leaving out each fifth of the images in turn."""

        def scores(images: Sequence[_Image], is_control: bool) -> list[float]:
            columns = list(zip(*(image.scored[measure, is_control] for image in images), strict=True))
            distinct = {tuple(map(id, column)): column for column in columns}
            known = {key: average_precision(column) for key, column in distinct.items()}
            return [known[tuple(map(id, column))] for column in columns]

        groups, error = min(_GROUPS, len(self.images)), 0.0
        if groups > 1:
            without = [[image for image in self.images if image.place % groups != group] for group in range(groups)]
            error = math.sqrt(
                (groups - 1) * statistics.pvariance([statistics.fmean(scores(each, False)) for each in without])
            )
        return Curve(scores(self.images, False), scores(self.images, True), error)


def _boxed(objects: Objects) -> Detections:
    return Detections(enclosing_boxes(objects.boxes).float(), objects.labels, objects.scores)


def _change(upright: Objects, turned_back: Objects) -> float:
    """The largest in a score or, as a share of the image, in a box. Another list of objects counts as 1."""
    if not torch.equal(upright.labels, turned_back.labels):
        return 1.0
    moves = (enclosing_boxes(upright.boxes) - enclosing_boxes(turned_back.boxes)).abs().flatten() / max(upright.size)
    return max([0.0, *moves.tolist(), *(upright.scores - turned_back.scores).abs().tolist()])
