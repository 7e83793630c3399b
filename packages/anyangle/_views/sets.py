"""Views and the names of their sets. A view is plain data; `warp` applies and reverses it."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import torch
from torch import Tensor

from anyangle._checks import suggestion

MOST_VIEWS = 360
LARGEST_SCALE = 8

Transform = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class View:
    """Steps in the order of the fields.

    The exact steps come first, so a turned input gives the very same set of images, whatever follows them.
    """

    mirror: bool = False
    turns: int = 0
    """Quarter turns, anticlockwise."""
    tilt: float = 0.0
    """Degrees anticlockwise, at most 45 either way."""
    scale: float = 1.0
    adjustments: tuple[tuple[str, float], ...] = ()
    """Photometric changes: (name, amount)."""
    registered: tuple[str, ...] = ()
    """The names of users' pairs."""


def _blend(grey: Tensor, images: Tensor, factor: float) -> Tensor:
    return torch.lerp(grey, images, factor)


# They suit normalised images, where zero is a mid grey and no range is fixed.
ADJUSTMENTS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "brightness": lambda images, shift: images + shift,
    "contrast": lambda images, factor: _blend(images.mean((1, 2, 3), keepdim=True), images, factor),
    "saturation": lambda images, factor: _blend(images.mean(1, keepdim=True), images, factor),
}

_BUILT_IN = ("c2", "c4", "flip", "d4", "cN", "dN", "scale:0.5,2", *(f"{name}:X" for name in ADJUSTMENTS))
_registry: dict[str, tuple[Transform, Transform | None]] = {}


def register_view(name: str, transform: Transform, reverse: Transform | None = None) -> None:
    """Name a view of your own, to use as in `FME(views="c4+name")`. The image itself is always a view too.

    Checkpoints hold only the name, so register it before loading one. Registering a name again replaces it.

    Args:
        transform: Maps images (batch, channels, height, width) to their view.
        reverse: Maps the view's feature maps back. Leave it out if the view moves no pixel.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][\w.-]*", name):
        raise ValueError(f"A view's name is a letter and then letters, digits, '_', '.' or '-', not {name!r}.")
    if re.fullmatch(r"[cd]\d+|flip|scale", name) or name in ADJUSTMENTS:
        raise ValueError(f"{name!r} is the name of a built-in view set. Choose another.")
    if not callable(transform) or not (reverse is None or callable(reverse)):
        raise TypeError(f"The transform and the reverse of view {name!r} must be functions of a tensor.")
    _registry[name] = (transform, reverse)


def registered_pair(name: str) -> tuple[Transform, Transform | None]:
    if name not in _registry:
        raise ValueError(
            f"Unknown view {name!r}. {suggestion(name, [*_BUILT_IN, *_registry])} "
            "A view of your own needs register_view first."
        )
    return _registry[name]


def views_name(views: str | Sequence[str]) -> str:
    """The one spelling of a set of views: its parts joined by '+'."""
    parts = [views] if isinstance(views, str) else views
    if not isinstance(parts, Sequence) or not parts or not all(isinstance(part, str) for part in parts):
        raise ValueError(f"views must be a name such as 'c4', or a list of names, not {views!r}.")
    return "+".join(parts).replace(" ", "")


def parse_views(name: str) -> tuple[View, ...]:
    """Every combination of the named sets, each of which holds the identity. The identity comes first."""
    order, mirrors, views = 1, [False], [View()]
    for part in name.split("+"):
        kind = part.partition(":")[0]
        if group := re.fullmatch(r"([cd])([1-9]\d*)", part):
            order = math.lcm(order, int(group[2]))
            mirrors = [False, True] if group[1] == "d" else mirrors
        elif part == "flip":
            mirrors = [False, True]
        elif kind == "scale":
            views += [replace(view, scale=view.scale * factor) for factor in _amounts(part) for view in views]
        elif kind in ADJUSTMENTS:
            changes = [(kind, amount) for amount in _amounts(part)]
            views += [replace(view, adjustments=(*view.adjustments, new)) for new in changes for view in views]
        else:
            registered_pair(part)
            views += [replace(view, registered=(*view.registered, part)) for view in views]
        views = list(dict.fromkeys(views))
        if (count := order * len(mirrors) * len(views)) > MOST_VIEWS:
            raise ValueError(f"{name!r} has at least {count} views, and the limit is {MOST_VIEWS}.")
    if not all(1 / LARGEST_SCALE <= view.scale <= LARGEST_SCALE for view in views):
        raise ValueError(f"The scales in {name!r} must lie from 1/{LARGEST_SCALE} to {LARGEST_SCALE}.")
    angles = [Fraction(360 * step, order) for step in range(order)]
    return tuple(turned(view, mirror, angle) for view in views for mirror in mirrors for angle in angles)


def turned(view: View, mirror: bool, angle: Fraction | float) -> View:
    # The nearest quarter turn keeps the most of a non-square image on its canvas.
    turns = math.ceil((angle - 45) / 90)
    return replace(view, mirror=mirror, turns=turns % 4, tilt=float(angle - 90 * turns))


def _amounts(part: str) -> list[float]:
    kind, _, text = part.partition(":")
    try:
        amounts = [float(amount) for amount in text.split(",")]
    except ValueError:
        amounts = [math.nan]
    if not all(map(math.isfinite, amounts)):
        raise ValueError(f"The view {part!r} needs numbers after a colon, as in '{kind}:0.8,1.25'.")
    return amounts


def exact_turn(views: Sequence[View]) -> int:
    """The smallest turn of the input, in quarters, that leaves the set of views as it is: 1, 2 or 4."""
    return min((view.turns for view in views if view.turns and not view.tilt), default=4)
