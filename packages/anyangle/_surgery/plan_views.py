"""The entries that put a cover's ensembles, or a route, into a model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from anyangle._engine.run import Engine
from anyangle._grafts import Entry
from anyangle._hosts import INPUT_LAYOUTS, host_of, takes_any_layout, trains_in_any_layout
from anyangle._hosts.base import Place
from anyangle._recipes import FME, Route
from anyangle._rerouting import entries as ways
from anyangle._rerouting.cut import Cut
from anyangle._route.holder import HoldsRouter
from anyangle._route.routed import Routed
from anyangle._structure import (
    Modules,
    ancestors,
    is_callable,
    is_container,
    is_in_head,
    is_plain_sequential,
    modules_within,
    outermost,
    qualified,
    select,
)
from anyangle._surgery import backbone
from anyangle._surgery.cover import Cover
from anyangle._surgery.plan import Edit, Plan
from anyangle._surgery.watch import Watched
from anyangle._tensors import pair
from anyangle._values.inputs import Signature
from anyangle._values.layouts import CHANNELS_FIRST, TOKENS, Layouts, parse_layouts
from anyangle._views.sets import View, parse_views

_VECTORS = {"*": "b|b c"}


def plan_views(modules: Modules, recipe: FME | Route, cover: Cover) -> Plan:
    views = parse_views(str(recipe.views))
    count = f"{len(views)} views ({recipe.views})"
    edits = cover_edits(modules, recipe, cover, views)
    if isinstance(recipe, Route):
        detail = f"the best of {count} by {recipe.by}, align={cover.align}"
        if recipe.by == "agreement":
            state = "not calibrated" if cover.threshold is None else f"threshold {cover.threshold:.3g}"
            detail = f"up to {count} by agreement, {state}, align={cover.align}"
        edits += [Edit("", HoldsRouter, Route(recipe.views, cost=recipe.cost, router=recipe.router))] * (
            recipe.by == "router"
        )
    else:
        detail = f"{count}, {cover.reduce}, align={cover.align}"
    places = _stages(modules, recipe) if cover.place.kind == "stages" else [cover.where]

    own = {edit.part: edit.settings for edit in edits if not edit.name}
    for method in ("forward", *getattr(recipe, "methods", ())):
        if cover.seen is not None or cover.is_around(method):
            watch = Watched(
                own.get(method, ways.unchanged), signature_of(modules[""], method, recipe), cover.seen, cover.place.on
            )
            edits = [edit for edit in edits if edit[:2] != ("", method)] + [Edit("", method, watch)]
    return Plan(recipe, edits, [(place, detail) for place in places], cover=cover)


def forward_engine(model: nn.Module, plan: Any) -> Engine:
    views = parse_views(plan.recipe.views)
    return _Engines(dict(model.named_modules()), plan.recipe, plan.cover, views).around("forward")


def signature_of(module: nn.Module, method: str, recipe: FME | Route) -> Signature:
    return Signature.of(getattr(module, method), parse_layouts(INPUT_LAYOUTS | dict(recipe.layouts)))


def stated(recipe: FME | Route) -> Layouts:
    return parse_layouts(dict(recipe.layouts))


def cover_edits(
    modules: Modules, recipe: FME | Route, cover: Cover, views: Sequence[View], is_trial: bool = False
) -> list[Edit]:
    """A trial's inputs are too small to repay going channels-last."""
    on = cover.place.on
    if qualified(on, cover.place.cut) not in modules:
        raise RuntimeError(
            f"The ensemble was saved at {qualified(on, cover.place.cut)!r}, and this "
            f"{type(modules['']).__name__} has no such module."
        )
    if cover.place.kind == "stages":
        return _around_stages(_Engines(modules, recipe, cover, views), _stages(modules, recipe))
    engines = _Engines(modules_within(modules, on), recipe, cover, views, on, is_trial)
    edits = [Edit(on, method, entry) for method, entry in _entries(engines).items() if hasattr(modules[on], method)]
    if isinstance(recipe, Route) or not recipe.methods:
        return edits
    # `forward` may call the further methods, and they one another, so each runs alone.
    own = {"forward": ways.unchanged} | {edit.part: edit.settings for edit in edits if not edit.name}
    outer = _Engines(modules, recipe, replace(cover, reduce="mean") if recipe.reduce == "auto" else cover, views)
    for method in recipe.methods:
        own[method] = ways.Whole(outer.around(method)) if cover.is_around(method) else ways.unchanged
    return [edit for edit in edits if edit.name] + [Edit("", part, ways.Alone(entry)) for part, entry in own.items()]


