"""Joining the objects of overlapping tiles, so that each comes out once and whole."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anyangle._engine.frames import own_frame
from anyangle._objects.values import Objects
from anyangle._tensors import Pair
from anyangle._tiling.grid import Read, Tiles
from anyangle._views.boxes import axes_of, box_corners, enclosing_boxes, mask_boxes, move_boxes, upright_ious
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
    return ((boxes[..., :2] >= window[..., :2]) & (boxes[..., 2:] <= window[..., 2:])).all(-1)


class _Joiner:
    def __init__(self, found: Sequence[SceneObjects], windows: Tensor, interiors: Tensor) -> None:
        self.found, self.windows, self.interiors = found, windows, interiors
        self.everything = Objects.joined([each.objects for each in found])
        counts = [len(each.objects) for each in found]
        self.members = torch.arange(sum(counts)).split(counts)
        self.tiles = torch.repeat_interleave(torch.tensor(counts))
        self.tile_of = self.tiles.tolist()
        self.boxes = enclosing_boxes(self.everything.fields["boxes"])
        self.is_whole = _lie_within(self.boxes, interiors[self.tiles])

    def _links_from(self, tile: int, is_sliver: Tensor) -> list[tuple[float, int, int]]:
        """Pairs of its detections and a later neighbour's that are one object. It marks its slivers too."""
        window, ours = self.windows[tile], self.members[tile]
        # The pixels that two tiles both see. Tiles that only touch share the strip along their border.
        shared = torch.cat((self.windows[:, :2].maximum(window[:2]), self.windows[:, 2:].minimum(window[2:])), 1)
        beside = (shared[:, :2] <= shared[:, 2:]).all(1).nonzero()[:, 0]
        is_sliver[ours] = ~self.is_whole[ours] & _lie_within(self.boxes[ours, None], self.interiors[beside]).any(1)
        theirs = torch.cat([ours[:0], *(self.members[other] for other in beside.tolist() if other > tile)])
        labels, scores = self.everything.labels, self.everything.scores
        rows, columns = (labels[ours, None] == labels[theirs]).nonzero().unbind(1)
        pairs = torch.stack((ours[rows], theirs[columns]))
        ious = upright_ious(*self._seen_in(pairs, shared[self.tiles[pairs[1]]].double()))
        # Of two candidates, the one with the like score is the same detection.
        strength, is_same = ious * scores[pairs].amin(0), ious > _SAME_OBJECT
        return list(zip((-strength[is_same]).tolist(), *pairs[:, is_same].tolist(), strict=True))

    def _groups(self) -> list[list[int]]:
        """Each has at most one detection from each tile. A lone sliver of what another tile saw whole is left out."""
        is_sliver = torch.zeros_like(self.is_whole)
        links = [
            link for tile, own in enumerate(self.members) if len(own) for link in self._links_from(tile, is_sliver)
        ]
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
        """Each box within its window. Across a window of no width, a box that reaches it has a width of one."""
        boxes, low, high = self.boxes[members], shared[:, :2], shared[:, 2:]
        is_flat = (high == low).double()
        reach = is_flat * 2 * max(2.0, _NEAR_THE_EDGE * float((self.windows[0, 2:] - self.windows[0, :2]).max()))
        is_near = (boxes[..., :2] <= high + reach) & (boxes[..., 2:] >= low - reach)
        return torch.cat((boxes[..., :2].clamp(low, high), boxes[..., 2:].clamp(low, high) + is_flat * is_near), -1)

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
