"""Merging the detections of several views into one for each object."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from anyangle._objects.values import Objects
from anyangle._views.boxes import box_ious


class Limits(NamedTuple):
    """The host's own, which hold for the merged detections too."""

    lowest_score: float = 0.0
    most_detections: int | None = None
    """It never cuts below the count of a single view."""


def merge_objects(
    views: Sequence[Objects], weights: Tensor, sums: bool, iou_threshold: float, limits: Limits
) -> Objects:
    """An object's score is the highest of its weighted scores in the views, or their sum.

    Boxes and masks are averaged. Every other field comes from the view that counts most for that object.
    """
    if not any(map(len, views)):
        return views[0]
    everything = Objects.joined(views)
    scores, boxes = everything.scores, everything.boxes
    view_of = torch.repeat_interleave(torch.tensor([len(view) for view in views]))
    votes = scores.cpu() * weights.float()[view_of]

    members = _group(boxes, everything.labels.cpu(), votes, view_of, iou_threshold)
    shares = votes[members].where(members >= 0, 0)
    totals = shares.sum(1).clamp(max=1) if sums else shares[:, 0]
    most = None if limits.most_detections is None else max(limits.most_detections, *map(len, views))
    kept = totals.argsort(descending=True, stable=True)[:most]
    kept = kept[totals[kept] > limits.lowest_score]
    members, totals, shares = (each[kept].to(scores.device) for each in (members, totals, shares))
    shares = shares / shares.sum(1, keepdim=True)

    merged = everything.rows(members[:, 0]).changed(scores=totals)
    if everything.has_boxes and "keypoint_heatmaps" not in merged.fields:  # A heatmap is relative to its own box.
        merged = merged.changed(boxes=_mean_boxes(boxes[members], shares))
    if "masks" in merged.fields:
        _average_masks(merged.fields["masks"], everything.fields["masks"], members, shares)
    return merged


def _group(boxes: Tensor, labels: Tensor, votes: Tensor, view_of: Tensor, iou_threshold: float) -> Tensor:
    """A row of indices for each object: its leading detection, and then at most one from each other view, or -1."""
    order = votes.argsort(descending=True, stable=True)
    if view_of[0] == view_of[-1]:
        return order[:, None]
    boxes, labels, view_of = boxes.cpu()[order], labels[order], view_of[order]
    matches = (box_ious(boxes, boxes) > iou_threshold) & (labels[:, None] == labels) & (view_of[:, None] != view_of)
    candidates: list[list[int]] = [[] for _ in order]
    for leader, other in matches.triu(1).nonzero().tolist():
        candidates[leader].append(other)
    indices, views, width = order.tolist(), view_of.tolist(), int(view_of.max()) + 1
    taken: set[int] = set()
    rows = []
    for leader, others in enumerate(candidates):
        if leader not in taken:
            best = {views[other]: other for other in reversed(others) if other not in taken}
            row = [leader, *(best[view] for view in sorted(best))]
            taken.update(row)
            rows.append([indices[place] for place in row] + [-1] * (width - len(row)))
    return torch.tensor(rows)


def _mean_boxes(boxes: Tensor, shares: Tensor) -> Tensor:
    if boxes.shape[2] == 5:
        # One rectangle has four descriptions. Take the one nearest to the leader's.
        quarters = ((boxes[..., 4:] - boxes[:, :1, 4:]) / 90).round()
        sizes = boxes[..., 2:4].where(quarters % 2 == 0, boxes[..., 2:4].flip(-1))
        boxes = torch.cat((boxes[..., :2], sizes, boxes[..., 4:] - 90 * quarters), -1)
    return (boxes * shares[..., None]).sum(1).to(boxes.dtype)


def _average_masks(leading: Tensor, masks: Tensor, members: Tensor, shares: Tensor) -> None:
    """Overwrite each leader's mask, within the rows that any member covers. Hard masks take a vote."""
    covered = masks.any(-1).reshape(len(masks), -1).cpu()
    for mask, row, share in zip(leading, members.tolist(), shares.tolist(), strict=True):
        voters = [(index, amount) for index, amount in zip(row, share, strict=True) if index >= 0]
        rows = covered[[index for index, _ in voters]].any(0).nonzero()
        is_soft = masks.is_floating_point()
        if len(rows) and (share[0] < 1 if is_soft else share[0] <= 0.5):  # Otherwise the leader outvotes the rest.
            band = slice(int(rows[0]), int(rows[-1]) + 1)
            mean = sum(masks[index, ..., band, :] * amount for index, amount in voters)
            mask[..., band, :] = mean if is_soft else mean >= 0.5
