"""Running a model on each image at its angles."""

import functools
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn

from anyangle._audit.control import control_image
from anyangle._audit.layers import first_inequivariant_layer
from anyangle._audit.result import Audit, Cost, WorstImage
from anyangle._audit.scores import IGNORED, checked_labels, logits_in, matching, mean_ratio, overlaps
from anyangle._audit.tally import Tally
from anyangle._batches import checked_batches
from anyangle._engine.run import Engine, Run
from anyangle._hosts import takes_any_layout
from anyangle._operations import count_operations
from anyangle._recipes import Route
from anyangle._surgery.calibrate import in_eval_mode
from anyangle._surgery.converted import forward_signature, views_plan_of
from anyangle._values.inputs import Inputs
from anyangle._views.grids import size_of
from anyangle._views.sets import MOST_VIEWS, View, turned
from anyangle._views.warp import apply_view

_FLOAT32_TOLERANCE = 1e-3
_ROUTED_EXAMPLES = 16
"""A route's arithmetic depends on the image, so it is the mean of these."""


def check_angles(angles: object) -> None:
    if not isinstance(angles, int) or angles % 4 or not 4 <= angles <= MOST_VIEWS:
        raise ValueError(f"angles must be a multiple of 4 from 4 to {MOST_VIEWS}, not {angles!r}.")


@dataclass(frozen=True)
class Totals:
    """What some batches gave."""

    accuracy: Tally | None
    agreement: Tally
    drops: list[tuple[float, WorstImage]]
    """Of the worst images, whose curves are NaN at the angles that did not run."""
    largest_change: float
    largest_spread: float
    tolerance: float
    seconds: float
    passes: int

    def joined(self, other: "Totals", most_worst: int) -> "Totals":
        if (self.accuracy is None) != (other.accuracy is None):
            raise ValueError("Some batches have labels and some have none.")
        return Totals(
            self.accuracy and other.accuracy and self.accuracy + other.accuracy,
            self.agreement + other.agreement,
            _worst_first([*self.drops, *other.drops])[:most_worst],
            max(self.largest_change, other.largest_change),
            max(self.largest_spread, other.largest_spread),
            self.tolerance,
            self.seconds + other.seconds,
            self.passes + other.passes,
        )


def _worst_first(drops: list[tuple[float, WorstImage]]) -> list[tuple[float, WorstImage]]:
    return sorted(drops, key=lambda pair: (-pair[0], pair[1].index))


class Sweep:
    """An audit that takes its batches one by one, in any order. Its options are those of `audit`."""

    def __init__(
        self, model: nn.Module, angles: int, worst: int, tilts: int | None = None, has_controls: bool = True
    ) -> None:
        check_angles(angles)
        for name, value, least in (("worst", worst, 0), ("tilts", 1 if tilts is None else tilts, 1)):
            if not isinstance(value, int) or value < least:
                raise ValueError(f"{name} must be a whole number from {least} up, not {value!r}.")
        self.model, self.most_worst, self.has_controls = model, worst, has_controls
        self.degrees = [Fraction(360 * step, angles) for step in range(angles)]
        self.views = [turned(View(), False, angle) for angle in self.degrees]
        self.tilts = sorted({view.tilt for view in self.views} - {0})
        self.each = min(tilts or len(self.tilts), len(self.tilts))
        self.engine = Engine(tuple(self.views), takes_any_layout=takes_any_layout(model))
        self.totals: Totals | None = None

    @property
    def is_full(self) -> bool:
        return self.each == len(self.tilts)

    def add_batch(self, batch: Any, first_index: int) -> None:
        for inputs, labels in checked_batches([batch], self.model, forward_signature(self.model)):
            self.add(inputs, labels, first_index)

    @torch.no_grad()
    def add(self, inputs: Inputs, labels: Any, first_index: int) -> None:
        with in_eval_mode(self.model):
            batch = _Batch(self, inputs, labels, first_index)
            if self.totals is None:
                plan = views_plan_of(self.model)
                count = _ROUTED_EXAMPLES if plan is not None and isinstance(plan.recipe, Route) else 1
                self.examples, self.has_masks = inputs.rows(slice(count)).with_tensors(torch.clone), batch.has_masks
        self.join(batch.totals())

    def join(self, totals: Totals) -> None:
        self.totals = totals if self.totals is None else self.totals.joined(totals, self.most_worst)

    def tilts_of(self, index: int) -> Sequence[float]:
        """Steps of about the golden section spread any run of images evenly over the tilts."""
        if self.is_full:
            return self.tilts
        count = len(self.tilts)
        step = next(step for step in itertools.count(round(0.382 * count)) if math.gcd(step, count) == 1)
        return [self.tilts[(index * self.each + place) * step % count] for place in range(self.each)]

    @torch.no_grad()
    def result(self) -> Audit:
        if (totals := self.totals) is None:
            raise ValueError("audit got no images: batches is empty.")
        is_invariant = totals.largest_change <= totals.tolerance * totals.largest_spread
        with in_eval_mode(self.model):
            examples, first = self.examples.with_tensors(torch.clone), self.examples.rows(slice(1))
            operations = count_operations(examples.call, self.model) // examples.count
            layer = None if is_invariant else first_inequivariant_layer(self.model, first, totals.tolerance)
        tilts = torch.tensor(
            [[self.views.index(View(False, turns, tilt)) for turns in range(4)] for tilt in self.tilts]
        )
        parameters = sum(parameter.numel() for parameter in self.model.parameters())
        return Audit(
            angles=[float(angle) for angle in self.degrees],
            images=totals.agreement.images,
            accuracy=totals.accuracy.curve(tilts) if totals.accuracy else None,
            agreement=totals.agreement.curve(tilts),
            largest_change=totals.largest_change,
            is_invariant=is_invariant,
            first_inequivariant_layer=layer,
            worst=[image for _, image in totals.drops],
            cost=Cost(parameters, operations, totals.seconds / totals.passes),
            measure="IoU" if self.has_masks else "accuracy",
            tilts=None if self.is_full else self.each,
        )


