"""Running a classifier on each image at each angle."""

import functools
import itertools
import math
import time
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn

from anyangle._audit.control import control_image
from anyangle._audit.layers import first_inequivariant_layer
from anyangle._audit.result import Audit, Cost, Curve, WorstImage
from anyangle._batches import checked_batches
from anyangle._engine.run import Engine, Run
from anyangle._hosts import takes_any_layout
from anyangle._operations import count_operations
from anyangle._surgery.calibrate import in_eval_mode
from anyangle._surgery.converted import Converted, forward_signature
from anyangle._surgery.plan import views_plan
from anyangle._values.inputs import Inputs
from anyangle._views.sets import MOST_VIEWS, View, turned

_FLOAT32_TOLERANCE = 1e-3


def check_angles(angles: object) -> None:
    if not isinstance(angles, int) or angles % 4 or not 4 <= angles <= MOST_VIEWS:
        raise ValueError(f"angles must be a multiple of 4 from 4 to {MOST_VIEWS}, not {angles!r}.")


@torch.no_grad()
def audit(model: nn.Module, batches: Iterable[Any], angles: int = 64, worst: int = 8) -> Audit:
    """Measure a classifier's accuracy and agreement at each angle, in eval mode. The model stays as it was.

    A turn blanks the image's corners, to zero, and blurs it. A control does the same to the upright image, so
    that this loss is told apart from that of turning. Memory does not grow with the number of images.
    Where a conversion proves exact at the quarter turns, one pass serves the four angles that share a tilt.

    Args:
        model: Maps images to logits (batch, classes), or to a dict with `"logits"`.
        batches: Preprocessed upright images (batch, channels, height, width), `(images, labels)` pairs, or dicts of
            keywords and any `"labels"`, as from a `DataLoader`. They are read once.
        angles: How many, evenly spaced. A multiple of 4, so that the quarter turns are among them.
        worst: How many of the worst images to keep the probabilities of.

    >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))
    >>> found = audit(model, [torch.randn(4, 3, 9, 9)], angles=8)
    >>> found.is_invariant, found.first_inequivariant_layer
    (False, '0')
    """
    check_angles(angles)
    if not isinstance(worst, int) or worst < 0:
        raise ValueError(f"worst must be a whole number from 0 up, not {worst!r}.")
    checked = checked_batches(batches, model, forward_signature(model))
    if (first := next(checked, None)) is None:
        raise ValueError("audit got no images: batches is empty.")
    degrees = [Fraction(360 * step, angles) for step in range(angles)]
    views = [turned(View(), False, angle) for angle in degrees]
    with in_eval_mode(model):
        operations = count_operations(first[0].with_tensors(torch.clone).call, model)
        sweep = _Sweep(model, views, worst, has_labels=first[1] is not None)
        for images, labels in itertools.chain([first], checked):
            sweep.add(images, labels)
        layer = None if sweep.is_invariant else first_inequivariant_layer(model, first[0], sweep.tolerance)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return Audit(
        angles=[float(angle) for angle in degrees],
        images=sweep.images,
        accuracy=sweep.accuracy.curve() if sweep.accuracy else None,
        agreement=sweep.agreement.curve(),
        largest_change=sweep.largest_change,
        is_invariant=sweep.is_invariant,
        first_inequivariant_layer=layer,
        worst=sweep.worst,
        cost=Cost(parameters, operations / first[0].count, sweep.seconds / sweep.passes),
    )


class _Tally:
    """How many answers were the wanted ones."""

    def __init__(self, angles: int) -> None:
        self.hits = torch.zeros(2, angles, dtype=torch.float64)
        self.images, self.squares = 0, 0.0

    def add(self, answers: Tensor, wanted: Tensor) -> None:
        """`answers` is (turned or control, angles, images)."""
        hits = (answers == wanted).double()
        self.hits += hits.sum(2)
        self.images += len(wanted)
        self.squares += hits[0].mean(0).square().sum().item()

    def curve(self) -> Curve:
        on_turned, on_control = self.hits / self.images
        variance = max(0.0, self.squares / self.images - on_turned.mean().item() ** 2)
        return Curve(on_turned.tolist(), on_control.tolist(), math.sqrt(variance / max(1, self.images - 1)))


