"""timm's models, and those that `anyangle_timm` adds."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import nn

from anyangle._checks import suggestion
from anyangle._grafts import Graft, host_class
from anyangle._hosts.base import FEATURES, WHOLE, Host, Methods, Place
from anyangle._hosts.timm_grafts import FUSING_GUARDS, NamesArchitecture, SplitsHead
from anyangle._structure import (
    Modules,
    calls,
    is_a,
    is_container,
    is_flattened_map,
    matches,
    pools_to_one_cell,
    sees_direction,
)
from anyangle._tensors import Pair, pair
from anyangle._views.sets import View

_METHODS = Methods("forward_features", "forward_head", "forward_intermediates")

_EXTRACTORS = ("timm.models._features*.Feature*Net", "timm.*Features")
"""What `features_only=True` builds. None of them calls `forward_features`."""

_WITHOUT_GRID = ("timm.models.efficientvim.*",)
"""Their features are states with no place on the image, so only their outputs can be merged."""

_WITHOUT_POOL = ("timm.models.vgg.VGG", "anyangle_timm.*.ZFNet")
_FIRST_FULL_LAYER = "pre_logits.act1"
"""Past it, no layer of those heads sees a direction."""

_WITHOUT_FILTERS_TO_TURN = re.compile(
    r"(beit|cait|convit|deepseek_vit|deit|eva|gemma4_vit|mlp_mixer|naflexvit|qwen3_vit|swin_transformer\w*"
    r"|vision_transformer(_relpos|_sam)?)\.\w+|crossvit\.crossvit_[a-z0-9]+_240|\w+\.vit_base_mci_224"
)
"""As module.name: models whose backbone has no odd kernel of 3×3 or more."""


def has_filters_to_turn(timm_module: str, name: str) -> bool:
    """Whether `FRPC` finds a layer in the timm model of this name, which that Python module defines."""
    return not _WITHOUT_FILTERS_TO_TURN.fullmatch(f"{timm_module.rpartition('.')[2]}.{name}")


def named_network(name: str, channels: int, is_pretrained: bool) -> nn.Module:
    """Only a registered name, since it may come from a checkpoint. The caller's random state stays as it is."""
    import timm

    if not timm.is_model(name) or ":" in name:
        raise ValueError(
            f"timm has no model {name!r}. {suggestion(name, ['resnet18', 'resnet34', 'mobilenetv3_large_100'])}"
        )
    with torch.random.fork_rng([]), torch.device("cpu"):
        return timm.create_model(name, pretrained=is_pretrained, in_chans=channels, num_classes=0)


