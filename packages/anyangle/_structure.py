"""Reading the structure of any model: its names, its containers, and the modules that a user picks."""

import functools
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase

from torch import nn

from anyangle._checks import listing, suggestion
from anyangle._grafts import host_class
from anyangle._tensors import pair

Modules = dict[str, nn.Module]
"""Modules by name, in the order of their registration."""

_HEAD_NAMES = (
    *("head", "heads", "*_head", "*_heads", "head_drop", "pre_logits", "classifier", "*_classifier", "fc"),
    *("aux[0-9]", "AuxLogits", "*fpn*", "neck", "rpn", "proposal_generator", "decoder", "extra"),
)
"""A module inside one of these is, by custom, no part of the backbone."""

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

POOLS = (nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveMaxPool2d, nn.AdaptiveAvgPool2d)


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def is_a(module: nn.Module, patterns: tuple[str, ...]) -> bool:
    """Whether the module's class, or a base of it, has one of these qualified names."""
    return _derives_from(type(module), patterns)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=4096)
def _derives_from(kind: type, patterns: tuple[str, ...]) -> bool:
    return any(matches(f"{base.__module__}.{base.__name__}", patterns) for base in kind.__mro__)


def is_in_head(name: str) -> bool:
    return any(matches(part, _HEAD_NAMES) and part != "conv_head" for part in name.split("."))


def qualified(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent and child else parent or child


def is_within(name: str, ancestor: str) -> bool:
    return ancestor in ("", name) or name.startswith(ancestor + ".")


def ancestors(name: str) -> Iterator[str]:
    """From the parent up to the model itself, which is named ''."""
    while name:
        name = name.rpartition(".")[0]
        yield name


def outermost(names: Iterable[str]) -> list[str]:
    chosen = dict.fromkeys(names)
    return [name for name in chosen if not any(ancestor in chosen for ancestor in ancestors(name))]


def modules_within(modules: Modules, name: str) -> Modules:
    """Named as that module itself names them."""
    return {key.removeprefix(name).removeprefix("."): module for key, module in modules.items() if is_within(key, name)}


def holds(module: nn.Module, *kinds: type[nn.Module]) -> bool:
    return any(isinstance(inner, kinds) for inner in module.modules())


def owner_of(name: str, modules: Modules) -> str:
    """The module whose own code calls this one."""
    return next((above for above in ancestors(name) if not is_container(modules[above])), "")


def weight_layers(modules: Modules) -> list[str]:
    return [name for name, module in modules.items() if isinstance(module, nn.Conv2d | nn.Linear)]


def calls(module: nn.Module, method: str, name: str) -> bool:
    """Whether the code of one of the host's methods mentions a name."""
    code = getattr(getattr(host_class(module), method, None), "__code__", None)
    return code is not None and name in code.co_names


def is_plain_sequential(module: nn.Module) -> bool:
    return isinstance(module, nn.Sequential) and host_class(module).forward is nn.Sequential.forward


def is_callable(module: nn.Module) -> bool:
    return host_class(module).forward is not nn.Module.forward


def is_container(module: nn.Module) -> bool:
    """Whether it only holds its children, with no code of its own between them."""
    return is_plain_sequential(module) or not is_callable(module)


def pools_to_one_cell(module: nn.Module) -> bool:
    is_adaptive = isinstance(module, nn.AdaptiveAvgPool2d | nn.AdaptiveMaxPool2d)
    return is_adaptive and module.output_size is not None and pair(module.output_size) == (1, 1)  # type: ignore[arg-type]


def sees_direction(layer: nn.Module) -> bool:
    """Whether a layer can tell which way a map is turned."""
    if isinstance(layer, nn.Conv2d):
        return max(*layer.kernel_size, *layer.stride) > 1
    return isinstance(layer, POOLS) and not pools_to_one_cell(layer)


def is_flattened_map(features: int, channels: int) -> bool:
    """Two or three times the channels are pools side by side."""
    return features % channels == 0 and features >= 4 * channels


def select(modules: Modules, patterns: Iterable[str], problem: Callable[[str], str | None], purpose: str) -> list[str]:
    """The names that patterns pick. A pattern passes over ineligible modules; a name must be eligible.

    Args:
        problem: Says why a module is not eligible, or gives None.
        purpose: What they are for, as the error's subject.
    """

    def eligible() -> list[str]:
        return [name for name in modules if name and problem(name) is None]

    chosen: set[str] = set()
    for pattern in patterns:
        if pattern in modules and (reason := problem(pattern)):
            inside = [name for name in eligible() if is_within(name, pattern)]
            hint = f" For the eligible layers inside it, write '{pattern}.*'." if inside else ""
            raise ValueError(
                f"{purpose} cannot use {pattern!r}: {reason}.{hint} The choices are: {listing(eligible())}."
            )
        found = [name for name in modules if fnmatchcase(name, pattern) and (name or not pattern)]
        if not (usable := [name for name in found if problem(name) is None]):
            what = "no eligible layer" if found else "no module"
            raise ValueError(f"{purpose}: {pattern!r} matches {what}. {suggestion(pattern, eligible())}")
        chosen.update(usable)
    return [name for name in modules if name in chosen]
