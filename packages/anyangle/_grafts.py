"""The one mechanism of surgery: give a module a subclass of its own class, with our code in front.

Rebuilding a layer would lose its subclass, and wrapping it would rename its keys.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn
from torch.nn.utils import parametrize

ENTRIES = "_anyangle_entries"


class Graft(nn.Module):
    """The base of mixins. A module may carry several, so `attach` and `detach` are called on the class."""

    @staticmethod
    def attach(module: Any, settings: Any) -> None:
        """Store what the mixin needs on the module. It must not fail: planning has checked everything."""

    @staticmethod
    def detach(module: Any) -> None:
        """Undo `attach`."""


class Call(NamedTuple):
    """A call of a method that an entry has taken over."""

    model: nn.Module
    method: str
    host_method: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


type Entry = Callable[[Call], Any]
type Part = type[Graft] | str
"""A mixin, or the name of a method. The settings of the latter are the entry that its calls go to."""


def _own_class(module: nn.Module) -> Any:
    """A parametrisation puts a class of its own in front, and takes it away again, so ours go beneath."""
    return type(module).__bases__[0] if parametrize.is_parametrized(module) else type(module)


def host_class(module: nn.Module) -> Any:
    """The module's class without its grafts."""
    return vars(own := _own_class(module)).get("_anyangle_host", own)


def _parts(module: nn.Module) -> frozenset[Part]:
    return vars(_own_class(module)).get("_anyangle_parts", frozenset())


def has_graft(module: nn.Module, part: Part) -> bool:
    return part in _parts(module)


def graft(module: nn.Module, part: Part, settings: Any) -> None:
    """Add a mixin or an entry to a module, in place. Its keys, its `isinstance` and its copies stay as they are."""
    if isinstance(part, str):
        setattr(module, ENTRIES, vars(module).get(ENTRIES, {}) | {part: settings})
    _set_parts(module, _parts(module) | {part})
    if not isinstance(part, str):
        part.attach(module, settings)


def ungraft(module: nn.Module, part: Part) -> None:
    if not isinstance(part, str):
        part.detach(module)
    _set_parts(module, _parts(module) - {part})
    if isinstance(part, str) and (others := {k: v for k, v in vars(module).pop(ENTRIES, {}).items() if k != part}):
        setattr(module, ENTRIES, others)


def ungraft_conversions(module: nn.Module) -> None:
    """An integration's own mixins stay: they are part of the host."""
    for part in _parts(module):
        if isinstance(part, str) or part.__module__.startswith("anyangle."):
            ungraft(module, part)


def _set_parts(module: nn.Module, parts: frozenset[Part]) -> None:
    new = _grafted_class(host_class(module), parts)
    if parametrize.is_parametrized(module):
        new = type(type(module).__name__, (new,), dict(vars(type(module))))
    module.__class__ = new


def _blank(host: Any, parts: frozenset[Part]) -> nn.Module:
    return object.__new__(_grafted_class(host, parts))


def _taking_over(base: Any, name: str) -> Callable[..., Any]:
    function = getattr(base, name)

    @functools.wraps(function)  # Trainers read the signature.
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if (entry := getattr(self, ENTRIES, {}).get(name)) is None:
            return function(self, *args, **kwargs)
        return entry(Call(self, name, functools.partial(function, self), args, kwargs))

    return method


@functools.cache
def _grafted_class(host: Any, parts: frozenset[Part]) -> type[nn.Module]:
    if not parts:
        return host

    @functools.wraps(host.__init__)
    def initialise(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        # Hosts build new modules from `type(self)`, as when a Sequential is sliced. Those have no settings.
        self.__class__ = host
        host.__init__(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (host, parts), self.__getstate__()

    mixins = sorted((part for part in parts if not isinstance(part, str)), key=lambda mixin: mixin.__name__)
    namespace = {"__module__": host.__module__, "__qualname__": host.__qualname__}
    namespace |= {"__init__": initialise, "__reduce_ex__": reduce, "_anyangle_host": host, "_anyangle_parts": parts}
    grafted: Any = type(host.__name__, (*mixins, host), namespace)
    for name in parts:
        if isinstance(name, str):
            setattr(grafted, name, _taking_over(grafted, name))
    return grafted
