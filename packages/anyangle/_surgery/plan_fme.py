"""Where `FME` puts its ensembles."""

from dataclasses import replace
from typing import Any

from torch import nn

from anyangle import _hosts
from anyangle._checks import listing, suggestion
from anyangle._ensemble.grids import Lattice
from anyangle._ensemble.layer import build_ensemble
from anyangle._ensemble.layouts import Layout
from anyangle._ensemble.merge import Ensemble
from anyangle._ensemble.views import views_name
from anyangle._recipes import FME
from anyangle._surgery import backbone
from anyangle._surgery.backbone import End
from anyangle._surgery.cut import Cut
from anyangle._surgery.entries import (
    CallsStagesWhole,
    Entry,
    FeaturesForHead,
    HeadAfterFeatures,
    UpTo,
    Whole,
    WholeForward,
    WholeIntermediates,
    WholeWithStem,
    entry_edits,
)
from anyangle._surgery.plan import Edit, Plan, in_fast_layouts, promise_of
from anyangle._surgery.structure import (
    Modules,
    ancestors,
    final_pool,
    is_callable,
    is_container,
    is_plain_sequential,
    outermost,
    qualified,
    select,
)
from anyangle._tensors import pair


def plan_fme(modules: Modules, recipe: FME) -> Plan:
    model = modules[""]
    is_detection = _hosts.is_a(model, _hosts.DETECTION_BACKBONES)
    if not (is_detection or recipe.layers or recipe.through) and (inner := backbone.bottom_up_networks(modules)):
        raise ValueError(
            f"In Detectron2, FME goes around the bottom-up network, here {listing(inner)}. "
            "Call anyangle_detectron2.convert_detector on this model instead."
        )
    is_extractor = is_detection or _hosts.is_a(model, _hosts.FEATURE_EXTRACTORS)
    views = views_name(recipe.views)
    auto = "host" if is_detection else "centre" if is_extractor else "none"
    ensemble = in_fast_layouts(build_ensemble(views, recipe.reduce, recipe.align, auto, recipe.directions), model)
    _check_tokens(modules, any(view.turns % 2 for view in ensemble.views))
    if recipe.layers or recipe.through:
        _check_channels_first(model)
    else:
        ensemble = replace(ensemble, layout=_layout(modules))
    if is_detection and ensemble.align == "host":
        ensemble = replace(ensemble, lattice=_lattice(model))
    detail = f"{len(ensemble.views)} views ({views}), {ensemble.reduce}, align={ensemble.align}"

    if recipe.layers is not None:
        names = _stages_named(modules, recipe)
        return Plan(recipe, _around_stages(modules, names, ensemble), [(name, detail) for name in names])

    end: End | None
    if recipe.through is None:
        end, promise = None if recipe.directions else backbone.backbone_end(modules), promise_of(ensemble)
    else:
        _check_through(modules, recipe.through)
        end, promise = End(recipe.through), None
        is_last = not backbone.has_direction_after(recipe.through, modules)
        if is_last and (is_extractor or final_pool(modules)) and backbone.is_registered_in_order(model):
            promise = promise_of(ensemble)
        elif is_last and (exact := promise_of(ensemble)):
            promise = f"{exact}, provided that the rest of the model pools the map globally"

    if promise and (end is None or is_extractor):
        promise += "; maps turn with the image"

    entries: dict[str, Entry]
    if end is None:
        entries, place = {"forward": Whole(ensemble)}, "whole model"
        if _hosts.is_a(model, _hosts.TIMM) and hasattr(model, "forward_features"):
            entries = _timm_features(model, replace(ensemble, directions=())) | {"forward": WholeForward(ensemble)}
    elif end.is_before and backbone.is_timm_classifier(model):
        entries, place = _timm_features(model, ensemble), "whole backbone"
    else:
        _check_channels_first(model)
        cut = _cut(modules, end, is_automatic=recipe.through is None)
        place = "whole backbone" if end.is_before else f"through {end.name}"
        if backbone.is_timm_classifier(model):
            entries = _timm_entries(ensemble, cut)
        else:
            entries = {"forward": UpTo(ensemble, cut, returns_maps=is_extractor)}
    return Plan(recipe, entry_edits("", model, entries), [(place, detail)], promise)


def _layout(modules: Modules) -> Layout:
    model = modules[""]
    prefix = _hosts.prefix_tokens(model)
    expects_tokens = prefix is not None and (hasattr(model, "num_prefix_tokens") or final_pool(modules) is None)
    return Layout(_hosts.is_channels_last(model), prefix, expects_tokens)


def _lattice(network: Any) -> Lattice:
    """Odd kernels lie alike from both ends at sizes stride·k + 1. Networks of patches ask for multiples."""
    if network.size_divisibility > 1:
        return Lattice(network.size_divisibility, 0)
    return Lattice(max(shape.stride for shape in network.output_shape().values()), 1)


