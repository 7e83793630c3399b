"""What a detector finds in one image, in a form that is the same for every host."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from anyangle._checks import listing
from anyangle._tensors import Pair
from anyangle._values.nests import Turnable
from anyangle._views.boxes import mask_boxes, move_boxes
from anyangle._views.grids import size_of
from anyangle._views.points import inverse, move_points
from anyangle._views.sets import View
from anyangle._views.warp import resized, size_in_view, turn_maps

MAIN = "instances"
"""The key of a detector's objects, among whatever else it finds."""

_MAPS = ("masks", "keypoint_heatmaps")
_FOR_EACH_KEYPOINT = ("keypoints", "keypoints_scores", "keypoint_heatmaps")


@dataclass(frozen=True)
class Objects:
    """Each field has a row for each object.

    `boxes` (n, 4 or 5), `masks` (n, ..., height, width) and `keypoints` (n, k, 2 or more) turn with the image.
    `scores`, `labels` and any other field of one or two axes do not.
    """

    size: Pair
    fields: Mapping[str, Tensor]

    @staticmethod
    def from_dict(found: object, size: Pair) -> "Objects":
        """From a detector's own dict, whose values may also be arrays or lists."""
        if not isinstance(found, Mapping) or not {"boxes", "scores", "labels"} <= found.keys():
            got = f"a dict of {listing(found)}" if isinstance(found, Mapping) else f"a {type(found).__name__}"
            raise TypeError(f"A detector must give a dict of boxes, scores and labels for an image, not {got}.")
        try:
            fields = {name: torch.as_tensor(value) for name, value in found.items() if value is not None}
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"A detector's fields must hold numbers, with labels as indices: {error}") from error
        boxes = fields["boxes"].reshape(0, 4) if fields["boxes"].shape == (0,) else fields["boxes"]
        fields["boxes"] = boxes if boxes.is_floating_point() else boxes.float()
        fields["labels"] = fields["labels"].long()
        if boxes.shape[1:] not in ((4,), (5,)) or any(each.shape[:1] != boxes.shape[:1] for each in fields.values()):
            shapes = {name: tuple(each.shape) for name, each in fields.items()}
            raise ValueError(f"Expected boxes (n, 4) or (n, 5), and n rows in every other field, not {shapes}.")
        if len(boxes) and not 0 <= fields["scores"].min() <= fields["scores"].max() <= 1:
            raise ValueError("A detector's scores must lie from 0 to 1. For logits, give their sigmoid.")
        return Objects(size, fields)

    @staticmethod
    def joined(parts: Sequence["Objects"]) -> "Objects":
        """Where a detector finds nothing, it may leave fields out."""
        parts = [part for part in parts if len(part)] or parts[:1]
        return Objects(
            parts[0].size, {name: torch.cat([part.fields[name] for part in parts]) for name in parts[0].fields}
        )

    def __len__(self) -> int:
        return len(next(iter(self.fields.values())))

    def rows(self, rows: Tensor | slice) -> "Objects":
        return Objects(self.size, {name: value[rows] for name, value in self.fields.items()})

    def changed(self, **fields: Tensor) -> "Objects":
        return Objects(self.size, {**self.fields, **fields})

    @property
    def scores(self) -> Tensor:
        return self.fields["scores"].float()

    @property
    def has_boxes(self) -> bool:
        """Models that predict masks alone leave the boxes out, or fill them with zeros."""
        return "boxes" in self.fields and ("masks" not in self.fields or bool(self.fields["boxes"].any()))

    @property
    def boxes(self) -> Tensor:
        return self.fields["boxes"] if self.has_boxes else mask_boxes(self.solid_masks()).float()

    @property
    def labels(self) -> Tensor:
        return self.fields.get("labels", torch.zeros_like(self.scores, dtype=torch.long))

    def solid_masks(self) -> Tensor:
        """Booleans (n, height, width), at the image's size."""
        masks = _at_size(self.fields["masks"], self.size).reshape(len(self), *self.size)
        return masks if masks.dtype == torch.bool else masks >= 0.5

    def turned(self, view: View, keypoint_flip: Sequence[int] | None = None) -> "Objects":
        move, fields = functools.partial(move_points, view, self.size), {}
        for name, value in self.fields.items():
            if name in _FOR_EACH_KEYPOINT and view.mirror and len(value):
                if keypoint_flip is None or len(keypoint_flip) != value.shape[1]:
                    raise ValueError(
                        f"A mirror swaps the model's {value.shape[1]} keypoints, and keypoint_flip is {keypoint_flip}."
                    )
                value = value[:, list(keypoint_flip)]
            if name == "boxes":
                value = move_boxes(move, value) if self.has_boxes else value
            elif name == "keypoints" and len(value):
                value = torch.cat((move(value[..., :2]), value[..., 2:]), -1)
            elif name in _MAPS and value.ndim > 2:
                value = turn_maps(view, value)
            elif len(value) and (not isinstance(value, Tensor) or value.ndim > 2):
                raise ValueError(f"The wrapper cannot tell how the field {name!r} turns with the image.")
            fields[name] = value
        return Objects(size_in_view(view, self.size), fields)

    def resized(self, size: Pair, mask_size: Pair | None = None) -> "Objects":
        """For the same image at another size. Masks come at that size too, unless they are given their own."""
        fields = dict(self.fields)
        if len(self) and size != self.size:
            factors = fields["boxes"].new_tensor([size[1] / self.size[1], size[0] / self.size[0]])
            fields["boxes"] = move_boxes(lambda points: points * factors.cpu(), fields["boxes"])
            if (points := fields.get("keypoints")) is not None:
                fields["keypoints"] = torch.cat((points[..., :2] * factors, points[..., 2:]), -1)
        if "masks" in fields:
            fields["masks"] = _at_size(fields["masks"], mask_size or size)
        return Objects(size, fields)


def _at_size(masks: Tensor, size: Pair) -> Tensor:
    if not len(masks):
        return masks.reshape(0, *masks.shape[1:-2], *size)
    if size_of(masks) == size:
        return masks
    soft = resized(masks.flatten(0, -3)[:, None].float(), size).reshape(*masks.shape[:-2], *size)
    return (soft if masks.is_floating_point() else soft >= 0.5).to(masks.dtype)


@dataclass(frozen=True)
class Found(Turnable):
    """By name: objects, maps of class scores (classes, height, width), or pairs of a map of segments and their list."""

    parts: Mapping[str, Any]
    keypoint_flip: Sequence[int] | None = None

    def in_view(self, view: View) -> "Found":
        def turned(part: Any) -> Any:
            if isinstance(part, Objects):
                return part.turned(View(view.mirror, view.turns), self.keypoint_flip)
            return turn_maps(view, part) if isinstance(part, Tensor) else (turn_maps(view, part[0]), part[1])

        return replace(self, parts={name: turned(part) for name, part in self.parts.items()})

    def reversed(self, view: View) -> "Found":
        return self.in_view(inverse(view))
