"""Following the tensors of one call from module to module."""

import contextlib
import functools
from typing import Any, Self

from torch import Tensor, nn

from anyangle._hosts import is_global_pool


class Flow(contextlib.ExitStack):
    """It notes the calls within its context.

    Attributes:
        first_calls: The arguments, keywords and outputs of each module, in the order in which they returned.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.has_tiny_maps = model, False
        self.first_calls: dict[str, tuple[Any, Any, Any]] = {}
        self._read: dict[int, Any] = {}

    def __enter__(self) -> Self:
        for name, module in self.model.named_modules():
            self.enter_context(module.register_forward_hook(functools.partial(self._note, name), with_kwargs=True))
        return self

    def _note(self, name: str, module: nn.Module, args: Any, kwargs: Any, outputs: Any) -> None:
        self.first_calls.setdefault(name, (args, kwargs, outputs))
        if module._parameters or is_global_pool(module):
            self._read |= {id(value): value for value in args}
        if isinstance(module, nn.Conv2d) and min(module.stride) > 1:
            self.has_tiny_maps |= min(outputs.shape[-2:]) < 2

    def is_read(self, tensor: Tensor) -> bool:
        """Whether a layer went on from it, which makes it a feature."""
        return id(tensor) in self._read

    def comes_before(self, tensor: Tensor, name: str) -> bool:
        """Whether another module had given it by the time that this one first returned."""
        names = list(self.first_calls)
        return name in names and any(self.first_calls[other][2] is tensor for other in names[: names.index(name)])
