"""Recipes: what `convert_model` is to do, as frozen plain data."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from numbers import Real
from typing import Any

from anyangle._checks import check_choice
from anyangle._conv.filters import FilterChoice
from anyangle._dropout.layer import check_rate
from anyangle._engine.reduction import REDUCTIONS
from anyangle._engine.run import ALIGNMENTS
from anyangle._values.directions import Directions, parse_directions
from anyangle._values.layouts import stated_layouts
from anyangle._views.sets import View, parse_views, views_name

_DEFAULT_COST = 2.0
_BORROWED_COST = 1.25
_LEAST_COST = 1.1
_OMITTED_IF_EMPTY = ("directions", "whole", "methods", "layouts", "router")

type StatedLayouts = Mapping[str | int, str] | Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Recipe:
    """The base of all recipes.

    >>> Recipe.from_dict(FME(views="d4").to_dict()) == FME(views="d4")
    True
    """

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON or YAML."""
        options = json.loads(json.dumps(asdict(self)))
        options = {key: value for key, value in options.items() if value or key not in _OMITTED_IF_EMPTY}
        options |= {"layouts": dict(options["layouts"])} if "layouts" in options else {}
        return {"recipe": type(self).__name__, **options}

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> "Recipe":
        """The recipe that `to_dict` gave. Options that are left out take their defaults."""
        options = dict(data)
        name = options.pop("recipe", None)
        check_choice("recipe", name, list(_RECIPES))
        for option in options:
            check_choice(f"{name} option", option, [field.name for field in fields(_RECIPES[name])])
        return _RECIPES[name](**options)

    def _normalise(self, **values: Any) -> None:
        for option, value in values.items():
            object.__setattr__(self, option, value)


def _patterns(layers: str | Sequence[str] | None) -> tuple[str, ...] | None:
    if layers is None:
        return None
    patterns = (layers,) if isinstance(layers, str) else layers
    if not isinstance(patterns, Sequence) or not patterns or not all(isinstance(p, str) for p in patterns):
        raise ValueError(f"layers must list module names or patterns such as 'layer4.*', not {layers!r}.")
    return tuple(patterns)


@dataclass(frozen=True)
class FME(Recipe):
    """Feature map ensemble: run the backbone on views of the image, reverse the maps, and reduce them.

    Args:
        views: `"c2"`, `"c4"`, `"flip"`, `"d4"`, `"cN"`, `"dN"`, `"scale:0.5,2"`, `"brightness:X"`,
            `"contrast:X"`, `"saturation:X"` or a registered name. A list, or names joined by `+`, gives
            every combination.
        reduce: `"max"`, `"mean"` or `"median"`. `"auto"` is the max on features, which a head reads next, and the
            mean on a model's final outputs. Integers and booleans take a vote.
        through: The module after which the ensemble ends. By default it covers the backbone if a run shows that
            this is exact, and otherwise the whole model.
        layers: Instead, modules or patterns that each get an ensemble of their own.
        align: Where cells sit: `"none"`, `"centre"` or `"host"`. `"auto"` is `"centre"` for timm's
            `features_only` models, `"host"` for Detectron2's backbones, and otherwise `"none"`.
        directions: Classes that the views swap, and channels that are vectors, points or boxes. The ensemble then
            covers the whole model.
        whole: Cover the whole model, and merge its outputs.
        methods: Methods besides `forward` that take images, such as `["embed"]`.
        layouts: Where the axes of an output or an argument are, if no run shows it, as in `{"features": "b h w c"}`.
    """

    views: str | Sequence[str] = "c4"
    reduce: str = "auto"
    through: str | None = None
    layers: str | Sequence[str] | None = None
    align: str = "auto"
    directions: Directions | Sequence[Directions] = ()
    whole: bool = False
    methods: str | Sequence[str] = ()
    layouts: StatedLayouts = ()

    def __post_init__(self) -> None:
        check_choice("reduce", self.reduce, REDUCTIONS)
        check_choice("align", self.align, ALIGNMENTS)
        methods = (self.methods,) if isinstance(self.methods, str) else self.methods
        if not isinstance(methods, Sequence) or not all(isinstance(name, str) for name in methods):
            raise ValueError(f"methods must list names such as 'embed', not {self.methods!r}.")
        if not isinstance(self.whole, bool):
            raise ValueError(f"whole must be True or False, not {self.whole!r}.")
        self._normalise(
            views=views_name(self.views),
            layers=_patterns(self.layers),
            directions=parse_directions(self.directions, parse_views(views_name(self.views)), self.reduce),
            methods=tuple(name for name in dict.fromkeys(methods) if name != "forward"),
            layouts=stated_layouts(self.layouts),
        )
        if (self.whole or self.methods) and (self.through is not None or self.layers is not None):
            raise ValueError("whole and methods cover a call to its end, and through and layers stop before that.")
        if self.directions and (self.through is not None or self.layers is not None):
            raise ValueError("directions describes the model's outputs, which through and layers leave outside.")
        if self.through is not None and not isinstance(self.through, str):
            raise ValueError(f"through must be one module's name, not {self.through!r}.")
        if self.through is not None and self.layers is not None:
            raise ValueError(
                "Give through or layers, not both: through ends one ensemble that starts at the image, "
                "and layers puts one around each named stage."
            )