def _for_stage(ensemble: Ensemble, stage: nn.Module) -> Ensemble:
    if ensemble.lattice is None:
        return ensemble
    stride = max(max(pair(getattr(layer, "stride", None) or 1)) for layer in stage.modules())
    return replace(ensemble, lattice=Lattice(stride, ensemble.lattice.remainder))


def _check_tokens(modules: Modules, has_quarter_turns: bool) -> None:
    for name, module in modules.items():
        if _hosts.is_a(module, _hosts.DROPS_TOKENS) and vars(module).get("prob"):
            raise ValueError(f"FME cannot turn back the tokens that {name!r} leaves. Set patch_drop_rate=0.")
        size = getattr(module, "img_size", None)
        if has_quarter_turns and getattr(module, "strict_img_size", False) and size and size[0] != size[1]:
            raise ValueError(
                f"{name!r} takes only {size[0]}×{size[1]} images, and so not their quarter turns. "
                "Use a square img_size, or dynamic_img_size=True."
            )


def _check_channels_first(model: nn.Module) -> None:
    if getattr(model, "output_fmt", "NCHW") != "NCHW" or hasattr(model, "num_prefix_tokens"):
        raise ValueError(
            f"This {type(model).__name__} works on tokens or channels-last maps. FME can merge those only at the "
            "end of the backbone: leave out through and layers, and use a head that pools without positions."
        )


def _timm_features(model: nn.Module, ensemble: Ensemble) -> dict[str, Entry]:
    # A subclass may call its stem in another way.
    stem = _hosts.UNCHECKPOINTED_STEMS.get(f"{type(model).__module__}.{type(model).__name__}", ())
    is_chain = stem and not any(is_container(model.get_submodule(name)) for name in stem)
    features = WholeWithStem(ensemble, stem) if is_chain else Whole(ensemble)
    return {"forward_features": features, "forward_intermediates": WholeIntermediates(ensemble)}


def _timm_entries(ensemble: Ensemble, cut: Cut) -> dict[str, Entry]:
    if _hosts.is_in_head(cut.name):
        return {
            "forward": UpTo(ensemble, cut),
            "forward_features": FeaturesForHead(ensemble, cut),
            "forward_head": HeadAfterFeatures(ensemble, cut),
            "forward_intermediates": Whole(ensemble),
        }
    return {
        "forward_features": UpTo(ensemble, cut),
        "forward_intermediates": UpTo(ensemble, cut, returns_maps=True),
    }


def _check_through(modules: Modules, name: str) -> None:
    if not name or name not in modules:
        raise ValueError(f"FME: through={name!r} is no module. {suggestion(name, backbone.stages(modules))}")
    if problem := backbone.map_problems(modules).get(name):
        raise ValueError(
            f"FME cannot end at through={name!r}: {problem}. The choices are: {listing(backbone.stages(modules))}."
        )
    model = modules[""]
    has_hooks = any(getattr(model, attribute, None) is not None for attribute in _hosts.FEATURE_HOOK_ATTRIBUTES)
    if has_hooks and _hosts.is_a(model, _hosts.FEATURE_EXTRACTORS):
        raise ValueError(
            f"This {type(model).__name__} collects its maps through hooks, which a cut would bypass. "
            "Leave through out, or use layers."
        )


def _cut(modules: Modules, end: End, is_automatic: bool) -> Cut:
    ends = [end.name]
    while not end.is_before and is_container(last := modules[ends[-1]]) and last._modules:
        if (child := qualified(ends[-1], list(last._modules)[-1])) not in modules:
            break
        ends.append(child)
    path = frozenset(ancestors(end.name))

    def is_chained(name: str) -> bool:
        caller = next(above for above in ancestors(name) if above in path)
        # A block that holds the cut may carry its input around it.
        is_open = any(not is_container(modules[above]) for above in path if len(above) > len(caller))
        return backbone.is_registered_in_order(modules[caller]) and not is_open

    chained = frozenset(name for name in modules if name and is_chained(name))
    return Cut(end.name, frozenset(ends), path, chained, end.is_before, is_automatic)


def _stages_named(modules: Modules, recipe: FME) -> list[str]:
    problems = backbone.map_problems(modules)
    for name, module in modules.items():
        if name and not is_callable(module):
            problems[name] = f"it is a {type(module).__name__}, which is never called"
    problems[""] = "it is the model itself"
    return outermost(select(modules, recipe.layers or (), problems.get, "FME"))


def _around_stages(modules: Modules, names: list[str], ensemble: Ensemble) -> list[Edit]:
    edits = []
    for name in names:
        edits += entry_edits(name, modules[name], {"forward": Whole(_for_stage(ensemble, modules[name]))})
    walkable = frozenset(name for name in names if is_plain_sequential(modules[name]))
    if walkable:
        guard = CallsStagesWhole(walkable, frozenset(above for name in walkable for above in ancestors(name)))
        is_timm = backbone.is_timm_classifier(modules[""])
        methods = ("forward_features", "forward_intermediates") if is_timm else ("forward",)
        edits += entry_edits("", modules[""], dict.fromkeys(methods, guard))
    return edits
