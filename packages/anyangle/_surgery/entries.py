"""The ways that an ensemble takes over one of a host's methods, and the mixins that let it."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from anyangle._checks import check_images
from anyangle._ensemble.batches import call_on_views
from anyangle._ensemble.merge import Ensemble
from anyangle._grafts import Graft, host_class
from anyangle._surgery.cut import Cut, Recorder, Tape, play
from anyangle._surgery.plan import Edit
from anyangle._surgery.stand_ins import ENTRIES_ATTRIBUTE, Step, call_rerouted, without_entries


@dataclass(frozen=True)
class Call:
    model: nn.Module
    method: str
    host_method: Callable[..., Any]
    input: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


Entry = Callable[[Call], Any]


@dataclass(frozen=True)
class Whole:
    """The ensemble covers the method from end to end."""

    ensemble: Ensemble

    def __call__(self, call: Call) -> Any:
        return self.ensemble.around(call.host_method, call.model, call.input, *call.args, **call.kwargs)


class WholeForward(Whole):
    """For a `forward` that calls methods with ensembles of their own."""

    def __call__(self, call: Call) -> Any:
        return super().__call__(replace(call, host_method=without_entries(call.model).forward))


class WholeIntermediates(Whole):
    """`forward_intermediates` gives the last features in the host's layout, and the others as it is asked."""

    def __call__(self, call: Call) -> Any:
        if not self.ensemble.layout.is_channels_last:
            return super().__call__(call)
        given = inspect.signature(call.host_method).bind(call.input, *call.args, **call.kwargs)
        given.apply_defaults()
        later = self.ensemble.layout._replace(is_channels_last=given.arguments.get("output_fmt") == "NHWC")
        return Whole(replace(self.ensemble, later_layout=later))(call)


@dataclass(frozen=True)
class WholeWithStem(Whole):
    """Where the host checkpoints its blocks, its stem is checkpointed too."""

    stem: tuple[str, ...]

    def __call__(self, call: Call) -> Any:
        if not (call.model.grad_checkpointing and torch.is_grad_enabled()):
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
        return super().__call__(replace(call, host_method=method))


@dataclass(frozen=True)
class UpTo:
    """The ensemble ends at a cut."""

    ensemble: Ensemble
    cut: Cut
    returns_maps: bool = False
    """Whether the method hands out maps from before the cut."""

    def __call__(self, call: Call) -> Any:
        check_images(call.input)
        recorder = Recorder(self.cut, call.model, call.method, call.input, self.returns_maps)
        merged = self.ensemble(
            lambda batch: call_on_views(recorder, batch, call.input, call.args, call.kwargs),
            call.input,
            call.model,
        )
        return play(self.cut, recorder.tape(merged), call.model, call.method, call.input, *call.args, **call.kwargs)


@dataclass(frozen=True)
class FeaturesForHead:
    """`forward_features`, where the ensemble reaches into the head.

    The head needs each view's own map, which the merged one no longer holds. So that
    `forward_head(forward_features(x))` is still `forward(x)`, the map takes the value at the cut along.
    """

    ensemble: Ensemble
    cut: Cut

    def __call__(self, call: Call) -> Any:
        check_images(call.input)
        recorder = Recorder(self.cut, call.model, "forward_head", call.input, merge_all=False)

        def network(batch: Tensor) -> Any:
            features = call.host_method(batch)
            return features, recorder(features)

        features, merged = self.ensemble(network, call.input, call.model)
        features._anyangle_ahead = features.detach().clone(), recorder.tape(merged).outputs
        return features


@dataclass(frozen=True)
class HeadAfterFeatures(UpTo):
    """`forward_head` to match. Any other map gets an ensemble of its own, and so stays invariant."""

    def __call__(self, call: Call) -> Any:
        ahead = getattr(call.input, "_anyangle_ahead", None)
        if ahead is None or not torch.equal(ahead[0], call.input):
            return super().__call__(call)
        return play(self.cut, Tape(ahead[1]), call.model, call.method, call.input, *call.args, **call.kwargs)


@dataclass(frozen=True)
class CallsStagesWhole:
    """For ensembles around containers, which a host skips if it walks their children, as to checkpoint."""

    stages: frozenset[str]
    path: frozenset[str]

    def __call__(self, call: Call) -> Any:
        def on_step(step: Step, *args: Any, **kwargs: Any) -> Any:
            stage = step.name.rpartition(".")[0]
            if stage in self.stages:
                raise RuntimeError(
                    f"{type(call.model).__name__}.{call.method} runs the children of {stage!r} one by one, "
                    f"past the ensemble around it. Use FME(layers=['{stage}.*']) or FME(through={stage!r})."
                )
            return step.run(*args, **kwargs)

        return call_rerouted(call.model, call.method, self.path, on_step, call.input, *call.args, **call.kwargs)


class _Ensembled(Graft):
    @staticmethod
    def attach(module: Any, settings: dict[str, Entry]) -> None:
        setattr(module, ENTRIES_ATTRIBUTE, settings)

    @staticmethod
    def detach(module: Any) -> None:
        vars(module).pop(ENTRIES_ATTRIBUTE, None)

    def _enter(self, method: str, host_method: Callable[..., Any], x: Any, args: Any, kwargs: Any) -> Any:
        if x is None:  # Given by keyword, under the host's own name for it.
            x = kwargs.pop(list(inspect.signature(getattr(host_class(self), method)).parameters)[1], None)
        entry = getattr(self, ENTRIES_ATTRIBUTE).get(method)
        if entry is None:
            return host_method(x, *args, **kwargs)
        return entry(Call(self, method, host_method, x, args, kwargs))


class EnsemblesForward(_Ensembled):
    def forward(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        return self._enter("forward", super().forward, x, args, kwargs)


class EnsemblesFeatures(_Ensembled):
    def forward_features(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        return self._enter("forward_features", super().forward_features, x, args, kwargs)  # type: ignore[misc]


class EnsemblesIntermediates(_Ensembled):
    def forward_intermediates(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        return self._enter("forward_intermediates", super().forward_intermediates, x, args, kwargs)  # type: ignore[misc]


class EnsemblesHead(_Ensembled):
    def forward_head(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        return self._enter("forward_head", super().forward_head, x, args, kwargs)  # type: ignore[misc]


MIXINS: dict[str, type[Graft]] = {
    "forward": EnsemblesForward,
    "forward_features": EnsemblesFeatures,
    "forward_intermediates": EnsemblesIntermediates,
    "forward_head": EnsemblesHead,
}


def entry_edits(name: str, module: nn.Module, entries: dict[str, Entry]) -> list[Edit]:
    return [Edit(name, MIXINS[method], entries) for method in entries if hasattr(module, method)]
