"""Channels whose meaning turns with the image: classes that change places, vectors, points and boxes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from anyangle._checks import check_choice, listing
from anyangle._structure import is_within
from anyangle._tensors import Pair, at_least_float32, constant
from anyangle._values.layouts import Layout
from anyangle._values.nests import key_in, parts_of
from anyangle._views.points import return_points
from anyangle._views.sets import View, registered_pair
from anyangle._views.warp import scaled_size, size_in_view

Groups = Sequence[Sequence[int]]

_GROUP_SIZES = {
    "mirror": (2,),
    "half_turn": (2,),
    "quarter_turn": (2, 4),
    "vectors": (2, 3),
    "points": (2,),
    "boxes": (4,),
}


@dataclass(frozen=True)
class Directions:
    """Which channels of an output depend on the image's orientation.

    Args:
        mirror: Pairs of classes that a left-right mirror swaps, such as left and right hands.
        quarter_turn: Cycles of two or four classes, in which an anticlockwise quarter turn makes each the next.
        half_turn: Pairs that a half turn swaps, such as 6 and 9, for views without quarter turns.
        vectors: The (x, y) or (x, y, z) channels of each vector. x points right, and z out of the image.
        y_axis: Whether the y of those vectors points `"down"` or `"up"`.
        output: The key, field or index of the output that is meant, where a model gives several. By default, all.
        points: The (x, y) channels of each point, measured from the image's top left corner.
        boxes: The (x0, y0, x1, y1) channels of each box.
        unit: Of points and boxes: `"pixels"`, where pixel i covers [i, i + 1), or a `"fraction"` of the image.

    In a list of points or boxes, with the layout `"b k c"`, the swaps name items of the list, such as left and
    right eyes.
    """

    mirror: Groups = ()
    quarter_turn: Groups = ()
    half_turn: Groups = ()
    vectors: Groups = ()
    y_axis: str = "down"
    output: str | int | None = None
    points: Groups = ()
    boxes: Groups = ()
    unit: str = "pixels"

    def __post_init__(self) -> None:
        for name, sizes in _GROUP_SIZES.items():
            object.__setattr__(self, name, _checked_groups(name, getattr(self, name), sizes))
        check_choice("y_axis", self.y_axis, ("down", "up"))
        check_choice("unit", self.unit, ("pixels", "fraction"))
        if not isinstance(self.output, str | int | None):
            raise ValueError(f"output must be a key or an index, not {self.output!r}.")
        classes = _channels(self.mirror) | _channels(self.quarter_turn) | _channels(self.half_turn)
        points, boxes, vectors = _channels(self.points), _channels(self.boxes), _channels(self.vectors)
        if not (classes or vectors or points or boxes):
            raise ValueError("Directions names no channel.")
        turns = _channels(self.quarter_turn) & _channels(self.half_turn)
        if shared := (classes | points | boxes) & vectors or points & boxes or turns:
            raise ValueError(f"Channels {sorted(shared)} have two meanings in {self}.")

    def check_views(self, views: Sequence[View]) -> None:
        if any(registered_pair(name)[1] for view in views for name in view.registered):
            raise ValueError("Directions cannot tell what a registered view does to a class or a vector.")
        if self.vectors and any(view.scale != 1 for view in views):
            raise ValueError("Scaled views would change a flow's length and not a normal's, so vectors refuse them.")
        if self.boxes and any(view.tilt for view in views):
            raise ValueError("A box from a tilted view does not say how large it is upright. Use 'c4' or 'd4'.")
        if (self.quarter_turn or self.half_turn) and any(view.tilt for view in views):
            raise ValueError("Classes that a turn swaps have no meaning between the quarter turns. Use 'c4' or 'd4'.")
        if self.half_turn and any(view.turns % 2 for view in views):
            raise ValueError("half_turn does not say what a quarter turn gives. Use quarter_turn, or views='c2'.")
        if any(view.mirror for view in views):
            step = min((view.turns for view in views if view.turns), default=0)
            for channel in _channels(self.quarter_turn) | _channels(self.half_turn):
                both = View(mirror=True, turns=step)
                if self._becomes(self._becomes(channel, both), both) != channel:
                    raise ValueError(
                        f"mirror and the turns disagree on class {channel}: mirroring and turning twice over "
                        "gives the same image, so it must give the same class. Complete the pairs in mirror."
                    )

    def _becomes(self, channel: int, view: View) -> int:
        for groups, steps in (
            (self.mirror, view.mirror),
            (self.quarter_turn, view.turns),
            (self.half_turn, view.turns // 2),
        ):
            for group in groups:
                if channel in group:
                    channel = group[(group.index(channel) + steps) % len(group)]
                    break
        return channel

    def reverse(self, view: View, output: Tensor, layout: Layout, size: Pair, corners: Tensor | None) -> Tensor:
        """A view's channels, as they are meant in the frame of the image, which has this size."""
        has_places = bool(self.points or self.boxes)
        axis = layout.axes.index("c") if "c" in layout.axes else 0
        class_axis = layout.axes.index("k") if has_places and "k" in layout.axes else axis
        for name in sorted(_GROUP_SIZES, key=lambda name: -max(_channels(getattr(self, name)), default=-1)):
            highest = max(_channels(getattr(self, name)), default=-1)
            if not axis or output.shape[axis if name in ("vectors", "points", "boxes") else class_axis] <= highest >= 0:
                raise ValueError(
                    f"Directions names channel {max(highest, 0)}, but an output '{layout}' has shape "
                    f"{tuple(output.shape)}. If the model gives several, say which is meant, with output=."
                )
        if (has_places or self.vectors) and not output.is_floating_point():
            raise ValueError(f"Vectors, points and boxes must be floats, and an output is {output.dtype}.")
        if has_places and corners is not None:
            raise ValueError("Points and boxes cannot be turned back in a padded batch. Give images of one size.")
        if self.mirror or self.quarter_turn or self.half_turn:
            sources = tuple(self._becomes(channel, view) for channel in range(output.shape[class_axis]))
            output = output.index_select(class_axis, constant(list, sources, torch.long, output.device))

        def read(*channels: int) -> Tensor:
            return at_least_float32(torch.stack([output.select(axis, channel) for channel in channels], -1))

        moved = [((x, y), _reversed_vector(view, read(x, y), self.y_axis == "up")) for x, y, *_ in self.vectors]
        moved += [((x, y), self._returned(view, read(x, y), size)) for x, y in self.points]
        for box in self.boxes:
            start, end = self._returned(view, read(*box[:2]), size), self._returned(view, read(*box[2:]), size)
            # An axis that the view read from the far end swaps the box's sides.
            keeps = _reversed_vector(view, start.new_ones(2), points_up=False) > 0
            moved.append((tuple(box), torch.cat([start.where(keeps, end), end.where(keeps, start)], -1)))  # type: ignore[arg-type]
        for channels, values in moved:
            places = constant(list, channels, torch.long, output.device)
            output = output.index_copy(axis, places, values.movedim(-1, axis).to(output.dtype))
        return output

    def _returned(self, view: View, points: Tensor, size: Pair) -> Tensor:
        turned = size_in_view(view, size)
        given, wanted = ((1, 1), (1, 1)) if self.unit == "fraction" else (scaled_size(turned, view), size)
        return _rescaled(return_points(view, turned, _rescaled(points, given, turned)), size, wanted)


