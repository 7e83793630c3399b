"""Which convolutions `FRPC` converts."""

from torch import nn

from anyangle import _hosts
from anyangle._conv.filters import FilterChoice
from anyangle._conv.functional import kernel_problem
from anyangle._conv.layer import FRPCConv2d, PoolsFilters, layer_shares, summarise
from anyangle._recipes import FRPC
from anyangle._surgery.fusing import GUARDS
from anyangle._surgery.plan import Edit, Plan
from anyangle._surgery.structure import Modules, ancestors, select

DEFAULT_LAYERS = 3


def plan_frpc(modules: Modules, recipe: FRPC) -> Plan:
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

    if recipe.layers is not None:
        names = select(modules, recipe.layers, problem, "FRPC")
    else:
        names = []
        for name, module in reversed(modules.items()):
            if isinstance(module, nn.Conv2d) and not _hosts.is_in_head(name) and problem(name) is None:
                names.insert(0, name)
            if len(names) == DEFAULT_LAYERS:
                break
    if not names:
        raise ValueError(
            "FRPC found no eligible layer in the backbone. It needs a Conv2d with an odd square kernel of "
            "3×3 or more, and enough filters for the fractions. To convert a layer of the head, name it in layers."
        )
    rows = [(name, summarise(layer_shares(modules[name], choice))) for name in names]
    blocks = dict.fromkeys(above for name in names for above in ancestors(name))
    guards = [
        Edit(block, mixin, None)
        for block in blocks
        for method, mixin in GUARDS.items()
        if hasattr(modules[block], method)
    ]
    return Plan(recipe, [Edit(name, PoolsFilters, choice) for name in names] + guards, rows)
