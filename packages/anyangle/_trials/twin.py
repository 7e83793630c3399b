"""The model that a trial runs: a copy, with weights that hide nothing.

A layer that starts at zero would hide where its output goes, until it has trained. So every weight gets noise.
Layers are then scaled to the first input that they meet, or a deep network would give all images one answer.
"""

import itertools
import random
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from anyangle._copies import plain_copy
from anyangle._tensors import device_of

_NOISE = 1 << 16
"""Drawing one number for each weight would take longer than the trial, so these repeat."""

_SCALED = (nn.modules.conv._ConvNd, nn.Linear)


class Unrunnable(ValueError):
    """There is no twin, or it takes no input of the form."""


def on_twin[Result](model: nn.Module, job: Callable[[nn.Module], Result]) -> Result:
    """Run a job on the model's twin, and leave no trace.

    A thread of its own is free of the caller's autocast, inference mode, default device, compiler and counters.
    """

    def run() -> Result:
        try:
            twin = plain_copy(model)
            _enliven(twin)
        except Exception as error:  # Quantised or sharded weights, or too little memory.
            raise Unrunnable(f"the model could not be copied, for {error!r}") from error
        device, state = device_of(itertools.chain(twin.parameters(), twin.buffers())), random.getstate()
        keeping_seeds = torch.random.fork_rng([device] * (device.type != "cpu"), device_type=device.type)
        with warnings.catch_warnings(action="ignore"), torch.no_grad(), keeping_seeds:
            try:
                return job(twin)
            finally:
                random.setstate(state)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


@torch.no_grad()
def _enliven(twin: nn.Module) -> None:
    noise = torch.randn(_NOISE + 1021, generator=torch.Generator().manual_seed(0))
    for number, (name, weight) in enumerate(twin.named_parameters()):
        if nn.parameter.is_lazy(weight) or not weight.is_floating_point() or not weight.numel():
            continue
        # A length that is prime to the rows keeps the filters apart.
        own = noise[number % 1021 :][: _NOISE - 15].to(weight.device)
        is_matrix = weight.ndim > 1 and name.endswith("weight")
        weight.data = weight.data.contiguous()
        for part in weight.view(-1).split(len(own)):
            part.add_(own[: len(part)], alpha=0.5 * weight[0].numel() ** -0.5 if is_matrix else 0.1)
    for layer in twin.modules():
        if isinstance(getattr(layer, "running_var", None), Tensor):
            _once(layer.register_forward_pre_hook, _set_statistics)
        elif isinstance(layer, _SCALED) and "weight" in layer._parameters and not layer._modules:
            _once(layer.register_forward_hook, _set_scale)


def _once(register: Callable[..., Any], hook: Callable[..., Any]) -> None:
    def run(*args: Any) -> Any:
        handle.remove()
        return hook(*args)

    handle = register(run)


def _set_statistics(norm: Any, args: tuple[Tensor, ...]) -> None:
    """All channels share a variance, since that of a few values may be near zero."""
    if args and args[0].ndim > 1 and args[0].shape[1] == len(norm.running_var):
        variance, mean = torch.var_mean(args[0].transpose(0, 1).flatten(1), 1, correction=0)
        norm.running_mean.copy_(mean)
        norm.running_var.fill_(variance.mean() + 1e-6)


def _set_scale(layer: Any, args: Any, output: Tensor) -> Tensor:
    if output.ndim == 2 and len(output) > 1 and layer.bias is not None:  # Or one class would always win.
        layer.bias.sub_(output.mean(0))
        output = output - output.mean(0)
    spread = output.square().mean().sqrt()
    if not 1e-12 < spread < torch.inf:
        return output
    for weight in layer.parameters():
        weight.div_(spread)
    return output / spread
