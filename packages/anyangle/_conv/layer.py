"""Flip-rotate-pooling as a layer: a mixin for any Conv2d, and a ready class."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anyangle._conv.filters import FilterChoice, Share, shares_of
from anyangle._conv.functional import kernel_problem, pooled_conv2d
from anyangle._conv.kept import KeptBanks
from anyangle._grafts import Graft
from anyangle._tensors import Redirect, has_plain_values, is_traced

KINDS_KEY = "anyangle_kinds"
_UP_DOWN = 3


class PoolsFilters(Graft):
    """Runs the host's own forward, with its call of `conv2d` pooled: so before any norm that it holds."""

    weight: Tensor
    groups: int
    anyangle_kinds: Tensor
    _anyangle_up_down: Tensor
    _anyangle_choice: FilterChoice
    _anyangle_kept: KeptBanks
    _anyangle_shares: tuple[Share, ...]

    @staticmethod
    def attach(module: Any, settings: FilterChoice) -> None:
        module._anyangle_choice, module._anyangle_kept = settings, KeptBanks()
        module._anyangle_shares = layer_shares(module, settings)
        module._set_kinds(settings.kinds(module.weight, module.groups))

    @staticmethod
    def detach(module: Any) -> None:
        del module._anyangle_choice, module._anyangle_kept, module._anyangle_shares
        del module.anyangle_kinds, module._anyangle_up_down

    def _set_kinds(self, kinds: Tensor) -> None:
        self.register_buffer(KINDS_KEY, kinds)
        self.register_buffer("_anyangle_up_down", kinds == _UP_DOWN, persistent=False)

    def _kinds(self) -> Tensor:
        """`AveragedModel` blends integers as floats and rounds down. At some decays 3 becomes 2; 1 and 2 stay."""
        kinds = self.anyangle_kinds
        if self._anyangle_shares[_UP_DOWN].filters == 0:
            return kinds
        return kinds.masked_fill(self._anyangle_up_down & ~(kinds == _UP_DOWN).any(), _UP_DOWN)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        own_shape, kinds, shares = self.weight.shape, self._kinds(), self._anyangle_shares
        kept, pooled = None if is_traced() else self._anyangle_kept, []

        def convolve(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if weight.shape != own_shape:  # Some other filter that the layer holds, such as a blur.
                return F.conv2d(input, weight, *args, **kwargs)
            pooled.append(True)
            return pooled_conv2d(input, weight, *args, **kwargs, kinds=kinds, shares=shares, kept=kept)

        with Redirect(F.conv2d, convolve):
            output = super().forward(*args, **kwargs)
        if not pooled:
            raise RuntimeError(
                f"{type(self).__name__}.forward never called conv2d with a weight of shape "
                f"{tuple(own_shape)}, so its filters cannot be pooled. Leave it out of `layers`."
            )
        return output

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and isinstance(value, Tensor) and hasattr(self, KINDS_KEY) and "weight" in self._parameters:
            _check_signs(self.weight, value, self.anyangle_kinds)
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        was_meta, kinds_dtype = self.anyangle_kinds.is_meta, self.anyangle_kinds.dtype
        self._anyangle_kept.clear()
        result = super()._apply(fn, *args, **kwargs)
        # `Module.type` casts integers too.
        self.anyangle_kinds, self._anyangle_up_down = self.anyangle_kinds.to(kinds_dtype), self._anyangle_up_down.bool()
        if was_meta:
            # `to_empty` leaves any bytes in the weights and the kinds, so there is nothing to choose by.
            first = self._anyangle_choice.first_kinds(len(self.weight), self.groups)
            self._set_kinds(self.anyangle_kinds.new_tensor(first))
        return result

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if not keep_vars:  # Tracers want the buffers as they are.
            self.anyangle_kinds.data.copy_(self._kinds())
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        key = prefix + KINDS_KEY
        is_plain = key not in state_dict
        if is_plain:
            state_dict[key] = self._kinds()
        else:
            check_kinds(key, state_dict[key], self, self._anyangle_choice)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        # Hosts build first and load later, and that must equal converting after loading.
        is_new = is_plain and prefix + "weight" in state_dict
        self._set_kinds(self._anyangle_choice.kinds(self.weight, self.groups) if is_new else self.anyangle_kinds)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, rotate={self._anyangle_choice.rotate}, flip={self._anyangle_choice.flip}"


@torch.no_grad()
def _check_signs(old: Tensor, new: Tensor, kinds: Tensor) -> None:
    """torch's `fuse_conv_bn_eval` scales each filter, and a negative scale would turn a maximum into a minimum."""
    if old.shape != new.shape or old.device != new.device or not has_plain_values(new) or old.is_meta:
        return
    cosines = F.cosine_similarity(old.flatten(1).float(), new.flatten(1).float(), eps=1e-18)
    if ((cosines < -0.9999) & (kinds > 0)).any():
        raise RuntimeError(
            "The new weight negates pooled filters, as fusing a BatchNorm with negative scales does. "
            "That would change the outputs: leave this layer and its norm unfused."
        )


def layer_shares(conv: Any, choice: FilterChoice) -> tuple[Share, ...]:
    return shares_of(choice.first_kinds(conv.out_channels, conv.groups), conv.groups)


def check_kinds(key: str, kinds: Tensor, conv: Any, choice: FilterChoice) -> None:
    """Refuse a checkpoint's choice of filters if it was made for other fractions or another layer."""
    if kinds.is_meta:
        return
    is_same_size = kinds.shape == (conv.out_channels,)
    saved = shares_of(kinds.flatten().tolist(), conv.groups if is_same_size else 1)
    if saved != (own := layer_shares(conv, choice)) or not is_same_size:
        raise RuntimeError(
            f"The checkpoint's {key!r} does not fit: it has {summarise(saved)}, and the layer has {summarise(own)}."
        )


def summarise(shares: tuple[Share, ...]) -> str:
    plain, turned, left_right, up_down = (share.filters for share in shares)
    return f"{turned} turned, {left_right + up_down} flipped and {plain} plain filters"


class FRPCConv2d(PoolsFilters, nn.Conv2d):
    """A `Conv2d` in which some filters give their largest response over eight turns, or over a flip.

    It takes `Conv2d`'s arguments, and `rotate`, `flip`, `select` and `seed` as the `FRPC` recipe does.
    """

    def __init__(
        self,
        *args: Any,
        rotate: float = 0.25,
        flip: float = 0.25,
        select: str = "isotropic",
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        choice = FilterChoice(rotate, flip, select, seed)
        super().__init__(*args, **kwargs)
        if problem := kernel_problem(self.kernel_size):
            raise ValueError(f"Cannot build this FRPCConv2d: {problem}.")
        PoolsFilters.attach(self, choice)
