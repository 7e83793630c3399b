"""The first step: the covers that a model's structure suggests, best first. Nothing runs."""

import itertools
from dataclasses import replace

from torch import fx, nn

from anyangle._checks import listing, suggestion
from anyangle._hosts import HOSTS, host_of
from anyangle._hosts.base import FEATURES, WHOLE, Place
from anyangle._recipes import FME, Route
from anyangle._structure import Modules, ancestors, is_callable, is_within, modules_within, qualified, weight_layers
from anyangle._surgery import backbone
from anyangle._surgery.cover import Cover
from anyangle._values.directions import has_coordinates
from anyangle._values.layouts import CHANNELS_FIRST, layouts_as_text
from anyangle._views.sets import parse_views


def resolve(modules: Modules, recipe: FME | Route) -> list[Cover]:
    """One cover that needs no run, or those to try. The last of them is around the whole model."""
    _check(modules, recipe)
    model = modules[""]
    if isinstance(recipe, FME) and (recipe.layers or recipe.through):
        return [replace(_cover(modules, recipe, _stated_place(recipe)), seen=None)]
    whole = _cover(modules, recipe, WHOLE)
    if isinstance(recipe, Route) or recipe.whole or recipe.directions:
        is_known = _known_place(modules) is not None and not whole.methods
        return [_without_a_run(modules, whole) if is_known else whole]
    if (place := _known_place(modules)) is not None and not recipe.methods:
        return [_without_a_run(modules, _cover(modules, recipe, place))]
    covers = [_cover(modules, recipe, place) for place in _places(modules, recipe)]
    if cut := host_of(model).loss_cut(model):
        covers.append(replace(whole, place=Place("after", cut)))
    return [*covers, whole]


def is_known(modules: Modules, recipe: FME | Route, cover: Cover) -> bool:
    """Whether an adapter vouches for the cover on the model as it is now."""
    place = _known_place(modules)
    return place is not None and cover.place in (place, WHOLE) and not (cover.methods or recipe.layouts)


def format_1_cover(modules: Modules, recipe: FME | Route) -> Cover:
    """What 0.1 built for the recipe. It read outputs by their number of axes."""
    place = WHOLE
    if isinstance(recipe, FME) and (recipe.layers or recipe.through):
        place = _stated_place(recipe)
    elif isinstance(recipe, FME) and not recipe.directions:
        place = backbone.suggested_place(modules) or WHOLE
    layouts = dict(host_of(modules[""]).layouts(modules[""]))
    layouts.setdefault("*", layouts_as_text(CHANNELS_FIRST)["*"])
    return replace(_cover(modules, recipe, place, version=1), layouts={"forward": layouts}, seen=None)


def _stated_place(recipe: FME) -> Place:
    return Place("stages") if recipe.through is None else Place("after", recipe.through)


def _cover(modules: Modules, recipe: FME | Route, place: Place, version: int = 2) -> Cover:
    part = modules[place.on]
    host = host_of(part)
    reduce, methods = (recipe.reduce, tuple(recipe.methods)) if isinstance(recipe, FME) else ("mean", ())
    if reduce == "auto":
        gives_features = host.gives_features(part) if host.owns(part) else bool(place.on)
        is_final = place.kind == "whole" and not gives_features
        is_final |= getattr(recipe, "through", None) is None and _ends_the_model(modules, place)
        reduce = "mean" if is_final or has_coordinates(recipe.directions) else "max"  # type: ignore[arg-type]
    align = host.align(part) if recipe.align == "auto" else recipe.align
    lattice = host.lattice(part, version) if align == "host" else None
    return Cover(place, reduce, align, lattice, methods=() if place.on else methods)


def _without_a_run(modules: Modules, cover: Cover) -> Cover:
    """With the adapter's word on the outputs."""
    parts = {qualified(name, "forward"): modules[name] for name in ("", cover.place.on)}
    return replace(cover, layouts={key: host_of(part).layouts(part) for key, part in parts.items()}, seen=None)


def _is_stock(model: nn.Module) -> bool:
    host = host_of(model)
    return host.owns(model) and host.is_stock(model)


def _known_place(modules: Modules) -> Place | None:
    model = modules[""]
    return host_of(model).known_place(modules, backbone.suggested_place(modules)) if _is_stock(model) else None