class Timm(Host):
    classes = packages = ("timm.*", "anyangle_timm.*")
    any_layout = packages
    names_its_heads = True
    global_pools = ("timm.*.SelectAdaptivePool2d", "timm.*.FastAdaptive*Pool")
    checkpointing_flag = "grad_checkpointing"

    def gives_features(self, model: nn.Module) -> bool:
        return is_a(model, _EXTRACTORS) or getattr(model, "num_classes", None) == 0

    def align(self, model: nn.Module) -> str:
        return "centre" if is_a(model, _EXTRACTORS) else "none"

    def check_views(self, module: nn.Module, name: str, views: Sequence[View]) -> None:
        if is_a(module, ("timm.*.PatchDropout*",)) and vars(module).get("prob"):
            raise ValueError(f"FME cannot turn back the tokens that {name!r} leaves. Set patch_drop_rate=0.")
        size = getattr(module, "img_size", None) if getattr(module, "strict_img_size", False) else None
        if size and size[0] != size[1] and any(view.turns % 2 for view in views):
            raise ValueError(
                f"{name!r} takes only {size[0]}×{size[1]} images, and so not their quarter turns. "
                "Use a square img_size, or dynamic_img_size=True."
            )

    def check_cut(self, model: nn.Module, is_stages: bool = False) -> None:
        if getattr(model, "output_fmt", "NCHW") != "NCHW" or hasattr(model, "num_prefix_tokens"):
            raise ValueError(
                f"This {type(model).__name__} works on tokens or channels-last maps. FME can merge those only at the "
                "end of the backbone: leave out through and layers."
            )
        has_hooks = any(getattr(model, attribute, None) is not None for attribute in ("hooks", "feature_hooks"))
        if has_hooks and is_a(model, _EXTRACTORS) and not is_stages:
            raise ValueError(
                f"This {type(model).__name__} collects its maps through hooks, which a cut would bypass. "
                "Leave through out, or use layers."
            )

    def end(self, modules: Modules) -> Place | None:
        model = modules[""]
        if is_a(model, _WITHOUT_POOL) and _FIRST_FULL_LAYER in modules:
            return Place("after", _FIRST_FULL_LAYER)
        if is_a(model, _EXTRACTORS):
            return WHOLE
        if not matches(getattr(getattr(host_class(model), _METHODS.head, None), "__module__", ""), self.packages):
            return None
        if is_a(model, _WITHOUT_GRID) or not self.is_in_two_parts(model):
            return WHOLE
        for name, layer in _head_layers(model):
            if sees_direction(layer) or getattr(layer, "pos_embed", None) is not None:
                return Place("after", name)
            if isinstance(layer, nn.Linear) and not self._pools(model):
                is_flat = is_flattened_map(layer.in_features, cast(int, model.num_features))
                return Place("after", name) if is_flat else FEATURES
        return FEATURES

    def known_place(self, modules: Modules, suggested: Place | None) -> Place | None:
        model = modules[""]
        if suggested is None or self.end(modules) is None:
            return None
        if suggested.kind == "after":
            return suggested if suggested.cut == _FIRST_FULL_LAYER or self.owns(modules[suggested.cut]) else None
        layers = [layer for name, layer in _head_layers(model) if name != "aggregate"]  # CoaT's mixes class tokens.
        if any(isinstance(layer, nn.RNNBase | nn.Conv1d | nn.Unflatten) for layer in layers):
            return None
        is_headless = not any(isinstance(layer, nn.Linear | nn.Flatten) for layer in layers)
        return suggested if suggested == WHOLE or is_headless or self._pools(model) else None

    def _pools(self, model: nn.Module) -> bool:
        pooling = getattr(model, "global_pool", None)
        return (isinstance(pooling, str) and pooling != "") or any(
            getattr(layer, "pool_type", pools_to_one_cell(layer) or is_a(layer, self.global_pools))
            for _, layer in _head_layers(model)
        )

    def methods(self, model: nn.Module) -> Methods | None:
        return _METHODS if hasattr(model, _METHODS.features) else None

    def is_in_two_parts(self, model: nn.Module) -> bool:
        return calls(model, "forward", _METHODS.features) and calls(model, "forward", _METHODS.head)

    def is_chain(self, module: nn.Module) -> bool:
        return super().is_chain(module) or self.is_in_two_parts(module)

    def unchecked_stem(self, model: nn.Module) -> tuple[str, ...]:
        kind, stem = host_class(model), ("conv1", "bn1", "act1", "maxpool")
        is_resnet = (kind.__module__, kind.__name__) == ("timm.models.resnet", "ResNet")  # A subclass may differ.
        return stem if is_resnet and not any(is_container(model.get_submodule(name)) for name in stem) else ()

    def layouts(self, model: nn.Module) -> Mapping[str, str]:
        return {"*": _by_rank(getattr(model, "output_fmt", None)) + "|b (h w) c" * (not is_a(model, _WITHOUT_GRID))}

    def intermediate_layouts(self, model: nn.Module, arguments: Mapping[str, Any]) -> Mapping[str, str] | None:
        """The last features come first, in the model's own layout. The others come as they are asked for."""
        if getattr(model, "output_fmt", None) != "NHWC":
            return None
        asked = {"*": _by_rank(arguments.get("output_fmt")) + "|b (h w) c"}
        return asked if arguments.get("intermediates_only") else {"0": "b h w c"} | asked

    def prefix_tokens(self, model: nn.Module) -> int | None:
        if is_a(model, _EXTRACTORS):
            return 0
        class_tokens = [token.shape[1] for name, token in model.named_parameters(recurse=False) if "cls_token" in name]
        return getattr(model, "num_prefix_tokens", max(class_tokens, default=0))

    def has_tokens(self, model: nn.Module, has_pool: bool) -> bool:
        return not is_a(model, _WITHOUT_GRID) and (hasattr(model, "num_prefix_tokens") or not has_pool)

    def input_size(self, model: nn.Module) -> Pair | None:
        size = getattr(model, "img_size", None) or getattr(model, "pretrained_cfg", {}).get("input_size", (0,))[1:]
        return pair(size) if size else None

    def functional_dropout(self, module: nn.Module) -> tuple[str, type[Graft], float] | None:
        if calls(module, _METHODS.head, "dropout") and calls(module, _METHODS.head, "drop_rate"):
            return _METHODS.head, SplitsHead, cast(float, module.drop_rate)
        return None

    def model_grafts(self, model: nn.Module) -> list[type[Graft]]:
        cfg = getattr(model, "pretrained_cfg", None)
        return [NamesArchitecture] if isinstance(cfg, dict) and cfg.get("architecture") else []

    def pooled_block_grafts(self, block: nn.Module) -> list[type[Graft]]:
        return [guard for method, guard in FUSING_GUARDS.items() if hasattr(block, method)]


def _by_rank(output_format: object) -> str:
    return "b|b c|b h w c" if output_format == "NHWC" else "b|b c|b c h w"


def _head_layers(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Each with the name of the model's child that holds it."""
    return [
        (name, layer)
        for name, part in model.named_children()
        if calls(model, _METHODS.head, name) or name == "attn_pool"
        for layer in part.modules()
    ]
