"""The form of a call: its arguments' shapes, types and ranges, from which inputs of any size can be made."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from anyangle._engine.run import PLAIN_VALUES
from anyangle._hosts import host_of
from anyangle._tensors import Pair, has_plain_values
from anyangle._values.inputs import Inputs, Signature
from anyangle._values.nests import leaves

_SMALL_SIZES = ((64, 96), (128, 192), (56, 84))
_USUAL_SIDES = (224, 32, 28, 64, 256)
_MULTIPLES = (1, 4, 8, 14, 16, 32, 64)


class Form:
    """It keeps none of the images.

    Args:
        own_sizes: What to try if the model takes no small size.
    """

    def __init__(self, inputs: Inputs, own_sizes: list[Pair] | None = None) -> None:
        tensors = {key: leaf for key, leaf in inputs.leaves.items() if isinstance(leaf, Tensor)}
        self.ranges = {key: _range_of(tensor.as_subclass(Tensor)) for key, tensor in tensors.items()}
        self.inputs = inputs.changed(
            {k: torch.empty(t.shape, dtype=t.dtype, device="meta") for k, t in tensors.items()}
        )
        self.is_plain = all(isinstance(leaf, (Tensor, *PLAIN_VALUES)) for leaf in inputs.leaves.values())
        """Whether a model can keep it, and still be copied and pickled."""
        self.is_made_up = own_sizes is not None
        (height, width), side = inputs.size, min(inputs.size)
        self.sizes = [*_SMALL_SIZES, *(own_sizes or [(side, side + 32), (side, 2 * side), (height, width)])]

    def made(self, count: int, size: Pair, seed: int, device: torch.device) -> Inputs:
        inputs, generator, changes = self.inputs, torch.Generator().manual_seed(seed), {}
        for key, (low, high) in self.ranges.items():
            like, layout = inputs.leaves[key], inputs.maps.get(key)
            if layout is None:
                shape = (count, *like.shape[1:]) if key in inputs.tables else like.shape
                shares = torch.rand(shape, generator=generator)
            else:
                channels = layout.to_planes(like).shape[1]
                cells = [max(1, round(size[i] * layout.to_planes(like).shape[2 + i] / inputs.size[i])) for i in (0, 1)]
                shares = layout.from_planes(
                    _pictures(count if layout.has_batch else 1, channels, cells, generator), like
                )
            if key == inputs.padding:
                changes[key] = torch.ones_like(shares, dtype=like.dtype)
            elif like.is_floating_point():
                is_flat = low == high and layout is not None  # As for an example of zeros.
                changes[key] = shares * 2 - 1 if is_flat else low + shares * (high - low)
            else:
                changes[key] = (low + shares * (high - low + 1)).floor().clamp(max=high).to(like.dtype)
        return inputs.changed({key: tensor.contiguous().to(device) for key, tensor in changes.items()})


def _range_of(tensor: Tensor) -> tuple[float, float]:
    if tensor.is_meta or not has_plain_values(tensor) or tensor.is_complex() or not tensor.numel():
        return (-2, 2) if tensor.is_floating_point() else (0, 1)
    values = tensor.detach().float().nan_to_num(0, 0, 0)
    return values.min().item(), values.max().item()


def _pictures(count: int, channels: int, size: list[int], generator: torch.Generator) -> Tensor:
    """From 0 to 1. Pure noise would look alike to a network once it is pooled, so each has its own tint and light."""
    tint, down, across = torch.randn(3, count, channels, 1, 1, generator=generator)
    light = tint + down * torch.linspace(-2, 2, size[0])[:, None] + across * torch.linspace(-2, 2, size[1])
    return (light + 1.5 * torch.randn(light.shape, generator=generator)).sigmoid()


def made_up_form(model: nn.Module, signature: Signature) -> Form | None:
    """Images alone, with the channels that the first convolution takes."""
    stem = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Conv3d)), None)
    if stem is None or any(map(nn.parameter.is_lazy, model.parameters())):
        return None
    images = torch.empty(1, stem.in_channels, *[16] * isinstance(stem, nn.Conv3d), 64, 96, device="meta")
    known = [size for module in model.modules() if (size := host_of(module).input_size(module))]
    return Form(Inputs((images,), {}, signature), [*known[:1], *((side, side) for side in _USUAL_SIDES)])


def awkward_sizes(size: Pair) -> Iterator[Pair]:
    """Of another area, at which maps have an odd and an even side. The later ones suit models that want multiples."""
    for step in _MULTIPLES:
        height = step * (-(-(min(size) + 1) // step) | 1)
        yield height, max(height + step, (2 * min(size) - 1) // step * step)


def call_key(method: str, inputs: Inputs) -> str:
    """Calls with one key are taken to run the same code. Numbers and free text are data, and flags and words not."""

    def shown(leaf: Any) -> object:
        if isinstance(leaf, Tensor):
            return leaf.ndim
        return leaf if isinstance(leaf, bool) or (isinstance(leaf, str) and leaf.isalpha()) else ""

    given = {f"{_unnumbered(key)}={shown(leaf)}" for key, leaf in inputs.leaves.items() if leaf is not None}
    return f"{method}({','.join(sorted(given))})"


def sized_key(key: str, size: Pair) -> str:
    """For a model that takes few sizes, where no trial can stand for the others."""
    return f"{key}{min(size)}x{max(size)}"


def outputs_key(method: str, outputs: Any) -> str:
    given = {
        f"{key if key.isdigit() else _unnumbered(key)}{'#' if isinstance(leaf, Tensor) and leaf.ndim > 2 else ''}"
        for key, leaf in leaves(outputs).items()
        if leaf is not None
    }
    return f"{method}->{','.join(sorted(given))}"


def _unnumbered(key: str) -> str:
    """A list may have an item for each image."""
    return ".".join(["*" if part.isdigit() else part for part in key.split(".")])
