"""Split dropout as a function, as mixins for a host's dropouts, and as a layer."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from anyangle._checks import check_fraction
from anyangle._dropout.branches import branches_of, join
from anyangle._grafts import Graft

MOST_SPLITS = 6
"""Every split doubles the work after it."""

SPATIAL_DIMS: dict[type[nn.Module], int] = {nn.Dropout: 0, nn.Dropout1d: 1, nn.Dropout2d: 2, nn.Dropout3d: 3}
"""The dropouts that can split, and over how many trailing dimensions each repeats its mask."""


def check_rate(p: float) -> None:
    check_fraction("p", p)
    if p in (0, 1):
        raise ValueError(f"p must lie between 0 and 1, since p={p} leaves nothing to split.")


def split_dropout(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, spatial_dims: int = 0
) -> Tensor:
    if not training or p == 0:
        return input
    return _split(input, p, spatial_dims)


@torch._disable_dynamo
def _split(input: Tensor, p: float, spatial_dims: int) -> Tensor:
    check_rate(p)
    values = branches_of(input)
    if len(values) >= 2**MOST_SPLITS:
        raise RuntimeError(
            f"Split dropout ran more than {MOST_SPLITS} times in a row, and each time doubles the work. "
            "Use ordinary dropout in the earlier layers."
        )
    shape = list(values[0].shape)
    # As in torch, channel dropout keeps at least the batch and the channels of a 2-D input apart.
    kept_dims = max(len(shape) - spatial_dims, min(len(shape), 2) if spatial_dims == 2 else 1)
    draws = torch.rand(shape[:kept_dims] + [1] * (len(shape) - kept_dims), device=values[0].device)
    masks = (draws >= p, 1 - draws >= p)
    return join([value * mask / (1 - p) for mask in masks for value in values])


class SetsRate(Graft):
    """The base of mixins that give a host's dropout another rate, until they are taken off."""

    _anyangle_rate_name: ClassVar[str]

    @classmethod
    def attach(cls, module: Any, settings: float) -> None:
        module._anyangle_host_rate = getattr(module, cls._anyangle_rate_name)
        setattr(module, cls._anyangle_rate_name, settings)

    @classmethod
    def detach(cls, module: Any) -> None:
        setattr(module, cls._anyangle_rate_name, vars(module).pop("_anyangle_host_rate"))


class SplitsModule(SetsRate):
    """For a dropout module."""

    p: float
    _anyangle_rate_name = "p"

    def forward(self, input: Tensor) -> Tensor:
        spatial_dims = max(dims for kind, dims in SPATIAL_DIMS.items() if isinstance(self, kind))
        return split_dropout(input, self.p, self.training, spatial_dims=spatial_dims)

    def extra_repr(self) -> str:
        return f"p={self.p}, split=True"


class SplitDropout(SplitsModule, nn.Dropout):
    """Dropout that also trains on the units it dropped, in a second branch of the network.

    The output has the input's shape and carries both branches through the rest of the network and the loss,
    so `backward` gives the gradient of the mean of their losses. In eval mode it is the identity.
    """

    def __init__(self, p: float = 0.5) -> None:
        check_rate(p)
        super().__init__(p)
