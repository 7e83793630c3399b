"""The arguments of one call: which of them are images, and what each becomes in a view."""

import copy
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anyangle._checks import check_images
from anyangle._dropout.branches import Branches
from anyangle._tensors import Pair, is_eager
from anyangle._values.layouts import PADDING, Layout, Layouts, look_up, with_last_axes_turning
from anyangle._values.nests import Turnable, leaves, replaced
from anyangle._values.padding import corners_of, rolled
from anyangle._views.grids import Lattice, size_of
from anyangle._views.sets import View, registered_pair
from anyangle._views.warp import apply_view


class Signature(NamedTuple):
    names: tuple[str, ...] = ()
    """Of the parameters that may be given by position."""
    layouts: Layouts = {}  # noqa: RUF012

    @staticmethod
    def of(method: Callable[..., Any], layouts: Layouts | None = None) -> "Signature":
        parameters = inspect.signature(method).parameters.values()
        return Signature(tuple(each.name for each in parameters if each.kind < each.VAR_POSITIONAL), layouts or {})


_UNNAMED = Signature()


def carries_metadata(tensor: Tensor) -> bool:
    """Such a subclass may not survive being joined or sliced along its batch."""
    return is_eager() and type(tensor) not in (Tensor, nn.Parameter, Branches) and bool(vars(tensor))


def without_metadata(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Tensor) if carries_metadata(tensor) else tensor


