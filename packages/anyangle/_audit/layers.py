"""Finding the layer at which a model's maps stop turning with its input."""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from anyangle._values.inputs import Inputs
from anyangle._views.sets import View

# One of them averages the channels, whichever way the map is laid out.
_CHANNEL_AXES = (0, 2)

Sketch = list[Tensor]


class _Call(NamedTuple):
    name: str
    new_input: Sketch
    """Empty if an earlier layer took or gave the same tensor."""
    output: Sketch


def first_inequivariant_layer(model: nn.Module, like: Inputs, tolerance: float) -> str | None:
    """No layer inside an ensemble is equivariant alone, so the search starts again wherever a map turns once more."""
    # Noise has no symmetry of its own, which a real image may have.
    probe = like.rows(slice(1))
    noise = torch.randn(probe.leaves[probe.key].shape, generator=torch.Generator().manual_seed(0))
    probe = probe.changed({probe.key: noise.to(probe.images)})
    suspect = None

    def turns(upright: Sketch, turned: Sketch) -> bool:
        return any(
            a.T.shape == b.shape and (a.rot90() - b).abs().max() < tolerance * (a.max() - a.min())
            for a, b in zip(upright, turned, strict=False)
        )

    for upright, turned in zip(_calls(model, probe), _calls(model, probe.turned(View(turns=1))), strict=False):
        if turns(upright.new_input, turned.new_input):
            suspect = None
        if suspect is None and not turns(upright.output, turned.output):
            suspect = upright.name
    return suspect


def _calls(model: nn.Module, image: Inputs) -> list[_Call]:
    calls: list[_Call] = []
    inputs: list[Sketch] = []
    seen = WeakIdKeyDictionary()

    def before(layer: nn.Module, args: Any) -> None:
        is_new = args and isinstance(args[0], Tensor) and args[0] not in seen
        inputs.append(_sketch(args[0]) if is_new else [])
        if is_new:
            seen[args[0]] = True

    def after(name: str, layer: nn.Module, args: Any, output: Any) -> None:
        new_input = inputs.pop()
        if isinstance(output, Tensor):
            seen[output] = True
            calls.append(_Call(name, new_input, _sketch(output)))

    with contextlib.ExitStack() as hooks:
        for name, layer in model.named_modules():
            if not layer._modules or isinstance(layer, nn.Conv2d):
                hooks.enter_context(layer.register_forward_pre_hook(before))
                hooks.enter_context(layer.register_forward_hook(functools.partial(after, name)))
        image.call(model)
    return calls


def _sketch(maps: Tensor) -> Sketch:
    """The energy at each cell: it turns if the map does, and takes next to no memory."""
    if maps.ndim != 4:
        return []
    energy = maps[0].float().square()
    return [energy.mean(axis) for axis in _CHANNEL_AXES]