class _Batch:
    """Runs on creation. Its tables are by angle and image."""

    def __init__(self, sweep: Sweep, inputs: Inputs, labels: Any, first_index: int) -> None:
        self.sweep, self.inputs, self.first_index = sweep, inputs, first_index
        self.seconds, self.passes, self.tolerance = 0.0, 0, _FLOAT32_TOLERANCE
        everyone = torch.arange(inputs.count)
        ((_, _, upright, _),) = self._run(inputs, [(View(), everyone)])
        self.has_masks, self.classes, self.upright = upright.ndim == 4, upright.shape[1], upright.argmax(1)
        self.labels = None if labels is None else checked_labels(labels, upright)
        self.targets = self.upright if self.labels is None else self.labels
        self.spread, self.change = (upright.amax(1) - upright.amin(1)).max().item(), 0.0
        shape = len(sweep.views), inputs.count
        self.right = torch.zeros(2, *shape, 2, self.classes if self.has_masks else 1, dtype=torch.long)
        self.agreeing = torch.zeros(2, *shape, 2, 1, dtype=torch.long)
        self.values, self.answers = torch.full(shape, math.nan).double(), torch.full(shape, -1)

        self._note([View()], everyone, upright, None)
        self._note([View(turns=turns) for turns in range(4)], everyone, upright, None, is_control=True)
        for turns in (1, 2, 3):
            for view, rows, logits, _ in self._run(inputs, [(View(turns=turns), everyone)]):
                self.change = max(self.change, (logits - upright).abs().max().item())
                self._note([view], rows, logits, None)
        for tilts in zip(*(sweep.tilts_of(first_index + row) for row in range(inputs.count)), strict=True):
            self._run_tilts({tilt: torch.tensor([each == tilt for each in tilts]).nonzero()[:, 0] for tilt in tilts})

    def _run_tilts(self, rows_at: dict[float, Tensor]) -> None:
        """Views a quarter turn apart lose the same pixels, so they share a control, and an exact model's answer."""
        # Another model may agree on upright images only, as one does that first sets them straight.
        is_built_exact = views_plan_of(self.sweep.model) is not None
        is_exact = is_built_exact and self.change <= self.tolerance * self.spread
        for turns in range(1 if is_exact else 4):
            choice = [(View(False, turns, tilt), rows) for tilt, rows in rows_at.items()]
            for view, rows, logits, seen in self._run(self.inputs, choice):
                self._note([replace(view, turns=each) for each in range(4)] if is_exact else [view], rows, logits, seen)
        if not self.sweep.has_controls:
            return
        parts = [
            self._rows(self.inputs, rows).with_planes(functools.partial(control_image, tilt=tilt))
            for tilt, rows in rows_at.items()
        ]
        keys = [*(key for key, layout in self.inputs.maps.items() if layout.has_batch), *self.inputs.tables]
        controls = parts[0].changed({key: torch.cat([part.leaves[key] for part in parts]) for key in keys if parts[1:]})
        ((_, _, logits, _),) = self._run(controls, [(View(), torch.arange(controls.count))])
        for (tilt, rows), own in zip(rows_at.items(), logits.split([*map(len, rows_at.values())]), strict=True):
            seen = apply_view(View(tilt=-tilt), torch.ones_like(own[:1, :1])) > 0.5 if self.has_masks else None
            self._note([View(False, turns, tilt) for turns in range(4)], rows, own, seen, is_control=True)

    @staticmethod
    def _rows(inputs: Inputs, rows: Tensor) -> Inputs:
        return inputs if len(rows) == inputs.count else inputs.rows(rows)

    def _run(
        self, inputs: Inputs, choice: Sequence[tuple[View, Tensor]]
    ) -> Iterator[tuple[View, Tensor, Tensor, Tensor | None]]:
        """Each image once, at its own view. It gives the reversed logits, and the pixels that the view saw."""

        def network(*args: Any, **kwargs: Any) -> Tensor:
            start, size = time.perf_counter(), size_of(Inputs(args, kwargs, inputs.signature).images)
            logits = logits_in(self.sweep.model(*args, **kwargs), size)
            if logits.isnan().any():  # It also waits for the device.
                raise ValueError("The model's logits hold NaN.")
            self.seconds += time.perf_counter() - start
            self.tolerance = max(self.tolerance, 4 * torch.finfo(logits.dtype).eps)
            return logits.float()

        self.passes += inputs.count
        run = Run(self.sweep.engine, network, inputs, self.sweep.model)
        for piece in run.pieces(choice if len(choice) > 1 else [(choice[0][0], None)]):
            yield piece.view, choice[0][1] if piece.rows is None else piece.rows, piece.outputs[""], piece.seen.get("")

    def _note(
        self, views: Sequence[View], rows: Tensor, logits: Tensor, seen: Tensor | None, is_control: bool = False
    ) -> None:
        answers, targets, upright = logits.argmax(1), self.targets[rows], self.upright[rows]
        if self.has_masks:
            targets = targets if seen is None else targets.masked_fill(~seen[:, 0], IGNORED)
            upright = upright.masked_fill(targets == IGNORED, IGNORED)
        right = (overlaps(answers, targets, self.classes) if self.has_masks else matching(answers, targets)).cpu()
        agreeing = matching(answers, upright).cpu()
        places = torch.tensor([self.sweep.views.index(view) for view in views])[:, None], rows
        self.right[int(is_control)][places], self.agreeing[int(is_control)][places] = right, agreeing
        if is_control:
            return
        if self.has_masks:
            self.values[places] = mean_ratio(agreeing if self.labels is None else right)
        else:
            self.values[places] = logits.softmax(1).gather(1, targets[:, None])[:, 0].cpu().double()
            self.answers[places] = answers.cpu()

    def totals(self) -> Totals:
        sweep = self.sweep
        # Each of an image's tilts stands for those that it did not get.
        shares = [len(sweep.tilts) / sweep.each if view.tilt else 1 for view in sweep.views]
        weights = ~self.values.isnan() * torch.tensor(shares, dtype=torch.float64)[:, None] / len(shares)
        drops = self.values[0] - (weights * self.values).nansum(0)
        targets = [-1] * len(drops) if self.has_masks else self.targets.tolist()
        rows = zip(targets, self.values.T.tolist(), self.answers.T.tolist(), strict=True)
        images = [WorstImage(index, *row) for index, row in enumerate(rows, self.first_index)]
        return Totals(
            None if self.labels is None else Tally.of(self.right, weights),
            Tally.of(self.agreeing, weights),
            _worst_first([*zip(drops.tolist(), images, strict=True)])[: sweep.most_worst],
            self.change,
            self.spread,
            self.tolerance,
            self.seconds,
            self.passes,
        )
