"""Running one method of a twin on inputs of one form."""

import contextlib
import inspect
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from anyangle._engine.run import Engine, Run, output_name
from anyangle._tensors import Pair, device_of
from anyangle._trials.flow import Flow
from anyangle._trials.forms import Form, awkward_sizes, call_key, outputs_key, sized_key
from anyangle._trials.reading import Reading, Sample
from anyangle._trials.twin import Unrunnable
from anyangle._values.inputs import Inputs
from anyangle._values.layouts import Layouts
from anyangle._values.nests import tensors_in
from anyangle._views.sets import View

TOLERANCE = 1e-3
"""Of the difference between two images. Rounding stays far below it, and a head that reads positions far above."""

_IMAGES_FOR_LABELS = 16
_UPRIGHT = (View(),)


class _Call(NamedTuple):
    samples: dict[str, Sample]
    flow: Flow


def _has_rows(call: _Call) -> bool:
    """At a size that it was not written for, a model's `view(-1, features)` gives other rows than images."""
    count, _, outputs = call.samples[""]
    return any(tensor.shape[:1] == (count,) for tensor in tensors_in(outputs).values())


class Trial:
    """Making one runs the plain twin.

    Args:
        parts: Modules whose first calls to sample too.

    Attributes:
        samples: For the method, under "", and for each of the parts that it called.
    """

    def __init__(
        self,
        twin: nn.Module,
        method: str,
        form: Form,
        views: Sequence[View],
        parts: Collection[str] = (),
        is_training: bool = False,
    ) -> None:
        self.twin, self.method, self.form, self.parts, self.is_training = twin, method, form, parts, is_training
        self.device = device_of(itertools.chain(twin.parameters(), twin.buffers()))
        # The others are exact or not for the same reasons, and only add to the cost.
        self.views = tuple(view for view in views if view == View(view.mirror, view.turns))
        self.size, calls = self._first_calls()
        self.awkward_size = None
        for size in awkward_sizes(self.size) if self.size[0] != self.size[1] else ():
            with contextlib.suppress(Unrunnable):
                if _has_rows(call := self._sample(3, size, 2)) or not _has_rows(calls[0]):
                    self.awkward_size = size
                    break
        calls.append(call if self.awkward_size else self._sample(3, self.size, 2))
        self.flow = calls[0].flow
        shared = [name for name in calls[0].samples if all(name in call.samples for call in calls)]
        self.samples = {name: [call.samples[name] for call in calls] for name in shared}

    @property
    def keys(self) -> list[str]:
        """Of the calls and the outputs that this trial stands for."""
        key = call_key(self.method, self.form.inputs)
        size = self.size if self.form.is_made_up else self.form.inputs.size
        return [
            key if self.awkward_size else sized_key(key, size),
            outputs_key(self.method, self.samples[""][0].outputs),
        ]

    def differs_in_the_other_mode(self) -> bool:
        if not any(map(_reads_mode, {type(module) for module in self.twin.modules()})):
            return False
        with contextlib.suppress(Unrunnable):
            outputs = self._sample(2, self.size, 0, not self.is_training).samples[""].outputs
            return outputs_key(self.method, outputs) != self.keys[1]
        return False

    def _first_calls(self) -> tuple[Pair, list[_Call]]:
        """At the first size that runs either way round, and leaves maps large enough to show a direction."""
        found: tuple[Pair, list[_Call]] | None = None
        failure = Unrunnable("no made-up input gave an output with a row for each image")
        for size in dict.fromkeys(self.form.sizes):
            if found and _has_rows(found[1][0]) and math.prod(size) <= math.prod(found[0]):
                break
            calls = []
            try:
                calls.append(self._sample(2, size, 0))
                calls.append(self._sample(2, size[::-1], 1))
            except Unrunnable as error:
                failure = error
                continue
            found = (size, calls) if found is None or _has_rows(calls[0]) else found
            if _has_rows(calls[0]) and not calls[0].flow.has_tiny_maps:
                break
        if found and (_has_rows(found[1][0]) or not self.form.is_made_up):
            return found
        if not calls or self.form.is_made_up:
            raise failure
        if any(view.turns % 2 for view in self.views):
            raise ValueError(
                f"The model takes {size[0]}×{size[1]} images, and not their quarter turns. Give it square images, "
                "or use views='c2'. If those are not their height and width, say so, as in "
                f"layouts={{{self.form.inputs.key!r}: 'b h w c'}}."
            ) from failure.__cause__
        return size, [*calls, self._sample(2, size, 1)]

    def _set_mode(self, is_training: bool) -> None:
        """Only the user's own code is told of training. Norms and dropouts would make a trial random."""
        for module in self.twin.modules():
            is_layer = not module._modules or type(module).__module__.startswith("torch.nn.")
            module.training = is_training and not is_layer

    def _sample(self, count: int, size: Pair, seed: int, is_training: bool | None = None) -> _Call:
        self._set_mode(self.is_training if is_training is None else is_training)
        with Flow(self.twin) as flow:
            try:
                outputs = self.form.made(count, size, seed, self.device).call(getattr(self.twin, self.method))
            except Exception as error:  # Models refuse a size with every kind of error.
                raise Unrunnable(f"a copy of the model failed on a made-up input, with {error!r}") from error
        samples = {"": Sample(count, size, outputs)}
        for name in self.parts:
            with contextlib.suppress(KeyError, TypeError, ValueError):  # It was not called, or takes no images.
                args, kwargs, own_outputs = flow.first_calls[name]
                given = Inputs(args, kwargs)
                samples[name] = Sample(given.count, given.size, own_outputs)
        return _Call(samples, flow)

    def outputs(
        self, reading: Reading, like: Engine, views: Sequence[View] = _UPRIGHT, size: Pair | None = None, seed: int = 3
    ) -> list[dict[str, Tensor]]:
        """What the twin, as it is now, gives for each view of some images, in their own frame."""
        is_discrete = not all(map(torch.is_floating_point, tensors_in(self.samples[""][0].outputs).values()))
        inputs = self.form.made(_IMAGES_FOR_LABELS if is_discrete else 1, size or self.size, seed, self.device)
        found: Layouts = {key: (layout,) for key, layout in reading.layouts.items()}
        engine = Engine(tuple(views), directions=like.directions, found=found, prefix_tokens=like.prefix_tokens)
        self._set_mode(self.is_training)
        run = Run(engine, getattr(self.twin, self.method), inputs, self.twin)
        # Stacking views is quicker, but they would share a loss.
        choices = [[(view, None)] for view in views] if reading.unmergeable else [None]
        return [
            {
                key: torch.as_tensor(value).float()
                for key, value in piece.outputs.items()
                if key not in reading.constants and isinstance(value, Tensor | int | float)
            }
            for choice in choices
            for piece in run.pieces(choice)
        ]

    def flaw(self, reading: Reading, like: Engine, is_strict: bool) -> str | None:
        """Why the twin, as it is now, is not exact.

        Args:
            like: Knows the outputs' directions and prefix tokens.
            is_strict: Whether each output must differ between two images, or only one of them.
        """
        turns = sorted((view for view in self.views if view.turns and not view.mirror), key=lambda view: view.turns)
        mirrors = [view for view in self.views if view.mirror][:1]
        checks = {self.size: turns[:1] + mirrors}
        if self.awkward_size:  # A half turn reads both axes from their other end.
            checks[self.awkward_size] = [view for view in turns if view.turns == 2] or mirrors
        try:
            runs = {
                size: self.outputs(reading, like, [View(), *views], size, sum(size)) for size, views in checks.items()
            }
            is_one_shape = self.awkward_size and not reading.maps
            other = runs[self.awkward_size] if is_one_shape else self.outputs(reading, like)  # type: ignore[index]
        except Exception as error:  # A cut may leave the model's code with anything.
            return f"The run failed, with {error!r}"
        scales = _gaps(runs[self.size][0], other[0])
        for (height, width), (upright, *others) in runs.items():
            for key, gap in (item for turned in others for item in _gaps(upright, turned).items()):
                if scales[key] == 0 and (is_strict or not any(scales.values())):
                    return f"{output_name(key)} was the same for different images, which confirms nothing"
                if not gap <= TOLERANCE * scales[key]:
                    return f"{output_name(key)} depends on which way up a {height}×{width} image is"
        return None


def _reads_mode(kind: type) -> bool:
    """Whether the code of a class that is not torch's own asks if it is training."""
    own = [base for base in kind.__mro__ if not base.__module__.startswith(("torch.nn.", "builtins"))]
    functions = [inspect.unwrap(value) for base in own for value in vars(base).values() if inspect.isfunction(value)]
    return any("training" in function.__code__.co_names for function in functions)


def are_alike(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    return all(gap <= 1e-5 * first[key].abs().max() for key, gap in _gaps(first, second).items())


def _gaps(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> dict[str, float]:
    """Equal infinities, as in masked scores, are no gap."""
    return {
        key: (value - second[key]).where(value != second[key], 0).abs().max().item()
        if value.shape == second[key].shape
        else torch.nan
        for key, value in first.items()
        if value.numel()
    }
