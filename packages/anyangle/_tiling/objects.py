"""Joining the objects of overlapping tiles, so that each comes out once and whole."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anyangle._engine.frames import own_frame
from anyangle._objects.values import Objects
from anyangle._tensors import Pair
from anyangle._tiling.grid import Read, Tiles
from anyangle._views.boxes import axes_of, box_corners, box_ious, enclosing_boxes, mask_boxes, move_boxes
from anyangle._views.points import inverse, move_points
from anyangle._views.sets import View
from anyangle._views.warp import size_in_view, turn_maps

_SAME_OBJECT = 0.5
"""The IoU of two tiles' boxes, within the pixels that both tiles see."""
_NEAR_THE_EDGE = 0.01
"""Of the tile's side. A box that ends this close to a tile's edge may go on beyond it."""
_FRAME_WINDOW = 1024


@dataclass(frozen=True)
class Patches:
    """Masks that cover only their own boxes: thousands at a scene's size would not fit in memory."""

    boxes: Tensor
    masks: Sequence[Tensor]


@dataclass(frozen=True)
class SceneObjects:
    objects: Objects
    patches: Patches | None

    @staticmethod
    def of(objects: Objects) -> "SceneObjects":
        fields = {
            name: value.cpu() for name, value in objects.fields.items() if name not in ("masks", "keypoint_heatmaps")
        }
        boxed = Objects(objects.size, fields | {"boxes": objects.boxes.cpu().float(), "labels": objects.labels.cpu()})
        if "masks" not in objects.fields:
            return SceneObjects(boxed, None)
        masks = objects.solid_masks().cpu()
        boxes = mask_boxes(masks)
        crops = [mask[y0:y1, x0:x1].clone() for mask, (x0, y0, x1, y1) in zip(masks, boxes.tolist(), strict=True)]
        return SceneObjects(boxed, Patches(boxes, crops))

    def shifted(self, left: int, top: int, size: Pair) -> "SceneObjects":
        fields, step = dict(self.objects.fields), torch.tensor([left, top])
        fields["boxes"] = move_boxes(lambda points: points + step, fields["boxes"])
        if "keypoints" in fields and len(self.objects):
            fields["keypoints"] = torch.cat((fields["keypoints"][..., :2] + step, fields["keypoints"][..., 2:]), -1)
        patches = self.patches and Patches(self.patches.boxes + step.repeat(2), self.patches.masks)
        return SceneObjects(Objects(size, fields), patches)

    def turned(self, view: View, keypoint_flip: Sequence[int] | None) -> "SceneObjects":
        move, patches = functools.partial(move_points, view, self.objects.size), self.patches
        if patches is not None:
            patches = Patches(move_boxes(move, patches.boxes), [turn_maps(view, mask) for mask in patches.masks])
        return SceneObjects(self.objects.turned(view, keypoint_flip), patches)

    def to_dict(self) -> dict[str, Any]:
        masks = {"masks": list(self.patches.masks), "mask_boxes": self.patches.boxes} if self.patches else {}
        return {**self.objects.fields, **masks}


