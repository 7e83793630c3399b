"""Small facts about tensors and torch's calling conventions."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Pair = tuple[int, int]
"""A value for rows and one for columns."""


def pair(value: int | Sequence[int]) -> Pair:
    return (value[0], value[-1]) if isinstance(value, Sequence) else (value, value)


def even_step(count: int, most: int) -> int:
    """The step that covers `count` in the fewest pieces of at most `most`, with no small one left over."""
    return math.ceil(count / math.ceil(count / most))


def in_layout_of(tensor: Tensor, reference: Tensor) -> Tensor:
    """Give a map the memory format that a convolution of `reference` would have, since hosts `view` it."""
    is_channels_last = not reference.is_contiguous() and reference.stride(1) == 1
    return tensor.contiguous(memory_format=torch.channels_last if is_channels_last else torch.contiguous_format)


def in_fast_layout(tensor: Tensor, takes_any_layout: bool = True) -> Tensor:
    """Convolutions on a CPU are much faster channels-last."""
    if not takes_any_layout:
        return tensor.contiguous()
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.is_cpu else tensor


@functools.cache
def keep_freed_pages() -> None:
    """glibc keeps twice the largest block that was ever freed, up to 32 MB. Beyond that, memory faults in anew."""
    bytes(31 << 20)


def device_of(tensors: Iterable[Any]) -> torch.device:
    return next((tensor.device for tensor in tensors if isinstance(tensor, Tensor)), torch.device("cpu"))


def to_bytes(text: str, device: torch.device) -> Tensor:
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).to(device, copy=True)


def from_bytes(tensor: Tensor) -> bytes:
    # Scripts that average or halve a checkpoint turn every tensor into floats.
    return bytes(tensor.cpu().float().round().long().tolist())


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def is_autocast(tensor: Tensor) -> bool:
    return tensor.device.type != "meta" and torch.is_autocast_enabled(tensor.device.type)


def is_traced() -> bool:
    """Whether a graph is being recorded, which would fix any choice made from the input's size."""
    return torch.compiler.is_compiling()


def is_eager() -> bool:
    """Whether new tensors are real ones, which may be kept. Under a dispatch mode they may be fake."""
    return not is_traced() and not torch._C._len_torch_dispatch_stack()


def has_plain_values(tensor: Tensor) -> bool:
    """As against one that is fake, carries a tangent, or stands for a batch of tensors under `vmap`."""
    return (
        is_eager()
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        and torch.autograd.forward_ad.unpack_dual(tensor).tangent is None
    )


def constant(table: Callable[[Any], Any], key: Hashable, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A table as a tensor. It is kept, since a copy to an accelerator makes the host wait."""
    if not is_eager():
        return torch.tensor(table(key), dtype=dtype, device=device)
    return _kept_constant(table, key, dtype, device)


@functools.lru_cache(maxsize=1024)
def _kept_constant(table: Callable[[Any], Any], key: Hashable, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(table(key), dtype=dtype, device=device)


class Redirect(TorchFunctionMode):
    """Within this context, calls of one torch function go to a replacement.

    It is the only way into hosts that call `conv2d` or `dropout` from a forward method of their own.
    """

    def __init__(self, function: Callable[..., Any], replacement: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        self.replacement = replacement

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (self.replacement if func is self.function else func)(*args, **(kwargs or {}))
