"""A plain copy of a model, which can run without touching the model itself.

`copy.deepcopy` would not do. It leaves a closure pointing at the original, fails on a stored activation, and
copies whatever else the model holds, such as its trainer.
"""

import copy
import functools
import types
from collections import OrderedDict, defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from anyangle._grafts import ungraft_conversions
from anyangle._hosts import is_hosts_code
from anyangle._structure import HOOKS

_NOT_COPIED = ("_anyangle_router", "_anyangle_calibration", "_compiled_call_impl")


def plain_copy[Model: nn.Module](model: Model) -> Model:
    """In eval mode and in float32, without recipes, and without hooks that only look on."""
    twin = _Copier(model).copy(model)
    for module in twin.modules():
        ungraft_conversions(module)
        module.training = False
    return twin


class _Copier:
    """Copies modules, tensors, containers and what refers to those. Every other object is shared."""

    def __init__(self, model: nn.Module) -> None:
        self.copies: dict[int, Any] = {}
        modules = list(model.modules())
        held = [value for module in modules for value in vars(module).values()]
        self.own = {id(each) for each in (*modules, *held) if not isinstance(each, str | int | float | tuple | None)}
        self.hooks = {id(vars(module)[name]) for module in modules for name in HOOKS}

    def copy(self, value: Any) -> Any:
        if id(value) not in self.copies:
            self.copies[id(value)] = value, self._copied(value)  # Holding the value keeps its id its own.
        return self.copies[id(value)][1]

    def _begun(self, value: Any, twin: Any) -> Any:
        """Known before it is filled, since its parts may refer back to it."""
        self.copies[id(value)] = value, twin
        return twin

    def _copied(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, Tensor):
            return _copied_tensor(value)
        if isinstance(value, nn.Module):
            twin = self._begun(value, object.__new__(kind))
            vars(twin).update({key: None if key in _NOT_COPIED else self.copy(v) for key, v in vars(value).items()})
        elif kind in (dict, OrderedDict, defaultdict):
            twin = self._begun(value, copy.copy(value))
            twin.clear()
            kept = {key: v for key, v in value.items() if id(value) not in self.hooks or self._is_models_hook(v)}
            twin.update({self.copy(key): self.copy(part) for key, part in kept.items()})
        elif kind is list:
            twin = self._begun(value, [])
            twin += map(self.copy, value)
        elif kind in (tuple, set):
            twin = kind(map(self.copy, value))
        elif kind is types.MethodType:
            twin = types.MethodType(value.__func__, self.copy(value.__self__))
        elif kind is functools.partial:
            twin = functools.partial(self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords))
        elif kind is types.FunctionType and self._takes_part(value) and value.__closure__:
            cells = tuple(types.CellType() for _ in value.__closure__)
            twin = types.FunctionType(value.__code__, value.__globals__, value.__name__, value.__defaults__, cells)
            self._begun(value, twin).__kwdefaults__ = value.__kwdefaults__
            for cell, held in zip(cells, _captured(value), strict=True):
                cell.cell_contents = self.copy(held)
        elif kind is RemovableHandle:  # A lazy layer removes its own hook.
            twin = object.__new__(RemovableHandle)
            twin.__setstate__(self.copy(value.__getstate__()))
        else:
            twin = value
        return twin

    def _is_models_hook(self, hook: Any) -> bool:
        """A weight norm is a hook of torch's own, and hosts collect their outputs with hooks."""
        return is_hosts_code(getattr(hook, "__module__", None) or "") or self._takes_part(hook)

    def _takes_part(self, function: Any, depth: int = 3) -> bool:
        """Whether it refers to something that the model holds."""
        if id(function) in self.own:
            return True
        return depth > 0 and any(self._takes_part(each, depth - 1) for each in _captured(function))


def _captured(function: Any) -> list[Any]:
    if isinstance(function, functools.partial):
        return [function.func, *function.args, *function.keywords.values()]
    if isinstance(function, types.MethodType):
        return [function.__self__]
    cells = function.__closure__ or () if isinstance(function, types.FunctionType) else ()
    return [None if cell == types.CellType() else cell.cell_contents for cell in cells]


def _copied_tensor(tensor: Tensor) -> Tensor:
    if nn.parameter.is_lazy(tensor):
        return type(tensor)(device=tensor.device, dtype=torch.float32 if tensor.is_floating_point() else tensor.dtype)  # type: ignore[call-arg]
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    # The meta device holds no values. These suit a variance as well as an index.
    values = (
        torch.full(tensor.shape, int(tensor.is_floating_point()), dtype=dtype, device="cpu")
        if tensor.is_meta
        else tensor.detach().to(dtype, copy=True)
    )
    return nn.Parameter(values, requires_grad=False) if isinstance(tensor, nn.Parameter) else values
