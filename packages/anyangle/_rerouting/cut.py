"""An ensemble that ends in the middle of a host's forward code.

The code runs twice. On the views it runs as far as the cut, and each step's output goes on a tape. Then it
runs on the images themselves, with the tape played back in place of those steps. So the rest of the network
sees the true batch size and its own arguments, and whatever bypasses the cut is there too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from anyangle._engine.chunks import first_rows
from anyangle._engine.run import PLAIN_VALUES
from anyangle._rerouting.stand_ins import Step, call_rerouted
from anyangle._structure import sees_direction
from anyangle._values.inputs import Inputs
from anyangle._values.nests import leaves, replaced, tensors_in


class _Reached(Exception):
    """Leaves the host's code at the cut."""


@dataclass(frozen=True)
class Cut:
    name: str
    ends: frozenset[str]
    """`name` and, where that is a container that the host may walk, its last child."""
    path: frozenset[str]
    chained: frozenset[str]
    """Steps that only the next step reads. Their outputs need no ensemble."""
    is_before: bool = False
    """Whether it lies at the module's input, as for a global pool."""
    is_automatic: bool = False
    may_stop_early: bool = False


@dataclass(frozen=True)
class Tape:
    outputs: list[Any]
    """One for each step before the cut, and then the value at the cut."""
    is_complete: bool = False
    """Whether the code returned before the cut. The last value is then its result."""


def _could_be_ensembled(output: Any, batch: Tensor) -> bool:
    values = [leaf for leaf in leaves(output).values() if not isinstance(leaf, PLAIN_VALUES)]
    return bool(values) and all(isinstance(value, Tensor) and _is_map_or_vector(value, batch) for value in values)


def _changed(nest: Any, change: Callable[[Tensor], Tensor]) -> Any:
    return replaced(nest, {key: change(tensor) for key, tensor in tensors_in(nest).items()})


def _is_map_or_vector(value: Tensor, batch: Tensor) -> bool:
    if value.ndim not in (2, 4) or value.shape[0] != batch.shape[0]:
        return False
    if value.ndim == 2:
        return True
    # A channels-last map gives itself away by its proportions.
    taller, image_taller = value.shape[2] - value.shape[3], batch.shape[2] - batch.shape[3]
    return taller == 0 or taller * image_taller > 0


class Recorder:
    """Runs batches of views up to the cut, and keeps the steps' outputs for the images themselves."""

    def __init__(self, cut: Cut, model: nn.Module, method: str, inputs: Inputs, merge_all: bool) -> None:
        self.cut, self.model, self.method, self.merge_all = cut, model, method, merge_all
        self.count, self.signature = inputs.count, inputs.signature
        self.is_merged: list[bool] = []
        self.unmerged: list[Any] = []
        self.is_complete = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> list[Any]:
        """The values that the ensemble is to merge."""
        batch = Inputs(args, kwargs, self.signature).images
        merged: list[Any] = []
        seen: list[str] = []

        def on_step(step: Step, /, *args: Any, **kwargs: Any) -> Any:
            is_end = step.name in self.cut.ends
            output = args[0] if is_end and self.cut.is_before else step.run(*args, **kwargs)
            if is_end:
                self._check_map(output)
                merged.append(output)
                raise _Reached
            if len(seen) == len(self.is_merged):  # The first batch decides for all.
                is_read = self.merge_all or step.name not in self.cut.chained
                self.is_merged.append(is_read and _could_be_ensembled(output, batch))
                self.unmerged.append(None if self.is_merged[-1] else _changed(output, unturned))
            if self.is_merged[len(seen)]:
                merged.append(_changed(output, torch.clone))  # The next step may work in place.
            seen.append(step.name)
            return output

        def unturned(value: Tensor) -> Tensor:
            return first_rows(value, self.count) if value.ndim and value.shape[0] == batch.shape[0] else value.clone()

        try:
            result = call_rerouted(self.model, self.method, self.cut.path, on_step, *args, **kwargs)
        except _Reached:
            return merged
        if not self.cut.may_stop_early:
            raise RuntimeError(
                f"{type(self.model).__name__}.{self.method} never called {self.cut.name!r}, where the "
                f"ensemble ends. Choose through from the modules that it calls: {', '.join(seen)}."
            )
        self.is_complete = True
        return [result]

    def tape(self, merged: list[Any]) -> Tape:
        if self.is_complete:
            return Tape(merged, is_complete=True)
        values = iter(merged)
        outputs = [next(values) if flag else kept for flag, kept in zip(self.is_merged, self.unmerged, strict=True)]
        return Tape([*outputs, merged[-1]])

    def _check_map(self, output: Any) -> None:
        if not self.cut.is_automatic and isinstance(output, Tensor) and output.ndim != 4:
            raise ValueError(
                f"through={self.cut.name!r} has no spatial map: it gives shape {tuple(output.shape)}, not "
                "(batch, channels, height, width). Choose an earlier module."
            )


def play(cut: Cut, tape: Tape, model: nn.Module, method: str, /, *args: Any, **kwargs: Any) -> Any:
    """Run the method to its end, from the values on the tape."""
    if tape.is_complete:
        return tape.outputs[-1]
    remaining = list(tape.outputs)

    def on_step(step: Step, /, *args: Any, **kwargs: Any) -> Any:
        if remaining:
            value = remaining.pop(0)
            return step.run(value, *args[1:], **kwargs) if cut.is_before and not remaining else value
        _check_after_cut(cut, step, args)
        return step.run(*args, **kwargs)

    return call_rerouted(model, method, cut.path, on_step, *args, **kwargs)


def _check_after_cut(cut: Cut, step: Step, args: tuple[Any, ...]) -> None:
    if step.name in cut.ends and not cut.is_automatic:
        raise RuntimeError(f"through={cut.name!r} is ambiguous: the model calls it more than once.")
    if not cut.is_before or not args or not isinstance(args[0], Tensor) or args[0].ndim != 4:
        return
    if args[0].shape[2] * args[0].shape[3] > 1 and any(map(sees_direction, step.module.modules())):
        raise RuntimeError(
            f"The backbone seemed to end at the pool {cut.name!r}, but {step.name!r} works on a map after it, "
            "so the model would not be invariant. Convert it again."
        )
