"""The one mechanism of surgery: give a module a subclass of its own class, with a mixin in front.

Rebuilding a layer would lose its subclass, and wrapping it would rename its keys.
"""

import functools
from typing import Any

from torch import nn


class Graft(nn.Module):
    """The base of mixins. A module may carry several, so `attach` and `detach` are called on the class."""

    @staticmethod
    def attach(module: Any, settings: Any) -> None:
        """Store what the mixin needs on the module. It must not fail: planning has checked everything."""

    @staticmethod
    def detach(module: Any) -> None:
        """Undo `attach`."""


def host_class(module: nn.Module) -> Any:
    """The module's class without its grafts."""
    return vars(type(module)).get("_anyangle_host", type(module))


def _mixins(module: nn.Module) -> frozenset[type[Graft]]:
    return vars(type(module)).get("_anyangle_mixins", frozenset())


def has_graft(module: nn.Module, mixin: type[Graft]) -> bool:
    return mixin in _mixins(module)


def graft(module: nn.Module, mixin: type[Graft], settings: Any) -> None:
    module.__class__ = _grafted_class(host_class(module), _mixins(module) | {mixin})
    mixin.attach(module, settings)


def ungraft(module: nn.Module, mixin: type[Graft]) -> None:
    mixin.detach(module)
    module.__class__ = _grafted_class(host_class(module), _mixins(module) - {mixin})


def _blank(host: Any, mixins: frozenset[type[Graft]]) -> nn.Module:
    return object.__new__(_grafted_class(host, mixins))


@functools.cache
def _grafted_class(host: Any, mixins: frozenset[type[Graft]]) -> type[nn.Module]:
    if not mixins:
        return host

    def initialise(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        # Hosts build new modules from `type(self)`, as when a Sequential is sliced. Those have no settings.
        self.__class__ = host
        host.__init__(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (host, mixins), self.__getstate__()

    namespace = {
        "__init__": initialise,
        "__reduce_ex__": reduce,
        "__module__": host.__module__,
        "_anyangle_host": host,
        "_anyangle_mixins": mixins,
    }
    return type(host.__name__, (*sorted(mixins, key=lambda mixin: mixin.__name__), host), namespace)
