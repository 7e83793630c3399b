"""Running a host's own forward code with some of its calls rerouted.

A stand-in is a shallow copy of a module, made for one call. It shares the module's weights, and the model
itself never changes, so threads and exceptions cannot disturb one another.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from anyangle._grafts import ENTRIES
from anyangle._hosts import CHECKPOINTING_FLAGS
from anyangle._structure import HOOKS, is_container, is_in_head, is_within, qualified


class Step(NamedTuple):
    """A module that the code on the way to the targets calls."""

    name: str
    module: nn.Module
    is_checkpointed: bool

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_checkpointed and torch.is_grad_enabled() and not is_in_head(self.name):
            return _checkpointed(self.module, *args, **kwargs)
        return self.module(*args, **kwargs)


def _checkpointed(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if type(module) is nn.Sequential and any(block._modules for block in module):
        (value,) = args
        for block in module:
            value = _checkpointed(block, value)
        return value
    # Single layers gain nothing, and some work in place.
    is_block = bool(module._modules) and not module._parameters
    return checkpoint(module, *args, use_reentrant=False, **kwargs) if is_block else module(*args, **kwargs)


def _copy(module: nn.Module, changes: dict[str, Any]) -> nn.Module:
    twin = object.__new__(type(module))
    # `Module.compile` and mixed-precision wrappers leave calls here that are bound to the original.
    own = {name: value for name, value in module.__dict__.items() if name != "forward"}
    twin.__dict__.update(own | changes | {"_compiled_call_impl": None})
    return twin


def call_plain(model: nn.Module, method: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call a method of the plain host, so that the other methods that it calls are plain too."""
    twin = _copy(model, {ENTRIES: {}})
    before = dict(twin.__dict__)
    output = getattr(twin, method)(*args, **kwargs)
    _keep_attributes(model, twin, before)
    return output


def without_entries(module: nn.Module, names: Collection[str], name: str = "") -> nn.Module:
    """A stand-in in which these modules, and the module itself, run their host's own methods."""
    children = {
        key: without_entries(child, names, qualified(name, key))
        if child is not None and any(is_within(each, qualified(name, key)) for each in names)
        else child
        for key, child in module._modules.items()
    }
    twin = _copy(module, {"_modules": children} | ({ENTRIES: {}} if name in ("", *names) else {}))
    vars(twin).update(_relisted(module, children))  # type: ignore[arg-type]
    return twin


def _keep_attributes(module: nn.Module, twin: nn.Module, before: dict[str, Any]) -> None:
    """Keep what the host's code stored on itself."""
    if not torch.compiler.is_compiling():
        module.__dict__.update({k: v for k, v in twin.__dict__.items() if k not in before or before[k] is not v})


def _relisted(module: nn.Module, stand_ins: dict[str, nn.Module]) -> dict[str, Any]:
    """Hosts also keep their children in plain lists, and run those."""
    twins = {child: stand_ins[key] for key, child in module._modules.items()}
    return {
        attribute: type(value)([twins.get(item, item) for item in value])
        for attribute, value in module.__dict__.items()
        if type(value) in (list, tuple) and value and all(isinstance(item, nn.Module) for item in value)
    }


def call_rerouted(
    model: nn.Module,
    method: str,
    path: Collection[str],
    on_step: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Call a method of the plain host, with `on_step(step, *args, **kwargs)` in place of each step.

    Args:
        path: The modules whose own code runs, which are the targets' ancestors. Their other children are
            the steps, and so are the children of those that are containers, since hosts walk containers.
    """
    copies: list[tuple[nn.Module, nn.Module, dict[str, Any]]] = []

    def stand_in(name: str, module: nn.Module, is_checkpointed: bool) -> nn.Module:
        changes: dict[str, Any] = {}
        if name not in path:
            changes["forward"] = functools.partial(on_step, Step(name, module, is_checkpointed))
            changes.update({hooks: OrderedDict() for hooks in HOOKS})  # The module itself fires them.
        elif flags := [flag for flag in CHECKPOINTING_FLAGS if getattr(module, flag, False)]:
            # The host would recompute through the stand-ins, long after this call. The steps do it instead.
            changes[flags[0]], is_checkpointed = False, True
        if not name:
            changes[ENTRIES] = {}
        if name in path or is_container(module):
            changes["_modules"] = {
                key: None if child is None else stand_in(qualified(name, key), child, is_checkpointed)
                for key, child in module._modules.items()
            }
            if name in path:
                changes |= _relisted(module, changes["_modules"])
        twin = _copy(module, changes)
        if name in path and not torch.compiler.is_compiling():
            copies.append((module, twin, dict(twin.__dict__)))
        return twin

    output = getattr(stand_in("", model, False), method)(*args, **kwargs)
    for each in copies:
        _keep_attributes(*each)
    return output
