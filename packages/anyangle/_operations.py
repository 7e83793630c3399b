"""Counting the arithmetic of a call."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import BaseTorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

_aten = torch.ops.aten
# torch 2.10 has a formula for fused attention on accelerators only.
_FORMULAS = {
    _aten._scaled_dot_product_flash_attention_for_cpu: flop_registry[_aten._scaled_dot_product_flash_attention],
    **flop_registry,
}


class _Counter(TorchDispatchMode):
    """torch's `FlopCounterMode` also follows the modules, and that fails where one is handed a learnt token."""

    operations = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        if (formula := _FORMULAS.get(func.overloadpacket)) is not None:
            output = func(*args, **kwargs)
            self.operations += formula(*args, **kwargs, out_val=output)
            return output
        with self:  # In inference mode, `linear` and its like arrive whole.
            output = func.decompose(*args, **kwargs)
        return func(*args, **kwargs) if output is NotImplemented else output


def count_operations(function: Callable[..., Any], *args: Any, **kwargs: Any) -> int:
    """The operations of one call in convolutions, matrix products and attention: two for each multiply-add."""
    # Under any function mode, torch's transformer layers leave their fused kernel, which has no formula.
    with torch.no_grad(), BaseTorchFunctionMode(), _Counter() as counter:
        function(*args, **kwargs)
    return counter.operations