class _Sweep:
    def __init__(self, model: nn.Module, views: list[View], most_worst: int, has_labels: bool) -> None:
        self.model, self.views, self.most_worst, self.tolerance = model, views, most_worst, _FLOAT32_TOLERANCE
        # Another model may agree on upright images only, as one does that first sets them straight.
        self.is_built_invariant = isinstance(model, Converted) and views_plan(model._anyangle_plans) is not None
        self.engine = Engine(tuple(views), takes_any_layout=takes_any_layout(model))
        self.accuracy, self.agreement = _Tally(len(views)) if has_labels else None, _Tally(len(views))
        self.worst: list[WorstImage] = []
        self.images = self.passes = 0
        self.seconds = self.largest_change = self.largest_spread = 0.0

    @property
    def is_invariant(self) -> bool:
        return self.largest_change <= self.tolerance * self.largest_spread

    def add(self, images: Inputs, labels: Any) -> None:
        if (labels is None) != (self.accuracy is None):
            raise ValueError("Some batches have labels and some have none.")
        upright = self._logits(images, View())
        self.largest_spread = max(self.largest_spread, (upright.amax(1) - upright.amin(1)).max().item())
        targets = upright.argmax(1) if labels is None else _checked_labels(labels, upright)

        def reading(logits: Tensor) -> tuple[Tensor, Tensor]:
            return logits.argmax(1), logits.softmax(1).gather(1, targets[:, None])[:, 0]

        readings = {View(): reading(upright)}
        for turns in (1, 2, 3):
            logits = self._logits(images, View(turns=turns))
            self.largest_change = max(self.largest_change, (logits - upright).abs().max().item())
            readings[View(turns=turns)] = reading(logits)
        # Views a quarter turn apart lose the same pixels, and so share a control. An exact model answers them alike.
        controls, shares_answers = {0.0: upright.argmax(1)}, self.is_built_invariant and self.is_invariant
        run_views = [View(tilt=view.tilt) if view.tilt and shares_answers else view for view in self.views]
        for view in run_views:
            if view not in readings:
                readings[view] = reading(self._logits(images, view))
            if view.tilt not in controls:
                control = images.with_planes(functools.partial(control_image, tilt=view.tilt))
                controls[view.tilt] = self._logits(control, View()).argmax(1)
        answers, probabilities = zip(*(readings[view] for view in run_views), strict=True)

        both = torch.stack([torch.stack(answers), torch.stack([controls[view.tilt] for view in self.views])])
        self.agreement.add(both, answers[0])
        if self.accuracy is not None:
            self.accuracy.add(both, targets)
        rows = zip(targets.tolist(), torch.stack(probabilities, 1).tolist(), both[0].T.tolist(), strict=True)
        self.worst += [WorstImage(index, *row) for index, row in enumerate(rows, self.images)]
        self.worst = sorted(self.worst, key=lambda image: -image.drop)[: self.most_worst]
        self.images += images.count

    def _logits(self, images: Inputs, view: View) -> Tensor:
        def network(*args: Any, **kwargs: Any) -> Tensor:
            start = time.perf_counter()
            logits = _checked_logits(self.model(*args, **kwargs), images.count).cpu()
            self.seconds += time.perf_counter() - start
            return logits

        (piece,) = Run(self.engine, network, images, self.model).pieces([(view, None)])
        self.passes += images.count
        self.tolerance = max(self.tolerance, 4 * torch.finfo(piece.outputs[""].dtype).eps)
        return piece.outputs[""].float()


def _checked_logits(output: object, count: int) -> Tensor:
    output = output.get("logits", output) if isinstance(output, Mapping) else output
    if not isinstance(output, Tensor) or output.ndim != 2 or len(output) != count or output.shape[1] < 2:
        got = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise ValueError(f"audit needs logits (batch, classes) for two classes or more, and the model gave {got}.")
    if output.isnan().any():
        raise ValueError("The model's logits hold NaN.")
    return output


def _checked_labels(labels: Any, logits: Tensor) -> Tensor:
    indices = torch.as_tensor(labels).cpu()
    if indices.shape != logits.shape[:1] or indices.is_floating_point():
        raise ValueError(
            f"Expected one class index for each of {len(logits)} images, not {indices.dtype} {tuple(indices.shape)}."
        )
    if (outside := indices[(indices < 0) | (indices >= logits.shape[1])]).numel():
        raise ValueError(f"The label {outside[0].item()} is none of the model's {logits.shape[1]} classes.")
    return indices.long()