def _places(modules: Modules, recipe: FME) -> list[Place]:
    """The suggested cut, and a place on the child that holds the backbone, which covers every method that calls it."""
    suggested = backbone.suggested_place(modules)
    if suggested == WHOLE:
        return []
    model, child = modules[""], _backbone_child(modules)
    # A cut past the last layer gains nothing on the whole model, unless the host's head can be called alone.
    is_idle = recipe.reduce == "auto" and _ends_the_model(modules, suggested) and not host_of(model).methods(model)
    places = [suggested] if suggested and not is_idle else []
    if child is None:
        return places
    if known := _known_place(modules_within(modules, child)):
        # A host's features are what its pool reads, so a cut there would only repeat this place.
        places = [
            each for each in places if not (known == FEATURES and each.kind == "before" and is_within(each.cut, child))
        ]
        return [*places, known._replace(on=qualified(child, known.on))]
    if suggested and suggested.cut.startswith(f"{child}."):
        return [*places, *(Place(place.kind, place.cut.removeprefix(f"{child}."), child) for place in places)]
    return places + [Place(on=child)] * any(not is_within(name, child) for name in weight_layers(modules))


def _ends_the_model(modules: Modules, place: Place | None) -> bool:
    if place is None or place.kind != "after" or host_of(modules[""]).gives_features(modules[""]):
        return False
    order, cut = list(modules), qualified(place.on, place.cut)
    return all(order.index(name) < order.index(cut) or is_within(name, cut) for name in weight_layers(modules)[-1:])


def _backbone_child(modules: Modules) -> str | None:
    """The outermost part that holds every convolution, or a host's model further in that does."""
    convs = [name for name, module in modules.items() if isinstance(module, nn.Conv2d | nn.Conv3d)]
    holders = [
        above
        for above in ancestors(convs[0] if convs else "")
        if above and is_callable(modules[above]) and all(is_within(name, above) for name in convs)
    ]
    holders = [name for name in holders if not isinstance(modules[name], fx.GraphModule)]  # It rewrites its class.
    return min(reversed(holders), key=lambda name: not host_of(modules[name]).owns(modules[name]), default=None)


def _check(modules: Modules, recipe: FME | Route) -> None:
    model, kind = modules[""], type(recipe).__name__
    if not (isinstance(recipe, FME) and recipe.layers) and not is_callable(model):
        raise ValueError(
            f"This {type(model).__name__} has no forward for {kind} to cover. Convert the network inside it."
        )
    if not (isinstance(recipe, FME) and (recipe.layers or recipe.through)):
        for host, module in itertools.product(HOSTS, modules.values()):
            if advice := host.detector_advice(module):
                raise ValueError(
                    f"This {type(model).__name__} is a whole detector, and {kind} cannot merge objects. {advice}"
                )
    if isinstance(recipe, Route):
        _check_route(modules, recipe)
        return
    views = parse_views(str(recipe.views))
    for name, module in modules.items():
        host_of(module).check_views(module, name, views)
    for method in recipe.methods:
        if not callable(getattr(type(model), method, None)):
            own = [name for name in dir(type(model)) if not name.startswith("_") and not hasattr(nn.Module, name)]
            raise ValueError(f"FME: this {type(model).__name__} has no method {method!r}. {suggestion(method, own)}")
    if recipe.layers or recipe.through is not None:
        host_of(model).check_cut(model, is_stages=recipe.through is None)
    if (end := recipe.through) is not None:
        if not end or end not in modules:
            raise ValueError(f"FME: through={end!r} is no module. {suggestion(end, backbone.stages(modules))}")
        if problem := backbone.map_problems(modules).get(end):
            choices = listing(backbone.stages(modules))
            raise ValueError(f"FME cannot end at through={end!r}: {problem}. The choices are: {choices}.")


def _check_route(modules: Modules, recipe: Route) -> None:
    model = modules[""]
    if host_of(model).align(model) == "host":
        raise ValueError("In Detectron2, route the whole model: anyangle_detectron2.wrap_detector(model, Route()).")
    if recipe.by in ("confidence", "agreement") and host_of(model).gives_features(model):
        raise ValueError(
            f"Route(by={recipe.by!r}) needs class scores, and this model gives features. Use Route() or by='content'."
        )
    if (
        recipe.by == "router"
        and recipe.router is None
        and sum(isinstance(module, nn.Conv2d) for module in modules.values()) < 2
    ):
        raise ValueError(
            f"The router reads convolutional maps, and this {type(model).__name__} has too few. "
            "Borrow one with Route(router='resnet18'), or use Route(by='confidence')."
        )
