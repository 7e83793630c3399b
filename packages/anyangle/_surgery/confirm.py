"""The second step: run the covers on a twin of the model, and take the first that is exact."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from anyangle._engine.run import Engine
from anyangle._grafts import graft, ungraft
from anyangle._hosts import host_of
from anyangle._recipes import FME, Route
from anyangle._structure import qualified
from anyangle._surgery.cover import Cover
from anyangle._surgery.plan_views import cover_edits, signature_of, stated
from anyangle._trials.forms import Form, made_up_form
from anyangle._trials.reading import Reading, read_layouts
from anyangle._trials.trial import Trial, are_alike
from anyangle._trials.twin import Unrunnable, on_twin
from anyangle._values.inputs import as_inputs
from anyangle._values.layouts import Layout, parse_layouts
from anyangle._values.nests import tensors_in
from anyangle._views.sets import parse_views


def confirm(
    model: nn.Module,
    recipe: FME | Route,
    covers: Sequence[Cover],
    form: Form,
    method: str = "forward",
    is_training: bool = False,
) -> Cover:
    """Raises `Unrunnable` if the model takes no input of this form, and a plain error if no cover is exact."""
    return on_twin(model, lambda twin: _Judge(twin, recipe, covers, form, method, is_training).choose(covers))


def form_for(model: nn.Module, recipe: FME | Route, example: Any) -> Form | None:
    """The example's, or without one a made-up form, where there is any."""
    signature = signature_of(model, "forward", recipe)
    return made_up_form(model, signature) if example is None else Form(as_inputs(example, signature))


def confirm_at_once(
    model: nn.Module, recipe: FME | Route, covers: Sequence[Cover], example: Any
) -> tuple[Cover, Form | None]:
    """Without an input that runs, the whole model is covered for now, and the first call confirms."""
    if covers[0].seen is not None:
        form = form_for(model, recipe, example)
        try:
            if form is not None:
                return confirm(model, recipe, covers, form), form if form.is_plain else None
        except Unrunnable as error:
            if example is not None:
                raise ValueError(f"The example cannot confirm the model: {error}.") from error
    return covers[-1], None


def examine(model: nn.Module, recipe: FME | Route, cover: Cover, form: Form) -> tuple[Cover, str | None]:
    """The cover with the layouts that a run finds now, and why it is not exact, if it is not."""

    def job(twin: nn.Module) -> tuple[Cover, str | None]:
        judge = _Judge(twin, recipe, [cover], form, "forward", None)
        learned = judge.learned(cover)
        return learned, judge.flaw(learned, is_strict=False)

    return on_twin(model, job)