@dataclass(frozen=True)
class FRPC(Recipe):
    """Flip-rotate-pooling: some filters give their largest response over eight turns, or over a flip.

    Args:
        rotate: The fraction of each layer's filters that turn.
        flip: The fraction that flip: half left-right, half up-down.
        layers: Convolutions or patterns. By default, the backbone's last three eligible ones.
        select: `"isotropic"` picks the filters that change least; `"random"` is the paper's choice.
        seed: For `"random"`.
    """

    rotate: float = 0.25
    flip: float = 0.25
    layers: str | Sequence[str] | None = None
    select: str = "isotropic"
    seed: int = 0

    def __post_init__(self) -> None:
        FilterChoice(self.rotate, self.flip, self.select, self.seed)
        self._normalise(rotate=float(self.rotate), flip=float(self.flip), layers=_patterns(self.layers))
        if self.rotate == self.flip == 0:
            raise ValueError("rotate and flip are both 0, which would pool no filter.")


@dataclass(frozen=True)
class RPC(FRPC):
    """Rotate-pooling: `FRPC` without flips."""

    rotate: float = 0.5
    flip: float = 0.0

    def __post_init__(self) -> None:
        if self.flip != 0:
            raise ValueError(f"RPC has no flips. For flip={self.flip!r}, use FRPC.")
        super().__post_init__()


@dataclass(frozen=True)
class SDropout(Recipe):
    """Split dropout: train on the kept and the dropped units, in two branches.

    Args:
        p: The rate. By default each dropout keeps its own.
        layers: Dropout modules or patterns. By default, the head's. `"forward_head"` names the functional
            dropout of a timm model.
    """

    p: float | None = None
    layers: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.p is not None:
            check_rate(self.p)
        self._normalise(p=self.p and float(self.p), layers=_patterns(self.layers))


@dataclass(frozen=True)
class Route(Recipe):
    """View routing: pick few views of each image, run the model on those, and reverse any maps.

    Args:
        views: `"c2"`, `"c4"`, `"d4"`, `"cN"` or `"dN"`.
        by: `"router"` scores small views, and needs `calibrate`. `"confidence"` runs every view, and keeps the
            one with the lowest entropy. `"agreement"` runs views until more could hardly change the answer.
            `"content"` runs the one view that a fixed function of the image picks.
        cost: The mean work for each image, in passes of the plain model. By default it is 2 for the model's own
            router and 1.25 for a borrowed one. Agreement follows it once calibrated, and by default matches the
            answer of all views on 99% of the images.
        align: Where the cells of maps sit: `"none"` or `"centre"`. `"auto"` is as for `FME`.
        directions: Classes that the views swap, and channels that are vectors, points or boxes.
        layouts: As for `FME`.
        router: A pretrained timm model that reads the small views, in place of a copy of the model itself.
    """

    views: str | Sequence[str] = "c4"
    by: str = "router"
    cost: float | None = None
    align: str = "auto"
    directions: Directions | Sequence[Directions] = ()
    layouts: StatedLayouts = ()
    router: str | None = None

    def __post_init__(self) -> None:
        views = parse_views(views_name(self.views))
        self._normalise(layouts=stated_layouts(self.layouts))
        self._normalise(views=views_name(self.views), directions=parse_directions(self.directions, views))
        are_turns = all(view == View(view.mirror, view.turns, view.tilt) for view in views)
        if not are_turns or not any(view.turns or view.tilt for view in views):
            raise ValueError(f"Route picks among turns, with or without mirrors, and {self.views!r} is no such set.")
        check_choice("by", self.by, ("router", "confidence", "agreement", "content"))
        check_choice("align", self.align, ("auto", "none", "centre"))
        if self.router is not None and (self.by != "router" or not isinstance(self.router, str)):
            raise ValueError(
                f"router takes a timm model's name, with by='router', not {self.router!r} and {self.by!r}."
            )
        if self.by in ("confidence", "content") and self.cost is not None:
            raise ValueError(f"Route(by={self.by!r}) runs a fixed number of views, so cost would be ignored.")
        cost = self.cost
        if cost is None and self.by == "router":
            cost = _DEFAULT_COST if self.router is None else _BORROWED_COST
        if cost is not None and (not isinstance(cost, Real) or not _LEAST_COST <= cost < math.inf):
            raise ValueError(f"cost must be a number from {_LEAST_COST} up, not {self.cost!r}.")
        self._normalise(cost=cost and float(cost))


_RECIPES: dict[str, type[Recipe]] = {recipe.__name__: recipe for recipe in (FME, FRPC, RPC, Route, SDropout)}
KINDS = (FME, Route, FRPC, SDropout)


def kind_of(recipe: Recipe) -> type[Recipe]:
    """A model holds one recipe of each kind. `RPC` is of `FRPC`'s."""
    for kind in KINDS:
        if isinstance(recipe, kind):
            return kind
    hint = f" Call it: {recipe.__name__}()." if isinstance(recipe, type) and issubclass(recipe, Recipe) else ""
    raise TypeError(f"Expected a recipe ({', '.join(_RECIPES)}), not {recipe!r}.{hint}")
