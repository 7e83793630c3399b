"""What the names and the order of a model's modules suggest: where its backbone ends, and which give a map.

A format-1 checkpoint records no place, and opens at `suggested_place`. So that function's answers must not change.
"""

from typing import cast

from torch import nn

from anyangle._hosts import host_of, is_global_pool
from anyangle._hosts.base import WHOLE, Place
from anyangle._structure import (
    POOLS,
    Modules,
    ancestors,
    holds,
    is_container,
    is_flattened_map,
    is_in_head,
    is_plain_sequential,
    is_within,
    outermost,
    owner_of,
    sees_direction,
    weight_layers,
)


def final_pool(modules: Modules) -> str | None:
    """The global pool that ends the backbone, as opposed to those in squeeze-and-excitation gates."""
    layers = weight_layers(modules)
    for name in reversed(outermost(name for name, module in modules.items() if is_global_pool(module))):
        # A module that only combines pools, such as the mean beside the maximum, is one pool.
        while (owner := owner_of(name, modules)) and not holds(modules[owner], nn.Conv2d, nn.Linear):
            name = owner
        if layers and (is_within(layers[0], owner) or is_within(layers[-1], owner)):
            return name
    return None


def _after(name: str, modules: Modules) -> list[str]:
    names = list(modules)
    return [later for later in names[names.index(name) :] if not is_within(later, name)]


def is_chain(module: nn.Module) -> bool:
    return host_of(module).is_chain(module)


def map_problems(modules: Modules) -> dict[str, str]:
    """Why a module gives no spatial map, for those where that shows without running the model."""
    problems = {}
    pool = final_pool(modules)
    if pool is not None and is_chain(modules[""]):
        problems = dict.fromkeys(_after(pool, modules), f"it comes after the global pool {pool!r}")
    if pool is not None:
        problems |= dict.fromkeys((pool, *ancestors(pool)), "it pools the map away")
    is_flat: dict[str, bool] = {}  # For each Sequential, as far as we have come.
    for name, module in modules.items():
        parent = name.rpartition(".")[0]
        # Elsewhere, a module of Linear layers may be a gate that returns a map.
        is_dense = (is_container(module) or is_in_head(name)) and holds(module, nn.Linear)
        flattens = isinstance(module, nn.Flatten | nn.Linear) or (is_dense and not holds(module, nn.Conv2d))
        if flattens or is_global_pool(module) or is_flat.get(parent):
            problems.setdefault(name, f"it is a {type(module).__name__} that gives vectors")
        if name and is_plain_sequential(modules[parent]) and isinstance(module, nn.Flatten | nn.Linear):
            # In a block, a Linear may work on a channels-last map, which a later permute brings back.
            is_flat[parent] = isinstance(module, nn.Flatten) or not holds(modules[parent], nn.Conv2d)
    return {name: f"{reason}, so it has no spatial map" for name, reason in problems.items()}


def stages(modules: Modules) -> list[str]:
    """The candidates for `through`: the model's children that give maps, and the children of containers."""
    problems = map_problems(modules)
    return [
        name
        for name in modules
        if name
        and name not in problems
        and all(above in problems or is_container(modules[above]) for above in ancestors(name) if above)
        and name.count(".") <= 1 + sum(above in problems for above in ancestors(name) if above)
    ]


def suggested_place(modules: Modules) -> Place | None:
    """Where an ensemble would have to end, if the model is what it seems."""
    model = modules[""]
    host = host_of(model)
    if place := host.end(modules):
        return place
    has_parts = host.methods(model) is not None
    is_convolutional = not has_parts and holds(model, nn.Conv2d) and not holds(model, nn.Linear)
    # A pool inside a convolutional head, as in segmentation, only gives context to the maps beside it.
    if (pool := final_pool(modules)) is not None and not (is_convolutional and owner_of(pool, modules)):
        is_last = not (is_chain(model) and any(sees_direction(modules[later]) for later in _after(pool, modules)))
        if is_last:
            return Place("before", pool)
    if is_convolutional:
        return WHOLE
    return host.end_without_pool(modules) or (None if has_parts else _end_by_dense_head(modules))


def _end_by_dense_head(modules: Modules) -> Place | None:
    layers = weight_layers(modules)
    convs = [name for name in layers if isinstance(modules[name], nn.Conv2d)]
    head = layers[layers.index(convs[-1]) + 1 :] if convs else []
    if head and not is_within(head[-1], body := convs[-1].partition(".")[0]):
        head = [name for name in head if not is_within(name, body)]  # Those are gates.
    if head and not holds(modules[""], nn.MultiheadAttention):
        widths = [cast(nn.Linear, modules[name]).in_features for name in head]
        channels, parent = _last_width(modules), modules[head[0].rpartition(".")[0]]
        remainder, flattens = widths[0] % channels, is_plain_sequential(parent) and holds(parent, nn.Flatten)
        if is_flattened_map(widths[0], channels) or (flattens and not remainder):
            # This head sees directions until its first layer has run. Parallel heads each have a first layer.
            return WHOLE if widths[0] in widths[1:] else Place("after", _with_activation(head[0], modules))
        # It pools with a function. One child that holds every convolution is then the backbone.
        child, *others = {name.partition(".")[0] for name in convs}
        if not remainder and not others and modules[child]._modules and _is_plain_head(child, modules):
            return Place("after", child)
    return None


def _is_plain_head(backbone: str, modules: Modules) -> bool:
    """Whether all else is torch's own layers for vectors, as against attention or recurrence over the cells."""
    others = [module for name, module in modules.items() if name and not is_within(name, backbone)]
    return (
        not list(modules[""].parameters(recurse=False))
        and any(isinstance(module, nn.Linear) for module in others)
        and all(type(module).__module__.startswith("torch.nn.") for module in others)
        and not any(isinstance(module, (nn.RNNBase, nn.Conv1d, nn.Embedding, *POOLS)) for module in others)
    )


def _last_width(modules: Modules) -> int:
    # In a DenseNet the last convolution only adds channels, and the norm after it has them all.
    last = next(layer for layer in reversed(modules.values()) if isinstance(layer, nn.Conv2d | nn.BatchNorm2d))
    return last.out_channels if isinstance(last, nn.Conv2d) else last.num_features


def _with_activation(name: str, modules: Modules) -> str:
    parent = name.rpartition(".")[0]
    following = next(iter(_after(name, modules)), name)
    is_next = is_plain_sequential(modules[parent]) and following.rpartition(".")[0] == parent
    return following if is_next and type(modules[following]).__module__ == nn.ReLU.__module__ else name
