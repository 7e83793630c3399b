"""The registered names. `timm.list_models(module="converted")` lists them."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from timm.models import (
    DefaultCfg,
    is_model,
    list_models,
    model_entrypoint,
    register_model,
    split_model_name_tag,
)
from timm.models._hub import load_model_config_from_hf, load_model_config_from_path
from timm.models._registry import _model_pretrained_cfgs, _model_with_tags
from torch import nn

from anyangle import FME, FRPC, RPC, Recipe, Route, SDropout
from anyangle.extend import has_filters_to_turn
from anyangle_timm._create import create
from anyangle_timm._zfnet import ZFNET_CFG, build_zfnet

_SUFFIXES: dict[str, Recipe] = {"_fme": FME(), "_rpc": RPC(), "_frpc": FRPC(), "_route": Route(by="agreement")}

# Table 2 of the paper. P is PReLU, S split dropout, R rotate-pooling and F flip-pooling.
_ZFNET_VARIANTS: dict[str, tuple[str, tuple[Recipe, ...]]] = {
    "zfnet": ("zfnet", ()),
    "zfnet_s": ("zfnet", (SDropout(),)),
    "zfnet_srf": ("zfnet", (SDropout(), FRPC(select="random"))),
    "zfnet_p": ("zfnet_p", ()),
    "zfnet_ps": ("zfnet_p", (SDropout(),)),
    "zfnet_psr_full": ("zfnet_p", (SDropout(), RPC(rotate=1.0, select="random"))),
    "zfnet_psr_half": ("zfnet_p", (SDropout(), RPC(rotate=0.5, select="random"))),
    "zfnet_psrf": ("zfnet_p", (SDropout(), FRPC(select="random"))),
    **{f"zfnet{suffix}": ("zfnet", (recipe,)) for suffix, recipe in _SUFFIXES.items()},
}

default_cfgs: dict[str, DefaultCfg] = {}
"""`register_model` looks for this in the entry point's module."""


def _register(
    name: str,
    base: str,
    build_base: Callable[..., nn.Module],
    presets: Sequence[Recipe],
    cfgs: DefaultCfg | None,
) -> None:
    def entry_point(pretrained: bool = False, **kwargs: Any) -> nn.Module:
        return create(name, base, build_base, presets, pretrained, **kwargs)

    entry_point.__name__ = name
    if cfgs is not None:
        default_cfgs[name] = cfgs
    globals()[name] = register_model(entry_point)
    del globals()["__all__"]  # timm would search that list for each new name.


def _tags_of(base: str) -> DefaultCfg | None:
    # get_arch_pretrained_cfgs makes deep copies, which would double the time of the import.
    cfgs = {split_model_name_tag(name)[1]: _model_pretrained_cfgs[name] for name in _model_with_tags.get(base, ())}
    return DefaultCfg(tags=deque(cfgs), cfgs=cfgs) if cfgs else None


@register_model
def anyangle(pretrained: bool = False, pretrained_cfg: Any = None, **kwargs: Any) -> nn.Module:
    """Reopens a model that `convert_model` converted. Its saved architecture is `anyangle.<the plain one>`.

    timm lists this name with the others, so without a saved model it builds `resnet18_fme`.
    """
    if not isinstance(pretrained_cfg, dict):
        return model_entrypoint("resnet18_fme")(pretrained, pretrained_cfg=pretrained_cfg, **kwargs)
    # timm drops the part after the dot, so read the config again.
    source, architecture = pretrained_cfg.get("source"), ""
    if source == "local-dir":
        architecture = load_model_config_from_path(pretrained_cfg["file"])[1]
    elif source == "hf-hub":
        architecture = load_model_config_from_hf(pretrained_cfg["hf_hub_id"], kwargs.get("cache_dir"))[1]
    base = split_model_name_tag(architecture)[1]
    if not is_model(base):
        raise RuntimeError(f"The config's architecture is {architecture!r}, which names no model of timm's.")
    return create(architecture, base, model_entrypoint(base), None, pretrained, pretrained_cfg, **kwargs)


def _register_all() -> None:
    for base in list_models():
        build_base = model_entrypoint(base)
        if not build_base.__module__.startswith("timm."):
            continue
        tags, has_filters = _tags_of(base), has_filters_to_turn(build_base.__module__, base)
        for suffix, recipe in _SUFFIXES.items():
            if has_filters or isinstance(recipe, FME | Route):
                _register(base + suffix, base, build_base, (recipe,), tags)
    for name, (base, presets) in _ZFNET_VARIANTS.items():
        _register(
            name,
            base,
            functools.partial(build_zfnet, base),
            presets,
            DefaultCfg(deque([""]), {"": ZFNET_CFG}),
        )


_register_all()
