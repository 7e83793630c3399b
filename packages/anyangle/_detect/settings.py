"""The wrapper's options, checked, as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anyangle._checks import check_choice, check_fraction
from anyangle._objects.weighing import REDUCTIONS
from anyangle._recipes import Recipe, Route
from anyangle._views.sets import View, parse_views, views_name


@dataclass(frozen=True)
class Settings:
    views: str
    route: Route | None
    reduce: str
    iou_threshold: float
    keypoint_flip: tuple[int, ...] | None

    @staticmethod
    def of(
        views: str | Sequence[str] | Route, reduce: str, iou_threshold: float, keypoint_flip: Sequence[int] | None
    ) -> "Settings":
        if isinstance(views, Recipe) and not isinstance(views, Route):
            raise TypeError(f"The wrapper takes views, such as 'c4', or a Route, not {type(views).__name__}.")
        route = views if isinstance(views, Route) else None
        name = views_name(views.views if isinstance(views, Route) else views)
        flip = None if keypoint_flip is None else tuple(map(int, keypoint_flip))
        return Settings(name, route, reduce, iou_threshold, flip)

    def __post_init__(self) -> None:
        route, flip = self.route, self.keypoint_flip
        if route is not None and (route.align != "auto" or route.directions or route.layouts):
            raise ValueError(
                "The wrapper reverses no feature maps, so the Route's align or directions or layouts would be ignored."
            )
        if self.by == "agreement":
            raise ValueError(
                "Route(by='agreement') needs class scores, and a detector gives objects. Use by='content'."
            )
        if any(view != View(view.mirror, view.turns, scale=view.scale) for view in parse_views(self.views)):
            raise ValueError(
                f"The wrapper takes quarter turns, mirrors and scales, and {self.views!r} holds other views."
            )
        check_choice("reduce", self.reduce, REDUCTIONS)
        check_fraction("iou_threshold", self.iou_threshold)
        if flip is not None and not self.mirrors:
            raise ValueError(f"keypoint_flip would be ignored: {self.views!r} holds no mirror.")
        if flip is not None and any(flip[other : other + 1] != (index,) for index, other in enumerate(flip)):
            raise ValueError(f"keypoint_flip must swap indices in pairs, and {list(flip)} does not.")

    @property
    def by(self) -> str | None:
        return self.route.by if self.route else None

    @property
    def mirrors(self) -> bool:
        return any(view.mirror for view in parse_views(self.views))

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "route": self.route and self.route.to_dict()}

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> "Settings":
        views: Any = Recipe.from_dict(data["route"]) if data["route"] else data["views"]
        return Settings.of(views, data["reduce"], data["iou_threshold"], data["keypoint_flip"])