class Inputs:
    """The images are the first tensor of four or more axes.

    Attributes:
        maps: The layout of each tensor that turns: the images, and whatever has their height and width.
        tables: The other tensors that have a row for each image.
        is_whole: Whether each view needs a call of its own, on the whole batch.
    """

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any], signature: Signature = _UNNAMED) -> None:
        names = [*signature.names, *(f"args{place}" for place in range(len(signature.names), len(args)))]
        self.positional = names[: len(args)]
        self.arguments = dict(zip(names, args, strict=False))
        self.arguments |= {name: kwargs[name] for name in names if name in kwargs} | dict(kwargs)
        self.signature, self.leaves = signature, leaves(self.arguments)
        tensors = {key: leaf for key, leaf in self.leaves.items() if isinstance(leaf, Tensor)}
        stated = {key: look_up(signature.layouts, key, tensor.ndim) for key, tensor in tensors.items()}
        self.key = self._images_key(tensors, stated)
        self.maps = {self.key: stated[self.key] or with_last_axes_turning(tensors[self.key].ndim)}
        self.images = self.maps[self.key].to_planes(tensors[self.key])
        self.tables: list[str] = []
        self.padding: str | None = None
        for key, tensor in tensors.items():
            if key != self.key:
                self._place(key, tensor, stated[key])
        self.is_whole = (
            any(isinstance(leaf, Turnable) for leaf in self.leaves.values())
            or any(carries_metadata(tensor) for tensor in tensors.values())
            or not all(layout.has_batch for layout in self.maps.values())
        )

    def _images_key(self, tensors: dict[str, Tensor], stated: dict[str, Layout | None]) -> str:
        keys = [key for key, each in stated.items() if (each.is_map if each else tensors[key].ndim >= 4)]
        keys = [key for key in keys if stated[key] != PADDING]
        if not keys:
            if any(isinstance(leaf, torch.fx.Proxy) for leaf in self.leaves.values()):
                raise TypeError(
                    "torch.fx cannot trace the views of a converted model. For maps from inside a timm model, "
                    "create it with features_only=True. Otherwise convert nn.Sequential(extractor)."
                )
            check_images(next(iter(tensors.values() if tensors else self.arguments.values()), None))
        if len(keys) > 1:  # A mask or a gain for each channel may come first.
            keys = [key for key in keys if size_of(tensors[key]) != (1, 1)] or keys
            keys = [key for key in keys if tensors[key].is_floating_point()] or keys
        return keys[0]

    def _place(self, key: str, tensor: Tensor, layout: Layout | None) -> None:
        has_rows = tensor.ndim > 0 and tensor.shape[0] == self.count and (layout is None or layout.has_batch)
        if layout == PADDING:
            self.maps[key], self.padding = with_last_axes_turning(3), key
        elif layout is not None and layout.is_map:
            self.maps[key] = layout
        elif layout is None and tensor.ndim >= 2 + has_rows and size_of(tensor) == self.size:
            self.maps[key] = with_last_axes_turning(tensor.ndim, has_rows)
        elif layout is None and tensor.ndim >= 4 and has_rows and size_of(tensor) != (1, 1):
            raise ValueError(
                f"The argument {key!r} has shape {tuple(tensor.shape)}, and may be a second map, though the images "
                f"are {self.size[0]}×{self.size[1]}. Say where its axes are, as in layouts={{{key!r}: 'b c h w'}}."
            )
        elif has_rows:
            self.tables.append(key)

    @property
    def count(self) -> int:
        return self.images.shape[0]

    @property
    def size(self) -> Pair:
        return size_of(self.images)

    def call(self, network: Callable[..., Any], changes: Mapping[str, Any] | None = None) -> Any:
        """Call with these arguments, or with some of their leaves changed."""
        arguments = dict(replaced(self.arguments, changes or {}))
        return network(*[arguments.pop(name) for name in self.positional], **arguments)

    def changed(self, changes: Mapping[str, Any]) -> "Inputs":
        """With other leaves in the same roles."""
        inputs = copy.copy(self)
        inputs.arguments, inputs.leaves = replaced(self.arguments, changes), self.leaves | dict(changes)
        inputs.images = self.maps[self.key].to_planes(inputs.leaves[self.key])
        return inputs

    def only(self, names: Collection[str]) -> "Inputs":
        """Without the other arguments."""
        kept = {name: value for name, value in self.arguments.items() if name in names}
        args = [
            kept.pop(name) for place, name in enumerate(self.positional) if {*self.positional[: place + 1]} <= {*names}
        ]
        return Inputs(args, kept, self.signature)

    def rows(self, rows: slice | Tensor) -> "Inputs":
        keys = [*(key for key, layout in self.maps.items() if layout.has_batch), *self.tables]
        return self.changed({key: self.leaves[key][rows] for key in keys})

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> "Inputs":
        return self.changed({key: change(leaf) for key, leaf in self.leaves.items() if isinstance(leaf, Tensor)})

    def with_planes(self, change: Callable[[Tensor], Tensor]) -> "Inputs":
        """Apply a function of (batch, channels, height, width) to every map."""
        return self.changed({key: self._changed_map(key, change) for key in self.maps})

    def _changed_map(self, key: str, change: Callable[[Tensor], Tensor]) -> Tensor:
        layout, tensor = self.maps[key], self.leaves[key]
        return layout.from_planes(change(layout.to_planes(tensor)), tensor)

    def turned(self, view: View) -> "Inputs":
        return self.changed(self.in_view(view))

    def corners(self, view: View) -> Tensor | None:
        """Where each image of a padded batch starts, once the whole batch has turned."""
        if self.padding is None:
            return None
        if view.tilt or view.scale != 1:
            raise ValueError(f"A batch with the padding mask {self.padding!r} takes quarter turns and mirrors only.")
        return corners_of(apply_view(View(view.mirror, view.turns), self.leaves[self.padding][:, None]))

    def in_view(self, view: View, lattice: Lattice | None = None) -> dict[str, Any]:
        """The leaves that change. Views of one shape can be joined along the batch, unless `is_whole`."""
        corners, images = self.corners(view), self.leaves[self.key]

        def turned(key: str) -> Tensor:
            tensor, own_view = self.leaves[key], view
            is_image = key == self.key or (tensor.shape == images.shape and tensor.dtype == images.dtype)
            if not is_image and (view.adjustments or view.registered):  # A mask has no brightness.
                moves = tuple(name for name in view.registered if registered_pair(name)[1])
                own_view = replace(view, adjustments=(), registered=moves)

            def change(planes: Tensor) -> Tensor:
                planes = apply_view(own_view, planes, lattice, blends=is_image or planes.is_floating_point())
                return planes if corners is None else rolled(planes, corners, size_of(planes))

            return self._changed_map(key, change)

        changes = {key: turned(key) for key in self.maps} | {key: self.leaves[key] for key in self.tables}
        return changes | {key: leaf.in_view(view) for key, leaf in self.leaves.items() if isinstance(leaf, Turnable)}


def as_inputs(example: Any, signature: Signature) -> Inputs:
    """From what a user gives for one call: a tuple of arguments, a dict of keywords, or the one argument."""
    if isinstance(example, Mapping):
        return Inputs((), example, signature)
    return Inputs(example if isinstance(example, tuple) else (example,), {}, signature)
