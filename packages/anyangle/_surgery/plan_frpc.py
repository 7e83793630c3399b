"""Which convolutions `FRPC` converts."""

import glob
import itertools
from collections.abc import Sequence

from torch import nn

from anyangle._conv.filters import FilterChoice
from anyangle._conv.functional import kernel_problem
from anyangle._conv.layer import FRPCConv2d, PoolsFilters, layer_shares, summarise
from anyangle._hosts import HOSTS, host_of
from anyangle._recipes import FRPC
from anyangle._structure import Modules, ancestors, is_in_head, is_within, qualified, select
from anyangle._surgery.plan import Edit, Plan

DEFAULT_LAYERS = 3


def plan_frpc(modules: Modules, recipe: FRPC, saved_layers: Sequence[str] = ()) -> Plan:
    """`saved_layers` stand in for the default ones."""
    if not (names := eligible_layers(modules, recipe, saved_layers)):
        raise ValueError(
            "FRPC found no eligible layer in the backbone. It needs a Conv2d with an odd square kernel of "
            "3×3 or more, and enough filters for the fractions. To convert a layer of the head, name it in layers."
        )
    choice = FilterChoice(recipe.rotate, recipe.flip, recipe.select, recipe.seed)
    edits = [Edit(name, PoolsFilters, choice) for name in names]
    for block in dict.fromkeys(above for name in names for above in ancestors(name)):
        edits += [Edit(block, guard, None) for host in HOSTS for guard in host.pooled_block_grafts(modules[block])]
    rows = [(name, summarise(layer_shares(modules[name], choice))) for name in names]
    return Plan(recipe, edits, rows, layers=tuple(names))


def eligible_layers(modules: Modules, recipe: FRPC, saved_layers: Sequence[str] = ()) -> list[str]:
    choice = FilterChoice(recipe.rotate, recipe.flip, recipe.select, recipe.seed)

    def problem(name: str) -> str | None:
        conv = modules[name]
        if not isinstance(conv, nn.Conv2d):
            return f"it is a {type(conv).__name__}, not a Conv2d"
        if isinstance(conv, FRPCConv2d):
            return "it pools its filters already"
        if nn.parameter.is_lazy(conv.weight):
            return "it is a lazy layer that has not run yet"
        if reason := kernel_problem(conv.kernel_size):
            return reason
        if not any(choice.first_kinds(conv.out_channels, conv.groups)):
            return f"these fractions of its {conv.out_channels} filters round to none"
        return None

    if patterns := recipe.layers or [glob.escape(name) for name in saved_layers]:
        return select(modules, patterns, problem, "FRPC")
    backbones = _backbones(modules)
    names = (
        name
        for name, module in reversed(modules.items())
        if isinstance(module, nn.Conv2d) and not is_in_head(name) and any(is_within(name, each) for each in backbones)
    )
    return list(itertools.islice((name for name in names if problem(name) is None), DEFAULT_LAYERS))[::-1]


def _backbones(modules: Modules) -> list[str]:
    """Of the detector or segmenter that the model is or holds. Without one, all that is not named like a head."""
    for name, module in modules.items():
        if parts := host_of(module).backbones(module):
            return [qualified(name, part) for part in parts]
    return [""]
