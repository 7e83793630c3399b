"""Training on a CPU with the views' largest maps held in chunks.

glibc maps each block of 32 MB or more afresh, and every page of it then faults. The views cannot take turns, since
they share a BatchNorm batch. So the chunks pass each layer in step, and are joined at the first that is not known here.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from anyangle._engine.joint_norm import joint_batch_norm
from anyangle._tensors import has_plain_values, is_autocast

MOST_JOINED_BYTES = 7 << 20
"""A bottleneck may yet widen such a map four times."""

_FOR_EACH_IMAGE = {
    *(F.conv2d, F.max_pool2d, F.avg_pool2d),
    *(F.relu, F.leaky_relu, F.hardtanh, F.hardswish, F.silu, F.gelu, F.mish),
}
_SUMS = {Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__}
_QUESTIONS = {
    Tensor.dim,
    Tensor.size,
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Chunks(Tensor):
    """Has the whole batch's shape and its place in the graph. It becomes a plain tensor when its values are needed."""

    _parts: Sequence[Tensor]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func in _QUESTIONS:
                return func(*args, **kwargs)
            if (parts := _in_step(func, args, kwargs)) is not None:
                if parts[0] is args[0]._parts[0]:  # It worked in place.
                    return _standing_for(parts, args[0].detach_())
                is_small = func is F.conv2d and sum(part.nbytes for part in parts) <= MOST_JOINED_BYTES
                return torch.cat(parts) if is_small else _standing_for(parts)
        for leaf in tree_leaves((args, kwargs)):
            join(leaf)
        return func(*args, **kwargs)


def suit(model: nn.Module, batch: Tensor) -> bool:
    """A hook may want the gradient of a map, which passes by the chunks' stand-in."""
    hooks = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
    hooks += [getattr(module, name) for module in model.modules() for name in _HOOKS]
    is_plain = has_plain_values(batch) and type(batch) is Tensor and not is_autocast(batch)
    return is_plain and batch.dtype in (torch.float32, torch.float64) and _may_stay_apart() and not any(hooks)


def in_chunks(batch: Tensor, rows: int) -> Tensor:
    return _standing_for([part.clone() for part in batch.split(rows)])


def join(value: Any) -> None:
    if isinstance(value, Chunks):
        value.__class__ = Tensor  # type: ignore[assignment]
        value.data = torch.cat([part.detach() for part in vars(value).pop("_parts")])


def first_rows(batch: Tensor, count: int) -> Tensor:
    """A copy, which leaves chunks apart."""
    if not isinstance(batch, Chunks):
        return batch[:count].clone()
    return torch.cat(list(batch._parts[: math.ceil(count / len(batch._parts[0]))]))[:count]


def _may_stay_apart() -> bool:
    """Not under checkpointing, which would find a joined input when it runs a block again."""
    return torch.is_grad_enabled() and torch._C._autograd._top_saved_tensors_default_hooks(False) is None


def _in_step(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> list[Tensor] | None:
    if not (args and isinstance(first := args[0], Chunks) and _may_stay_apart()):
        return None
    if func is F.batch_norm:
        return joint_batch_norm(first._parts, *args[1:], **kwargs)
    if func in _FOR_EACH_IMAGE:
        return [func(part, *args[1:], **kwargs) for part in first._parts]
    if func in _SUMS and len(args) == 2 and isinstance(args[1], Chunks):
        return [func(*pair, **kwargs) for pair in zip(first._parts, args[1]._parts, strict=True)]
    return None


def _standing_for(parts: Sequence[Tensor], stand_in: Any = None) -> Tensor:
    if stand_in is None:
        shape = sum(map(len, parts)), *parts[0].shape[1:]
        stand_in = parts[0].new_empty_strided(shape, [0] * len(shape)).fill_(math.nan)
    _Link.apply(stand_in, *parts)
    stand_in.__class__, stand_in._parts = Chunks, parts
    return stand_in


class _Link(torch.autograd.Function):
    """Gives the stand-in the gradient of `cat`, without the copy."""

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, *parts: Tensor) -> Tensor:
        ctx.mark_dirty(stand_in)
        ctx.rows = [len(part) for part in parts]
        return stand_in

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *grad.split(ctx.rows)
