"""Building a converted model from what `timm.create_model` hands to an entry point."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from timm.models import PretrainedCfg, load_pretrained, resolve_pretrained_cfg
from torch import Tensor, nn

from anyangle import Recipe, Route, convert_model, recorded_recipes, restore_model
from anyangle_timm._features import for_extractor, restore_extractor
from anyangle_timm._options import Request

_ADDED_PREFIX = "anyangle_"


def create(
    name: str,
    base: str,
    build_base: Callable[..., nn.Module],
    presets: Sequence[Recipe] | None,
    pretrained: bool = False,
    pretrained_cfg: Any = None,
    pretrained_cfg_overlay: dict[str, Any] | None = None,
    **kwargs: Any,
) -> nn.Module:
    """Build the plain model `base`, and convert it.

    Args:
        presets: The recipes that `name` stands for. None if only the checkpoint's record knows them.
    """
    request = Request.take_from(kwargs, presets or ())
    recipes = request.recipes()  # Before any download, so that a bad option fails at once.
    is_extractor = kwargs.get("features_only", False)

    cfg = replace(resolve_pretrained_cfg(name, pretrained_cfg, pretrained_cfg_overlay), architecture=base)
    # timm would refuse our keys, so weights that may hold them come through here. Its own tags never do.
    is_users_own = pretrained_cfg_overlay or not isinstance(pretrained_cfg, str | None)
    weights = {}
    # A saved config lacks the dropout rate, so even random weights may need the record.
    needs_record = presets is None or (cfg.source and request.split_dropout and "drop_rate" not in kwargs)
    if (pretrained and is_users_own and not cfg.custom_load) or needs_record:
        weights = _read_weights(cfg, kwargs.get("cache_dir"))
    if saved := recorded_recipes(weights):
        request.check_against(saved)
    elif presets is None:
        raise RuntimeError(f"The config names a converted {base}, but the weights hold no record of a conversion.")
    elif is_extractor and request.split_dropout:
        raise ValueError("split_dropout needs a head, and features_only=True builds none.")
    additions = {key: weights.pop(key) for key in list(weights) if f".{_ADDED_PREFIX}" in f".{key}"}

    source: dict[str, Any] = {"state_dict": weights, "source": None} if weights and pretrained else {}
    model: Any = build_base(pretrained=pretrained, pretrained_cfg=replace(cfg, **source), **kwargs)
    if source:
        model.pretrained_cfg.pop("state_dict", None)
        model.pretrained_cfg.update({"source": cfg.source} if cfg.source else {})

    if (is_extractor or getattr(model, "num_classes", None) == 0) and "by" not in request.options.get(Route, {}):
        # Agreement needs class scores.
        recipes = [
            replace(each, by="content") if isinstance(each, Route) and each.by == "agreement" else each
            for each in recipes
        ]
    if saved and is_extractor:
        restore_extractor(model, saved, additions)
    elif saved:
        restore_model(model, {**model.state_dict(), **additions})
    elif is_extractor and recipes:
        convert_model(model, *(for_extractor(recipe, model) for recipe in recipes))
    elif recipes:
        convert_model(model, *recipes)
    if presets is not None:
        model.pretrained_cfg["architecture"] = name
    return model


def _read_weights(cfg: PretrainedCfg, cache_dir: Any) -> dict[str, Tensor]:
    """timm reads each of its sources only on the way into a model, so give it an empty one."""
    weights: dict[str, Tensor] = {}

    def keep(state_dict: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
        weights.update(state_dict)
        return {}

    source = {**vars(cfg), "first_conv": None, "classifier": None}
    load_pretrained(nn.Module(), source, filter_fn=keep, cache_dir=cache_dir)
    return weights
