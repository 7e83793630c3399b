"""Refreshing the BatchNorm statistics that FRPC disturbed, and bringing the old ones back."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from anyangle._values.inputs import Inputs

FEWEST_VALUES = 16
"""For each channel of a norm. A variance of fewer says little."""

_STASH = "_anyangle_calibration"


def refresh_norms(
    model: nn.Module, pooled: list[nn.Module], batches: Iterator[Inputs], owner: nn.Module | None
) -> None:
    """The model is in eval mode, and there is at least one batch. On an error, the statistics stay.

    `owner` is the converted model, which keeps the old ones.
    """
    first = next(batches)
    norms = _norms_after(pooled, model, first.rows(slice(1)))
    before = _statistics(norms)
    try:
        _refresh(norms, model, itertools.chain([first], batches) if norms else [])
    except BaseException:
        _set_statistics(norms, before)
        raise
    if owner is not None:
        earlier = vars(owner).get(_STASH)
        if earlier is not None and earlier.norms == norms and earlier.is_untrained(owner, before):
            before = earlier.before
        setattr(owner, _STASH, _Stash(norms, before, _statistics(norms), _sample_weights(owner)))


def undo_calibration(model: nn.Module) -> None:
    stash = vars(model).pop(_STASH, None)
    if stash is not None and stash.is_untrained(model, _statistics(stash.norms)):
        _set_statistics(stash.norms, stash.before)


def _norms_after(pooled: list[nn.Module], model: nn.Module, image: Inputs) -> list[nn.Module]:
    """The norms that a pooled layer feeds: those that its output reaches when it is made NaN."""
    norms = [module for module in model.modules() if isinstance(getattr(module, "running_var", None), Tensor)]
    reached = {inner for layer in pooled for inner in layer.modules()}  # A layer may hold its own norm.
    with contextlib.ExitStack() as hooks:
        for layer in pooled:
            hooks.enter_context(layer.register_forward_hook(lambda _, args, output: output * math.nan))
        for norm in norms:
            hooks.enter_context(
                norm.register_forward_pre_hook(lambda norm, args: reached.add(norm) if args[0].isnan().any() else None)
            )
        image.call(model)
    return [norm for norm in norms if norm in reached]


class _Moments:
    """A hook that keeps a norm's statistics at those of all the input so far.

    Later norms then see what they will see after calibration, and one pass is enough.
    """

    def __init__(self) -> None:
        self.count = 0
        self.sums: Any = 0
        self.squares: Any = 0

    def __call__(self, norm: Any, args: tuple[Tensor, ...]) -> None:
        values = args[0].transpose(0, 1).flatten(1).float()
        variance, mean = (moment.cpu().double() for moment in torch.var_mean(values, dim=1, correction=0))
        self.count += values.shape[1]
        self.sums = self.sums + values.shape[1] * mean
        self.squares = self.squares + values.shape[1] * (variance + mean**2)
        if self.count >= FEWEST_VALUES:
            norm.running_mean.copy_(self.sums / self.count)
            norm.running_var.copy_(((self.squares - self.sums**2 / self.count) / (self.count - 1)).clamp(min=0))


def _refresh(norms: list[nn.Module], model: nn.Module, batches: Iterable[Inputs]) -> None:
    moments = [_Moments() for _ in norms]
    with contextlib.ExitStack() as hooks:
        for norm, hook in zip(norms, moments, strict=True):
            hooks.enter_context(norm.register_forward_pre_hook(hook))
        for images in batches:
            images.call(model)
    if (fewest := min((hook.count for hook in moments), default=FEWEST_VALUES)) < FEWEST_VALUES:
        raise ValueError(
            f"calibrate needs more images: a norm saw {fewest} values for each channel, and needs {FEWEST_VALUES}."
        )
    if not all(statistic.isfinite().all() for statistic in _statistics(norms)):
        raise ValueError("The model's activations on these images are NaN or overflow. Check their preprocessing.")


def _buffers(norms: list[nn.Module]) -> list[Tensor]:
    return [norm.get_buffer(name) for norm in norms for name in ("running_mean", "running_var")]


def _statistics(norms: list[nn.Module]) -> list[Tensor]:
    return [buffer.clone() for buffer in _buffers(norms)]


def _set_statistics(norms: list[nn.Module], statistics: list[Tensor]) -> None:
    for buffer, values in zip(_buffers(norms), statistics, strict=True):
        buffer.copy_(values)


def _sample_weights(model: nn.Module) -> dict[str, Tensor]:
    """Enough of each weight to tell that it has trained. Version counters miss fused optimisers."""
    return {
        name: weight.detach().flatten()[:: weight.numel() // 256 + 1].clone()
        for name, weight in model.named_parameters()
    }


@dataclass(frozen=True)
class _Stash:
    norms: list[nn.Module]
    before: list[Tensor]
    after: list[Tensor]
    weights: dict[str, Tensor]

    def is_untrained(self, model: nn.Module, statistics: list[Tensor]) -> bool:
        pairs = list(zip(self.after, statistics, strict=True))
        # A new head is no training.
        pairs += [
            (self.weights[name], sample)
            for name, sample in _sample_weights(model).items()
            if name in self.weights and self.weights[name].shape == sample.shape
        ]
        return all(torch.equal(then.to(now), now) for then, now in pairs)
