"""From a checkpoint's record to plans, with no guess and no run."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from anyangle._checks import listing
from anyangle._conv.layer import KINDS_KEY, FRPCConv2d, PoolsFilters, check_kinds
from anyangle._grafts import has_graft
from anyangle._recipes import FME, FRPC, Route, SDropout, kind_of
from anyangle._route.holder import ROUTER_PREFIX, load_router, router_tensors
from anyangle._structure import Modules, qualified
from anyangle._surgery.plan import Plans
from anyangle._surgery.plan_dropout import plan_dropout
from anyangle._surgery.plan_frpc import DEFAULT_LAYERS, plan_frpc
from anyangle._surgery.plan_views import plan_views
from anyangle._surgery.record import RECORD_KEY, Record
from anyangle._surgery.resolve import format_1_cover


def recorded_plans(modules: Modules, record: Record, state_dict: Mapping[str, Any], prefix: str = "") -> Plans:
    plans: Plans = {}
    for recipe in record.recipes:
        if isinstance(recipe, FME | Route):
            plan = plan_views(modules, recipe, record.cover or format_1_cover(modules, recipe))
        elif isinstance(recipe, FRPC):
            # Format 1 names its layers only through their keys. Fewer than the default may be a damaged file.
            keyed = [
                name
                for name, layer in modules.items()
                if prefix + qualified(name, KINDS_KEY) in state_dict and not isinstance(layer, FRPCConv2d)
            ]
            plan = plan_frpc(modules, recipe, record.pooled or (keyed if len(keyed) == DEFAULT_LAYERS else ()))
        elif isinstance(recipe, SDropout):
            plan = plan_dropout(modules, recipe, record.rates)
        plans[kind_of(recipe)] = replace(plan, asked=None if kind_of(recipe).__name__ in record.unnamed else recipe)
    return plans


def check_pooled_layers(modules: Modules, plans: Plans, state_dict: Mapping[str, Any], prefix: str = "") -> None:
    for name, part, choice in plans[FRPC].edits if FRPC in plans else ():
        if part is PoolsFilters:
            if (key := prefix + qualified(name, KINDS_KEY)) in state_dict:
                check_kinds(key, state_dict[key], modules[name], choice)
            elif prefix + qualified(name, "weight") in state_dict:
                raise RuntimeError(f"The checkpoint is converted, but lacks {key!r}, its choice of filters.")


def check_fit(modules: Modules, plans: Plans, state_dict: Mapping[str, Any]) -> None:
    """Find what a strict load would refuse, while nothing has changed yet."""
    model = modules[""]
    shapes = {
        key: getattr(value, "shape", None)
        for key, value in model.state_dict().items()
        if not key.startswith(ROUTER_PREFIX)
    }
    recipe = plans[Route].recipe if Route in plans else None
    if isinstance(recipe, Route) and recipe.by == "router" and (router := router_tensors(state_dict)):
        load_router(model, recipe, router)
        state_dict = {key: value for key, value in state_dict.items() if not key.startswith(ROUTER_PREFIX)}
    shapes.pop(RECORD_KEY, None)
    pooled = [modules[name] for name in plans[FRPC].layers] if FRPC in plans else []
    for name, module in model.named_modules(remove_duplicate=False):  # A shared layer has keys for each name.
        if has_graft(module, PoolsFilters):
            del shapes[qualified(name, KINDS_KEY)]
        if module in pooled:
            shapes[qualified(name, KINDS_KEY)] = (module.out_channels,)
    saved = {key: getattr(value, "shape", None) for key, value in state_dict.items() if key != RECORD_KEY}
    problems = {
        "Missing keys": [key for key in shapes if key not in saved and not key.endswith("num_batches_tracked")],
        "Unexpected keys": [key for key in saved if key not in shapes],
        "Keys of another shape": [key for key in saved if key in shapes and saved[key] != shapes[key]],
    }
    if found := [f"{problem}: {listing(keys)}." for problem, keys in problems.items() if keys]:
        raise RuntimeError(f"The checkpoint does not fit this {type(model).__name__}. {' '.join(found)}")
    check_pooled_layers(modules, plans, state_dict)
