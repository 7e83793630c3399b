"""Which dropouts `SDropout` splits, and at what rates."""

from collections.abc import Mapping

from torch import nn

from anyangle._checks import listing
from anyangle._dropout.layer import (
    MOST_SPLITS,
    SPATIAL_DIMS,
    SplitDropout,
    SplitsModule,
    check_rate,
)
from anyangle._grafts import Graft, host_class
from anyangle._hosts import HOSTS, host_of
from anyangle._recipes import SDropout
from anyangle._structure import Modules, is_in_head, is_within, owner_of, qualified, select, weight_layers
from anyangle._surgery.plan import Edit, Plan


class _Functional(nn.Module):
    """Stands for a head's call of a dropout function, so that `layers` can pick it like a module."""

    def __init__(self, mixin: type[Graft], p: float) -> None:
        super().__init__()
        self.mixin, self.p = mixin, p


def _with_functional_heads(modules: Modules) -> Modules:
    heads: Modules = {}
    for name, module in modules.items():
        for method, mixin, rate in filter(None, (host.functional_dropout(module) for host in HOSTS)):
            heads[qualified(name, method)] = _Functional(mixin, vars(module).get("_anyangle_host_rate", rate))
    return modules | heads


def _problem(module: nn.Module) -> str | None:
    if isinstance(module, _Functional):
        return None
    if isinstance(module, SplitDropout):
        return "it splits already"
    if not any(isinstance(module, kind) and host_class(module).forward is kind.forward for kind in SPATIAL_DIMS):
        return f"it is a {type(module).__name__}, not one of torch's Dropout, Dropout1d, Dropout2d or Dropout3d"
    return None


def _host_rate(module: nn.Module) -> float:
    return float(vars(module).get("_anyangle_host_rate", module.p))


def _head_dropouts(modules: Modules) -> list[str]:
    layers = weight_layers(modules)
    places = {name: place for place, name in enumerate(modules)}
    last_conv = max((places[name] for name in layers if isinstance(modules[name], nn.Conv2d)), default=-1)

    def drops_in_head(name: str) -> bool:
        if isinstance(modules[name], _Functional) or is_in_head(name):
            return True
        owner = owner_of(name, modules)
        if host_of(modules[owner]).names_its_heads or not (layers and is_within(layers[-1], owner)):
            return False
        # Attributes of the model itself are registered in any order, so go by their kind.
        is_attribute = "." not in name and not isinstance(modules[""], nn.Sequential)
        return places[name] > last_conv or (is_attribute and isinstance(modules[name], nn.Dropout))

    return [name for name, module in modules.items() if _problem(module) is None and drops_in_head(name)]


def head_can_split(modules: Modules) -> bool:
    modules = _with_functional_heads(modules)
    rates = [rate for name in _head_dropouts(modules) if (rate := _host_rate(modules[name]))]
    return 0 < len(rates) <= MOST_SPLITS and max(rates) < 1


def plan_dropout(modules: Modules, recipe: SDropout, saved_rates: Mapping[str, float]) -> Plan:
    """`saved_rates` stand in where the host has no rate of its own."""
    modules = _with_functional_heads(modules)
    if recipe.layers is not None:
        names = select(modules, recipe.layers, lambda name: _problem(modules[name]), "SDropout")
    elif not (names := _head_dropouts(modules)):
        others = [name for name, module in modules.items() if _problem(module) is None]
        raise ValueError(
            "SDropout found no dropout in the head. Add an nn.Dropout to it, or name one in layers. "
            f"The choices are: {listing(others)}."
        )

    rates = {name: recipe.p or _host_rate(modules[name]) or saved_rates.get(name, 0.0) for name in names}
    idle = [name for name, rate in rates.items() if rate == 0]
    if len(idle) == len(names) or set(idle) & set(recipe.layers or ()):
        raise ValueError(
            f"SDropout has nothing to split: the rate of {listing(idle)} is 0. "
            "Give p, as in SDropout(p=0.5), or build the model with a drop_rate."
        )
    rates = {name: rate for name, rate in rates.items() if rate != 0}
    for rate in rates.values():
        check_rate(rate)
    if len(rates) > MOST_SPLITS:
        raise ValueError(
            f"SDropout would split {len(rates)} layers, which is 2**{len(rates)} branches. The limit is "
            f"{MOST_SPLITS} layers: choose them in layers, from {listing(rates)}."
        )
    edits = [
        Edit(name.rpartition(".")[0], layer.mixin, rate)
        if isinstance(layer := modules[name], _Functional)
        else Edit(name, SplitsModule, rate)
        for name, rate in rates.items()
    ]
    return Plan(recipe, edits, [(name, f"p={rate:g}") for name, rate in rates.items()], rates=rates)
