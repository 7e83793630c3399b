"""Channels whose meaning turns with the image: classes that change places, and vectors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from anyangle._checks import check_choice, listing
from anyangle._ensemble.views import View, registered_pair
from anyangle._tensors import constant

Groups = Sequence[Sequence[int]]

_GROUP_SIZES = {"mirror": (2,), "half_turn": (2,), "quarter_turn": (2, 4), "vectors": (2, 3)}


@dataclass(frozen=True)
class Directions:
    """Which channels of an output depend on the image's orientation.

    Args:
        mirror: Pairs of classes that a left-right mirror swaps, such as left and right hands.
        quarter_turn: Cycles of two or four classes, in which an anticlockwise quarter turn makes each the next.
        half_turn: Pairs that a half turn swaps, such as 6 and 9, for views without quarter turns.
        vectors: The (x, y) or (x, y, z) channels of each vector. x points right, and z out of the image.
        y_axis: Whether the y of those vectors points `"down"` or `"up"`.
        output: The key or index of the output that is meant, where a model gives several. By default, all.
    """

    mirror: Groups = ()
    quarter_turn: Groups = ()
    half_turn: Groups = ()
    vectors: Groups = ()
    y_axis: str = "down"
    output: str | int | None = None

    def __post_init__(self) -> None:
        for name, sizes in _GROUP_SIZES.items():
            object.__setattr__(self, name, _checked_groups(name, getattr(self, name), sizes))
        check_choice("y_axis", self.y_axis, ("down", "up"))
        if not isinstance(self.output, str | int | None):
            raise ValueError(f"output must be a key or an index, not {self.output!r}.")
        classes = _channels(self.mirror) | _channels(self.quarter_turn) | _channels(self.half_turn)
        if not classes and not self.vectors:
            raise ValueError("Directions names no channel.")
        if shared := classes & _channels(self.vectors) or _channels(self.quarter_turn) & _channels(self.half_turn):
            raise ValueError(f"Channels {sorted(shared)} have two meanings in {self}.")

    def check_views(self, views: Sequence[View]) -> None:
        if any(registered_pair(name)[1] for view in views for name in view.registered):
            raise ValueError("Directions cannot tell what a registered view does to a class or a vector.")
        if self.vectors and any(view.scale != 1 for view in views):
            raise ValueError("Scaled views would change a flow's length and not a normal's, so vectors refuse them.")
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

    def reverse(self, view: View, output: Tensor) -> Tensor:
        """A view's channels, as they are meant in the image's own frame."""
        highest = max(max(_channels(getattr(self, name)), default=0) for name in _GROUP_SIZES)
        if output.ndim < 2 or output.shape[1] <= highest:
            raise ValueError(
                f"Directions names channel {highest}, but an output has shape {tuple(output.shape)}. "
                "If the model gives several, say which is meant, with output=."
            )
        sources = tuple(self._becomes(channel, view) for channel in range(output.shape[1]))
        output = output.index_select(1, constant(list, sources, torch.long, output.device))
        for x_channel, y_channel, *_ in self.vectors:
            x, y = _reversed_vector(view, output[:, x_channel], output[:, y_channel], self.y_axis == "up")
            places = constant(list, (x_channel, y_channel), torch.long, output.device)
            output = output.index_copy(1, places, torch.stack([x, y], 1))
        return output


def _reversed_vector(view: View, x: Tensor, y: Tensor, points_up: bool) -> tuple[Tensor, Tensor]:
    y = -y if points_up else y
    if view.tilt:
        cos, sin = math.cos(math.radians(view.tilt)), math.sin(math.radians(view.tilt))
        x, y = x * cos - y * sin, x * sin + y * cos
    for _ in range(view.turns):
        x, y = -y, x
    return -x if view.mirror else x, -y if points_up else y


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


def parse_directions(given: Any, views: Sequence[View]) -> tuple[Directions, ...]:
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
    outputs = [each.output for each in parsed]
    if len(outputs) > 1 and (None in outputs or len(set(outputs)) < len(outputs)):
        raise ValueError(f"Several Directions must each name an output of their own, not {outputs}.")
    return tuple(parsed)


def for_each_output(directions: Sequence[Directions], outputs: Any) -> list[Directions | None]:
    """One for each leaf of the nest of outputs."""
    if not directions or directions[0].output is None:
        return [next(iter(directions), None)] * len(tree_leaves(outputs))
    keyed = dict(
        outputs if isinstance(outputs, Mapping) else enumerate(outputs if isinstance(outputs, Sequence) else ())
    )
    by_key = {each.output: each for each in directions}
    if missing := [key for key in by_key if key not in keyed]:
        raise ValueError(
            f"Directions names the output {missing[0]!r}, and the model's are: {listing(map(str, keyed))}."
        )
    return [by_key.get(key) for key, value in keyed.items() for _ in tree_leaves(value)]