def scene_objects(
    detect: Callable[[Tensor], Objects],
    read: Read,
    size: Pair,
    tiles: Tiles,
    frames: Sequence[View] = (),
    keypoint_flip: Sequence[int] | None = None,
) -> SceneObjects:
    """Of one image. It is found in the scene's own frame among `frames`, and so turns exactly with the scene."""
    margins = [max(0, (length - _FRAME_WINDOW) // 2) for length in size]
    middle = [slice(margin, length - margin) for margin, length in zip(margins, size, strict=True)]
    frame = own_frame(read(*middle)[0], frames) if len(frames) > 1 else View()
    height, width = framed = size_in_view(frame, size)
    spans = [dict.fromkeys((span.start, span.stop) for span in _spans(tiles, length)) for length in framed]
    windows = torch.tensor([[x0, y0, x1, y1] for (y0, y1), (x0, x1) in itertools.product(*spans)])
    stored = move_boxes(functools.partial(move_points, inverse(frame), framed), windows)
    found = [
        SceneObjects.of(detect(turn_maps(frame, read(slice(y0, y1), slice(x0, x1))[0]))).shifted(left, top, framed)
        for (left, top, _, _), (x0, y0, x1, y1) in zip(windows.tolist(), stored.tolist(), strict=True)
    ]
    # The scene's own edges cut nothing off.
    is_inner = windows != torch.tensor([0, 0, width, height])
    inward = torch.tensor([1, 1, -1, -1]) * max(2.0, _NEAR_THE_EDGE * tiles.size)
    interiors = (windows + inward).where(is_inner, -inward * torch.inf)
    return _Joiner(found, windows, interiors).joined().turned(inverse(frame), keypoint_flip)


def _spans(tiles: Tiles, length: int) -> list[slice]:
    return [tiles.span(start, length) for start in tiles.starts(length)]


def _lie_within(boxes: Tensor, window: Tensor) -> Tensor:
    return (boxes[:, :2] >= window[:2]).all(1) & (boxes[:, 2:] <= window[2:]).all(1)


class _Joiner:
    def __init__(self, found: Sequence[SceneObjects], windows: Tensor, interiors: Tensor) -> None:
        self.found, self.windows, self.interiors = found, windows, interiors
        self.everything = Objects.joined([each.objects for each in found])
        counts = [len(each.objects) for each in found]
        self.members = torch.arange(sum(counts)).split(counts)
        self.tile_of = torch.repeat_interleave(torch.tensor(counts)).tolist()
        self.boxes = enclosing_boxes(self.everything.fields["boxes"])
        self.is_whole = torch.cat(
            [_lie_within(self.boxes[own], each) for own, each in zip(self.members, interiors, strict=True)]
        )

    def _neighbours(self) -> Iterator[tuple[int, int, Tensor]]:
        """Pairs of tiles, and the pixels that both see. Tiles that only touch share the strip along their border."""
        for tile, window in enumerate(self.windows):
            low, high = self.windows[:, :2].maximum(window[:2]), self.windows[:, 2:].minimum(window[2:])
            for other in (low <= high).all(1).nonzero()[:, 0].tolist():
                if other > tile:
                    yield tile, other, torch.cat((low[other], high[other])).double()

    def _groups(self) -> list[list[int]]:
        """Each has at most one detection from each tile. A lone sliver of what another tile saw whole is left out."""
        links: list[tuple[float, int, int]] = []
        labels, is_sliver = self.everything.labels, torch.zeros_like(self.is_whole)
        for tile, other, shared in self._neighbours():
            ours, theirs = self.members[tile], self.members[other]
            for own, beside in ((ours, other), (theirs, tile)):
                is_sliver[own] |= ~self.is_whole[own] & _lie_within(self.boxes[own], self.interiors[beside])
            ious = box_ious(*(self._seen_in(each, shared) for each in (ours, theirs)))
            rows, columns = ((ious > _SAME_OBJECT) & (labels[ours, None] == labels[theirs])).nonzero().unbind(1)
            # Of two candidates, the one with the like score is the same detection.
            scores = self.everything.scores
            strength = ious[rows, columns] * scores[ours[rows]].minimum(scores[theirs[columns]])
            links += zip((-strength).tolist(), ours[rows].tolist(), theirs[columns].tolist(), strict=True)
        group_of = [[index] for index in range(len(self.tile_of))]
        for _, one, another in sorted(links):
            first, second = group_of[one], group_of[another]
            if {self.tile_of[index] for index in first}.isdisjoint(self.tile_of[index] for index in second):
                first += second
                for index in second:
                    group_of[index] = first
        slivers = is_sliver.tolist()
        return [
            group for index, group in enumerate(group_of) if group[0] == index and not all(slivers[i] for i in group)
        ]

    def _seen_in(self, members: Tensor, shared: Tensor) -> Tensor:
        """Their boxes within a window. Across a window of no width, a box that reaches it has a width of one."""
        boxes, is_flat = self.boxes[members], (shared[2:] == shared[:2]).double()
        reach = is_flat * 2 * max(2.0, _NEAR_THE_EDGE * float((self.windows[0, 2:] - self.windows[0, :2]).max()))
        is_near = (boxes[:, :2] <= shared[2:] + reach) & (boxes[:, 2:] >= shared[:2] - reach)
        clipped = boxes.clamp(shared[:2].repeat(2), shared[2:].repeat(2))
        return torch.cat((clipped[:, :2], clipped[:, 2:] + is_flat * is_near), 1)

    def joined(self) -> SceneObjects:
        scores, is_whole = self.everything.scores.tolist(), self.is_whole.tolist()
        groups = [sorted(group, key=lambda i: (not is_whole[i], -scores[i], i)) for group in self._groups()]
        groups.sort(key=lambda group: -scores[group[0]])
        # A tile that saw the object whole speaks for it. Otherwise it is the union of its parts.
        parts = [group[:1] if is_whole[group[0]] else group for group in groups]
        objects = self.everything.rows(torch.tensor([group[0] for group in groups], dtype=torch.long))
        for place, group in enumerate(parts):
            if len(group) > 1:
                objects.fields["boxes"][place] = _box_around(self.everything.fields["boxes"][group])
        patches = [each.patches for each in self.found if each.patches is not None]
        if not patches:
            return SceneObjects(objects, None)
        boxes, masks = torch.cat([each.boxes for each in patches]), [mask for each in patches for mask in each.masks]
        united = [_mask_around(boxes[group], [masks[index] for index in group]) for group in parts]
        corners = torch.tensor([box for box, _ in united], dtype=torch.long).reshape(-1, 4)
        return SceneObjects(objects, Patches(corners, [mask for _, mask in united]))


def _box_around(boxes: Tensor) -> Tensor:
    """A rotated one keeps the angle of the first."""
    if boxes.shape[1] == 4:
        return torch.cat((boxes[:, :2].amin(0), boxes[:, 2:].amax(0)))
    axes = axes_of(boxes[0, 4].double())
    low, high = (box_corners(boxes).flatten(0, 1) @ axes.T).aminmax(dim=0)
    return torch.cat(((low + high) / 2 @ axes, high - low, boxes[0, 4:]))


def _mask_around(boxes: Tensor, masks: Sequence[Tensor]) -> tuple[list[int], Tensor]:
    left, top, right, bottom = whole = _box_around(boxes).tolist()
    united = torch.zeros(bottom - top, right - left, dtype=torch.bool)
    for (x0, y0, x1, y1), mask in zip(boxes.tolist(), masks, strict=True):
        united[y0 - top : y1 - top, x0 - left : x1 - left] |= mask
    return whole, united