class _Engines:
    """For the methods of the module `on`."""

    def __init__(
        self,
        modules: Modules,
        recipe: FME | Route,
        cover: Cover,
        views: Sequence[View],
        on: str = "",
        is_trial: bool = False,
    ) -> None:
        self.modules, self.recipe, self.cover, self.on = modules, recipe, cover, on
        self.model = model = modules[""]
        self.host = host_of(model)
        self.common = Engine(
            tuple(views),
            cover.reduce,
            cover.align,
            prefix_tokens=self.host.prefix_tokens(model),
            lattice=cover.lattice,
            takes_any_layout=takes_any_layout(model) and not is_trial,
            trains_in_any_layout=trains_in_any_layout(model),
        )
        self.has_tokens = self.host.has_tokens(model, has_pool=backbone.final_pool(modules) is not None)

    def inside(self, method: str, module: nn.Module | None = None) -> Engine:
        """For the maps and vectors between a model's layers."""
        module = self.model if module is None else module
        if not hasattr(module, method):
            return self.common
        return replace(self.common, signature=signature_of(module, method, self.recipe), found=CHANNELS_FIRST)

    def around(self, method: str) -> Engine:
        """For the method's own outputs."""
        found = self.cover.layouts.get(qualified(self.on, method), {} if self.cover.seen else _VECTORS)
        own = {} if self.on else stated(self.recipe)
        has_tokens = self.has_tokens or any(TOKENS in each.axes for layouts in own.values() for each in layouts)
        directions: Any = self.recipe.directions if method == "forward" else ()
        return replace(
            self.inside(method),
            found=parse_layouts(found),
            stated=own,
            expects_tokens=has_tokens,
            directions=directions,
        )

    def features(self, method: str) -> Engine:
        """For a method of the host that stops before the head."""
        reduce = "max" if getattr(self.recipe, "reduce", None) == "auto" else self.cover.reduce
        found = parse_layouts(self.host.layouts(self.model))
        found |= {key: layouts for key, layouts in stated(self.recipe).items() if key not in found}
        return replace(self.inside(method), reduce=reduce, found=found, expects_tokens=self.has_tokens)


def _entries(engines: _Engines) -> dict[str, Entry]:
    model, host, recipe, place = engines.model, engines.host, engines.recipe, engines.cover.place
    methods = host.methods(model)

    def covering(engine: Engine) -> Entry:
        return (
            Routed(engine, recipe.by, engines.around("forward"), engines.cover.threshold)
            if isinstance(recipe, Route)
            else ways.Whole(engine)
        )

    if place.kind in ("before", "after"):
        cut = _cut(engines.modules, place, is_automatic=getattr(recipe, "through", None) is None)
        forward = ways.UpTo(engines.inside("forward"), cut, returns_maps=host.align(model) != "none")
        if methods is None or not host.is_in_two_parts(model):
            return {"forward": forward}
        if is_in_head(cut.name) or place.kind == "before":
            return {
                "forward": forward,
                methods.features: ways.FeaturesForHead(engines.inside(methods.features), cut, methods.head),
                methods.head: ways.HeadAfterFeatures(engines.inside(methods.head), cut),
                methods.intermediates: ways.Whole(engines.inside(methods.intermediates)),
            }
        return {
            methods.features: ways.UpTo(engines.inside(methods.features), cut),
            methods.intermediates: ways.UpTo(
                engines.inside(methods.intermediates), replace(cut, may_stop_early=True), returns_maps=True
            ),
        }
    if methods is None:
        return {"forward": covering(engines.around("forward"))}
    entries = {method: covering(engines.features(method)) for method in (methods.features, methods.intermediates)}
    if isinstance(recipe, FME) and (stem := host.unchecked_stem(model)):
        entries[methods.features] = ways.WholeWithStem(engines.features(methods.features), stem)
    if host.intermediate_layouts(model, {}) is not None:
        entries[methods.intermediates] = ways.AsAsked(entries[methods.intermediates])
    return entries | ({"forward": ways.Alone(covering(engines.around("forward")))} if place.kind == "whole" else {})


def _cut(modules: Modules, place: Place, is_automatic: bool) -> Cut:
    ends, is_before = [place.cut], place.kind == "before"
    while not is_before and is_container(last := modules[ends[-1]]) and last._modules:
        if (child := qualified(ends[-1], list(last._modules)[-1])) not in modules:
            break
        ends.append(child)
    path = frozenset(ancestors(place.cut))

    def is_chained(name: str) -> bool:
        caller = next(above for above in ancestors(name) if above in path)
        # A block that holds the cut may carry its input around it.
        is_open = any(not is_container(modules[above]) for above in path if len(above) > len(caller))
        return backbone.is_chain(modules[caller]) and not is_open

    chained = frozenset(name for name in modules if name and is_chained(name))
    return Cut(place.cut, frozenset(ends), path, chained, is_before, is_automatic)


def _stages(modules: Modules, recipe: FME | Route) -> list[str]:
    problems = backbone.map_problems(modules)
    for name, module in modules.items():
        if name and not is_callable(module):
            problems[name] = f"it is a {type(module).__name__}, which is never called"
    problems[""] = "it is the model itself"
    return outermost(select(modules, getattr(recipe, "layers", None) or (), problems.get, "FME"))


def _around_stages(engines: _Engines, names: list[str]) -> list[Edit]:
    modules, model, edits = engines.modules, engines.model, []
    for name in names:
        engine = replace(engines.inside("forward", modules[name]), stated=stated(engines.recipe))
        if engine.lattice is not None:
            stride = max(max(pair(getattr(layer, "stride", None) or 1)) for layer in modules[name].modules())
            engine = replace(engine, lattice=engine.lattice._replace(stride=stride, scaled_multiple=1))
        edits.append(Edit(name, "forward", ways.Whole(engine)))
    if walkable := frozenset(name for name in names if is_plain_sequential(modules[name])):
        guard = ways.CallsStagesWhole(walkable, frozenset(above for name in walkable for above in ancestors(name)))
        parts = engines.host.methods(model) if engines.host.is_in_two_parts(model) else None
        methods = (parts.features, parts.intermediates) if parts else ("forward",)
        edits += [Edit("", method, guard) for method in methods if hasattr(model, method)]
    return edits