class _Judge:
    """Tries covers on one twin.

    Args:
        is_training: The mode of the call. The other is tried too, if it gives other outputs. None for eval alone.
    """

    def __init__(
        self,
        twin: nn.Module,
        recipe: FME | Route,
        covers: Sequence[Cover],
        form: Form,
        method: str,
        is_training: bool | None,
    ) -> None:
        self.twin, self.recipe, self.method, self.modules = twin, recipe, method, dict(twin.named_modules())
        views, parts = parse_views(str(recipe.views)), {cover.place.on for cover in covers} - {""}
        first = Trial(twin, method, form, views, parts, bool(is_training))
        self.trials = [(first, self._read(first, ""))]
        if is_training is not None and first.differs_in_the_other_mode():
            with contextlib.suppress(TypeError, ValueError):  # A call in that mode will say what is wrong.
                other = Trial(twin, method, form, views, parts, not is_training)
                reading = self._read(other, "")
                self.trials += [] if reading.unmergeable else [(other, reading)]
        directions: Any = recipe.directions if method == "forward" else ()
        self.like = Engine((), directions=directions, prefix_tokens=host_of(twin).prefix_tokens(twin))

    def _read(self, trial: Trial, name: str) -> Reading:
        module = self.modules[name]
        word = parse_layouts(host_of(module).layouts(module))
        return read_layouts(trial.samples[name], {} if name else stated(self.recipe), word)

    def choose(self, covers: Sequence[Cover]) -> Cover:
        reading = self.trials[0][1]
        reasons: list[str] = []
        for place, cover in enumerate(covers):
            if cover.is_around(self.method):
                if not reading.unmergeable:
                    return replace(self.learned(cover), reason=cover.reason or "".join(reasons[:1]))
                raise ValueError(
                    f"{reading.unmergeable}, so the views of it cannot be merged. Compute it outside the model, from "
                    "the other outputs, or convert the part inside that gives those, such as a detector's backbone."
                )
            if cover.is_pending and cover.reduce != covers[-1].reduce and self._merges_final_outputs(cover):
                continue
            if not (flaw := self._flaw_of(cover)):
                alike = (other for other in covers[place + 1 :] if other.place.on and self._agree(cover, other))
                return self.learned(next(alike, cover))
            where = cover.where if cover.place.cut else f"around {cover.where}"
            reasons.append(f"An ensemble {where} is not exact. {flaw}.")
        raise ValueError(
            f"This call differs from those that the ensemble was placed for. {reasons[0]} "
            "Convert the model with FME(whole=True)."
        )

    def _merges_final_outputs(self, cover: Cover) -> bool:
        """The max is for features. It would bias a map or a score that no head reads after it."""
        trial, reading = self.trials[0]
        outputs = tensors_in(trial.samples[""][0].outputs)
        if reading.maps == outputs.keys() - reading.constants:
            return True
        finals = {key: output for key, output in outputs.items() if not trial.flow.is_read(output)}
        cut = qualified(cover.place.on, cover.place.cut)
        is_early = (key in reading.maps or trial.flow.comes_before(output, cut) for key, output in finals.items())
        return cover.place.kind in ("before", "after") and any(is_early)

    def learned(self, cover: Cover) -> Cover:
        """With the layouts and the keys of this trial. Raises if a child's outputs cannot be merged."""
        layouts, on = {name: dict(each) for name, each in cover.layouts.items()}, cover.place.on
        for trial, reading in self.trials:
            _add(layouts.setdefault(self.method, {}), reading.layouts)
            if on and cover.place.kind == "whole" and on in trial.samples:
                if (inner := self._read(trial, on)).unmergeable:
                    raise ValueError(inner.unmergeable)
                _add(layouts.setdefault(qualified(on, "forward"), {}), inner.layouts)
        keys = [key for trial, _ in self.trials for key in trial.keys]
        return replace(
            cover, layouts=layouts, seen=None if cover.seen is None else tuple(dict.fromkeys([*cover.seen, *keys]))
        )

    @contextlib.contextmanager
    def _covered(self, cover: Cover) -> Iterator[None]:
        """A route is exact where an ensemble around the model is, and `"host"` is `"centre"` but for a shift."""
        recipe = self.recipe
        if isinstance(recipe, Route):
            recipe = FME(recipe.views, "mean", directions=recipe.directions, layouts=recipe.layouts)
        cover = replace(cover, align="centre", lattice=None) if cover.align == "host" else cover
        edits = cover_edits(self.modules, recipe, cover, self.trials[0][0].views, is_trial=True)
        for name, part, entry in edits:
            graft(self.modules[name], part, entry)
        try:
            yield
        finally:
            for name, part, _ in edits:
                ungraft(self.modules[name], part)

    def flaw(self, cover: Cover, is_strict: bool = True) -> str | None:
        with self._covered(cover):
            return next(
                filter(None, (trial.flaw(reading, self.like, is_strict) for trial, reading in self.trials)), None
            )

    def _flaw_of(self, cover: Cover) -> str | None:
        try:
            return self.flaw(self.learned(cover))
        except (TypeError, ValueError) as error:
            return str(error).partition(". ")[0]

    def _agree(self, cover: Cover, other: Cover) -> bool:
        def outputs(cover: Cover) -> list[dict[str, Tensor]]:
            with self._covered(self.learned(cover)):
                return [trial.outputs(reading, self.like)[0] for trial, reading in self.trials]

        try:
            return all(map(are_alike, outputs(cover), outputs(other)))
        except Exception:  # A cut may leave the model's code with anything.
            return False


def _add(known: dict[str, str], found: Mapping[str, Layout]) -> None:
    """A key may have another number of axes in another kind of call."""
    for key, layout in found.items():
        others = [each for each in parse_layouts(known).get(key, ()) if len(each.axes) != len(layout.axes)]
        known[key] = "|".join(map(str, [layout, *others]))