def _rescaled(points: Tensor, old: Pair, new: Pair) -> Tensor:
    return torch.stack([points[..., 0] * (new[1] / old[1]), points[..., 1] * (new[0] / old[0])], -1)


def _reversed_vector(view: View, vectors: Tensor, points_up: bool) -> Tensor:
    x, y = vectors.unbind(-1)
    y = -y if points_up else y
    if view.tilt:
        cos, sin = math.cos(math.radians(view.tilt)), math.sin(math.radians(view.tilt))
        x, y = x * cos - y * sin, x * sin + y * cos
    for _ in range(view.turns):
        x, y = -y, x
    return torch.stack([-x if view.mirror else x, -y if points_up else y], -1)


def _channels(groups: Groups) -> set[int]:
    return {channel for group in groups for channel in group}


def _checked_groups(name: str, groups: Any, sizes: Sequence[int]) -> Groups:
    def is_group(group: Any) -> bool:
        return (
            isinstance(group, Sequence)
            and len(group) in sizes
            and all(type(each) is int and each >= 0 for each in group)
        )

    if not isinstance(groups, Sequence) or not all(map(is_group, groups)):
        wanted = " or ".join(map(str, sizes))
        raise ValueError(f"{name} must list groups of {wanted} channel numbers, as in [(0, 1)], not {groups!r}.")
    if len(_channels(groups)) != sum(map(len, groups)):
        raise ValueError(f"{name}={groups!r} names a channel twice.")
    return tuple(map(tuple, groups))


def has_coordinates(directions: Sequence[Directions]) -> bool:
    return any(each.points or each.boxes for each in directions)


def parse_directions(given: Any, views: Sequence[View], reduce: str = "mean") -> tuple[Directions, ...]:
    """From one `Directions` or its dict, or a list of those for several outputs."""
    parsed = []
    for each in given if isinstance(given, list | tuple) else () if given is None else [given]:
        if isinstance(each, Mapping):
            for option in each:
                check_choice("Directions option", option, [field.name for field in fields(Directions)])
            each = Directions(**each)
        if not isinstance(each, Directions):
            raise ValueError(f"directions must be a Directions, or a list of them, not {given!r}.")
        each.check_views(views)
        parsed.append(each)
    if reduce == "max" and has_coordinates(parsed):
        raise ValueError("The largest of the views' coordinates would not turn with the image. Use 'mean' or 'median'.")
    outputs = [each.output for each in parsed]
    if len(outputs) > 1 and (None in outputs or len(set(outputs)) < len(outputs)):
        raise ValueError(f"Several Directions must each name an output of their own, not {outputs}.")
    return tuple(parsed)


def for_each_output(directions: Sequence[Directions], nest: Any, keys: Sequence[str]) -> dict[str, Directions]:
    """For those of the nest's tensors that have any."""
    found: dict[str, Directions] = {}
    for each in directions:
        name = "" if each.output is None else key_in(nest, each.output)
        if not (meant := [key for key in keys if is_within(key, name)]):
            known = listing(map(str, parts_of(nest) or ()))
            raise ValueError(f"Directions names the output {each.output!r}, and the model's are: {known}.")
        found |= dict.fromkeys(meant, each)
    return found
