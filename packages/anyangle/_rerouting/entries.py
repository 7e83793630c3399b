"""The ways in which an ensemble takes over one of a host's methods."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from anyangle._engine.choosing import every_view, reduced
from anyangle._engine.run import Engine, Run
from anyangle._grafts import Call, Entry
from anyangle._hosts import CHECKPOINTING_FLAGS, host_of
from anyangle._rerouting.cut import Cut, Recorder, Tape, play
from anyangle._rerouting.one_view import engine_for
from anyangle._rerouting.stand_ins import Step, call_plain, call_rerouted
from anyangle._values.inputs import Inputs
from anyangle._values.layouts import parse_layouts


def run_of(call: Call, engine: Engine, network: Callable[..., Any] | None = None) -> Run:
    return Run(engine, network or call.host_method, Inputs(call.args, call.kwargs, engine.signature), call.model)


def unchanged(call: Call) -> Any:
    return call.host_method(*call.args, **call.kwargs)


@dataclass(frozen=True)
class Alone:
    """For a method that may call others with entries of their own, which must then stay out of it."""

    entry: Entry

    def __call__(self, call: Call) -> Any:
        return self.entry(call._replace(host_method=functools.partial(call_plain, call.model, call.method)))


@dataclass(frozen=True)
class Whole:
    """The ensemble covers the method from end to end."""

    engine: Engine

    def __call__(self, call: Call) -> Any:
        return every_view(run_of(call, engine_for(call.model, self.engine)))


@dataclass(frozen=True)
class AsAsked:
    """For a method whose arguments choose the layouts of its outputs."""

    entry: Any

    def __call__(self, call: Call) -> Any:
        given = inspect.signature(call.host_method).bind(*call.args, **call.kwargs)
        given.apply_defaults()
        layouts = host_of(call.model).intermediate_layouts(call.model, given.arguments)
        return replace(self.entry, engine=replace(self.entry.engine, found=parse_layouts(layouts or {})))(call)


@dataclass(frozen=True)
class WholeWithStem(Whole):
    """Where the host checkpoints its blocks, its stem is checkpointed too."""

    stem: tuple[str, ...]

    def __call__(self, call: Call) -> Any:
        if not (torch.is_grad_enabled() and any(getattr(call.model, flag, False) for flag in CHECKPOINTING_FLAGS)):
            return super().__call__(call)
        stem = [call.model.get_submodule(name) for name in self.stem]

        def run_stem(maps: Tensor) -> Tensor:
            for layer in stem:
                maps = layer(maps)
            return maps

        def on_step(step: Step, maps: Tensor) -> Tensor:
            if step.name not in self.stem:
                return step.run(maps)
            return checkpoint(run_stem, maps, use_reentrant=False) if step.name == self.stem[0] else maps

        method = functools.partial(call_rerouted, call.model, call.method, ("",), on_step)
        return super().__call__(call._replace(host_method=method))


@dataclass(frozen=True)
class UpTo:
    """The ensemble ends at a cut."""

    engine: Engine
    cut: Cut
    returns_maps: bool = False
    """Whether the method hands out maps from before the cut."""

    def __call__(self, call: Call) -> Any:
        inputs = Inputs(call.args, call.kwargs, self.engine.signature)
        recorder = Recorder(self.cut, call.model, call.method, inputs, self.returns_maps)
        run = Run(engine_for(call.model, self.engine), recorder, inputs, call.model)
        tape = recorder.tape(reduced(run, run.pieces()))
        return play(self.cut, tape, call.model, call.method, *call.args, **call.kwargs)


@dataclass(frozen=True)
class FeaturesForHead:
    """The features' method, where the ensemble reaches into the head.

    The head needs each view's own map, which the merged one no longer holds. So that the two methods together
    still equal `forward`, the map takes the value at the cut along.
    """

    engine: Engine
    cut: Cut
    head: str

    def __call__(self, call: Call) -> Any:
        inputs = Inputs(call.args, call.kwargs, self.engine.signature)
        recorder = Recorder(self.cut, call.model, self.head, inputs, merge_all=False)

        def network(*args: Any, **kwargs: Any) -> Any:
            features = call.host_method(*args, **kwargs)
            return features, recorder(features)

        run = Run(engine_for(call.model, self.engine), network, inputs, call.model)
        features, merged = reduced(run, run.pieces())
        features._anyangle_ahead = features.detach().clone(), recorder.tape(merged).outputs
        return features


@dataclass(frozen=True)
class HeadAfterFeatures(UpTo):
    """The head's method to match. Any other map gets an ensemble of its own, and so stays invariant."""

    def __call__(self, call: Call) -> Any:
        features = Inputs(call.args, call.kwargs, self.engine.signature).images
        ahead = getattr(features, "_anyangle_ahead", None)
        if ahead is None or not torch.equal(ahead[0], features):
            return super().__call__(call)
        return play(self.cut, Tape(ahead[1]), call.model, call.method, *call.args, **call.kwargs)


@dataclass(frozen=True)
class CallsStagesWhole:
    """For ensembles around containers, which a host skips if it walks their children, as to checkpoint."""

    stages: frozenset[str]
    path: frozenset[str]

    def __call__(self, call: Call) -> Any:
        def on_step(step: Step, /, *args: Any, **kwargs: Any) -> Any:
            stage = step.name.rpartition(".")[0]
            if stage in self.stages:
                raise RuntimeError(
                    f"{type(call.model).__name__}.{call.method} runs the children of {stage!r} one by one, "
                    f"past the ensemble around it. Use FME(layers=['{stage}.*']) or FME(through={stage!r})."
                )
            return step.run(*args, **kwargs)

        return call_rerouted(call.model, call.method, self.path, on_step, *call.args, **call.kwargs)
