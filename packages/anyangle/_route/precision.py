"""Keeping the router in full float32 on an accelerator, without touching torch's process-wide settings.

TF32 keeps 10 bits of each input's mantissa, so a last-bit difference between two turns of an image can grow into
another pick. A router's weights have only bfloat16's bits. So it is enough to pass each input in two parts.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

_TF32_BITS = -(1 << 13)


class FullPrecision(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in (F.conv2d, F.linear) or len(args) < 2 or args[0].dtype != torch.float32:
            return func(*args, **kwargs)
        values, weight, *options = args
        high = (values.view(torch.int32) & _TF32_BITS).view(torch.float32)
        unbiased = {key: option for key, option in kwargs.items() if key != "bias"}
        return func(high, weight, *options, **kwargs) + func(values - high, weight, None, *options[1:], **unbiased)
