"""Where a model's backbone ends, and which of its modules give a spatial map."""

from typing import NamedTuple, cast

from torch import nn

from anyangle import _hosts
from anyangle._checks import listing
from anyangle._grafts import host_class
from anyangle._surgery.structure import (
    Modules,
    ancestors,
    calls,
    final_pool,
    holds,
    is_container,
    is_global_pool,
    is_plain_sequential,
    is_within,
    owner_of,
    weight_layers,
)

_POOLS = (nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveMaxPool2d, nn.AdaptiveAvgPool2d)


class End(NamedTuple):
    name: str
    is_before: bool = False


FEATURES = End("", is_before=True)
"""Between a timm model's `forward_features` and its `forward_head`."""


def is_timm_classifier(model: nn.Module) -> bool:
    """Whether `forward` is `forward_features` and then `forward_head`."""
    return _hosts.is_a(model, _hosts.TIMM) and all(
        calls(model, "forward", method) for method in ("forward_features", "forward_head")
    )


def bottom_up_networks(modules: Modules) -> list[str]:
    """Detectron2's backbones that hold no other, as an FPN does."""
    names = [name for name, module in modules.items() if _hosts.is_a(module, _hosts.DETECTION_BACKBONES)]
    return [name for name in names if not any(other != name and is_within(other, name) for other in names)]


def _after(name: str, modules: Modules) -> list[str]:
    names = list(modules)
    return [later for later in names[names.index(name) :] if not is_within(later, name)]


def is_registered_in_order(model: nn.Module) -> bool:
    """Whether the model's steps run as one chain, in the order of their registration."""
    if is_plain_sequential(model) or is_timm_classifier(model):
        return True
    # A user's subclass may bring a forward of its own.
    return _hosts.matches(host_class(model).forward.__module__, _hosts.TORCHVISION)


def map_problems(modules: Modules) -> dict[str, str]:
    """Why a module gives no spatial map, for those where that shows without running the model."""
    problems = {}
    pool = final_pool(modules)
    if pool is not None and is_registered_in_order(modules[""]):
        problems = dict.fromkeys(_after(pool, modules), f"it comes after the global pool {pool!r}")
    if pool is not None:
        problems |= dict.fromkeys((pool, *ancestors(pool)), "it pools the map away")
    is_flat: dict[str, bool] = {}  # For each Sequential, as far as we have come.
    for name, module in modules.items():
        parent = name.rpartition(".")[0]
        # Elsewhere, a module of Linear layers may be a gate that returns a map.
        is_dense = (is_container(module) or _hosts.is_in_head(name)) and holds(module, nn.Linear)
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


def sees_direction(layer: nn.Module) -> bool:
    """Whether a layer can tell which way a map is turned."""
    if isinstance(layer, nn.Conv2d):
        return max(*layer.kernel_size, *layer.stride) > 1
    return isinstance(layer, _POOLS) and not is_global_pool(layer)


def has_direction_after(name: str, modules: Modules) -> bool:
    return any(sees_direction(modules[later]) for later in _after(name, modules))


def backbone_end(modules: Modules) -> End | None:
    """Where an ensemble must end for the model to be invariant. None means at the model's output."""
    model = modules[""]
    for host, name in _hosts.ENSEMBLE_ENDS.items():
        if _hosts.is_a(model, [host]) and name in modules:
            return End(name)
    if _hosts.is_a(model, _hosts.FEATURE_EXTRACTORS + _hosts.DETECTION_BACKBONES):
        return None
    is_timm = _hosts.is_a(model, _hosts.TIMM)
    if is_timm and _hosts.matches(
        getattr(getattr(host_class(model), "forward_head", None), "__module__", ""), _hosts.TIMM
    ):
        if _hosts.is_a(model, _hosts.WITHOUT_GRID) or not is_timm_classifier(model):
            return None
        return _directed_head(model) or FEATURES
    is_convolutional = not is_timm and holds(model, nn.Conv2d) and not holds(model, nn.Linear)
    pool = final_pool(modules)
    # A pool inside a convolutional head, as in segmentation, only gives context to the maps beside it.
    is_context = pool is not None and is_convolutional and owner_of(pool, modules) != ""
    if (
        pool is not None
        and not is_context
        and not (is_registered_in_order(model) and has_direction_after(pool, modules))
    ):
        return End(pool, is_before=True)
    if is_convolutional or _hosts.is_a(model, _hosts.SEGMENTERS):
        return None

    layers = weight_layers(modules)
    convs = [name for name in layers if isinstance(modules[name], nn.Conv2d)]
    if _hosts.is_a(model, _hosts.HUGGING_FACE) and len(convs) > 1:
        # A classifier may compute its loss, which must see the merged features.
        is_classifier = type(model).__name__.endswith("ForImageClassification")
        return End(str(model.base_model_prefix)) if is_classifier else None
    head = layers[layers.index(convs[-1]) + 1 :] if convs else []
    if head and not is_within(head[-1], body := convs[-1].partition(".")[0]):
        head = [name for name in head if not is_within(name, body)]  # Those are gates.
    if head and not is_timm and not holds(model, nn.MultiheadAttention):
        widths = [cast(nn.Linear, modules[name]).in_features for name in head]
        channels, parent = _last_width(modules), modules[head[0].rpartition(".")[0]]
        remainder, flattens = widths[0] % channels, is_plain_sequential(parent) and holds(parent, nn.Flatten)
        if _is_flattened_map(widths[0], channels) or (flattens and not remainder):
            # This head sees directions until its first layer has run. Parallel heads each have a first layer.
            return None if widths[0] in widths[1:] else End(_with_activation(head[0], modules))
        # It pools with a function. One child that holds every convolution is then the backbone.
        child, *others = {name.partition(".")[0] for name in convs}
        if not remainder and not others and modules[child]._modules and _is_plain_head(child, modules):
            return End(child)
    raise ValueError(
        f"Cannot tell where the backbone of this {type(model).__name__} ends: it has no global pooling module. "
        "Name the last module that gives a spatial map, as in FME(through=...). "
        f"The candidates are: {listing(stages(modules))}."
    )


def _directed_head(model: nn.Module) -> End | None:
    """The part of a timm model's head that can tell how the features are turned, if any can."""
    parts = {
        name: part for name, part in model.named_children() if calls(model, "forward_head", name) or name == "attn_pool"
    }
    layers = [(name, layer) for name, part in parts.items() for layer in part.modules()]
    pooling = getattr(model, "global_pool", None)
    pools = (isinstance(pooling, str) and pooling) or any(
        getattr(layer, "pool_type", is_global_pool(layer)) for _, layer in layers
    )
    for name, layer in layers:
        if sees_direction(layer) or getattr(layer, "pos_embed", None) is not None:
            return End(name)
        if isinstance(layer, nn.Linear) and not pools:
            return End(name) if _is_flattened_map(layer.in_features, cast(int, model.num_features)) else None
    return None


def _is_flattened_map(features: int, channels: int) -> bool:
    """Two or three times the channels are pools side by side."""
    return features % channels == 0 and features >= 4 * channels


def _is_plain_head(backbone: str, modules: Modules) -> bool:
    """Whether all else is torch's own layers for vectors, as against attention or recurrence over the cells."""
    others = [module for name, module in modules.items() if name and not is_within(name, backbone)]
    return (
        not list(modules[""].parameters(recurse=False))
        and any(isinstance(module, nn.Linear) for module in others)
        and all(type(module).__module__.startswith("torch.nn.") for module in others)
        and not any(isinstance(module, (nn.RNNBase, nn.Conv1d, nn.Embedding, *_POOLS)) for module in others)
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
