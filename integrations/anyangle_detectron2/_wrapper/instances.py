"""Merging the detections of several views into one for each object."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from detectron2.structures import BitMasks, Boxes, Instances, RotatedBoxes, pairwise_iou, pairwise_iou_rotated
from torch import Tensor


@dataclass(frozen=True)
class Limits:
    """The host's own, which hold for the merged detections too."""

    lowest_score: float
    most_detections: int


def scores_of(instances: Instances) -> Tensor:
    if instances.has("objectness_logits") and not instances.has("scores"):
        return instances.objectness_logits.float().sigmoid()
    return instances.scores.float()


def merge_instances(
    views: Sequence[Instances], weights: Tensor, sums: bool, iou_threshold: float, limits: Limits
) -> Instances:
    """An object's score is the highest of its weighted scores in the views, or their sum.

    Boxes and masks are averaged. Every other field comes from the view that counts most for that object.
    """
    if not any(map(len, views)):
        return views[0]
    everything = Instances.cat(list(views))
    scores = scores_of(everything)
    view_of = torch.repeat_interleave(torch.tensor([len(view) for view in views], device=scores.device))
    votes = scores * weights.to(scores)[view_of]
    box_field = next((name for name in ("pred_boxes", "proposal_boxes") if everything.has(name)), None)
    if box_field and everything.has("pred_masks") and not everything.get(box_field).nonempty().any():
        box_field = None  # Models that predict masks alone fill the boxes with zeros.
    boxes = everything.get(box_field) if box_field else BitMasks(everything.pred_masks).get_bounding_boxes()
    boxes = boxes.to(scores.device)
    classes = everything.pred_classes if everything.has("pred_classes") else torch.zeros_like(view_of)

    members = _group(boxes, classes, votes, view_of, iou_threshold)
    shares = votes[members].where(members >= 0, 0)
    totals = shares.sum(1).clamp(max=1) if sums else shares[:, 0]
    kept = totals.argsort(descending=True, stable=True)[: max(limits.most_detections, *map(len, views))]
    kept = kept[totals[kept] > limits.lowest_score]
    members, totals, shares = members[kept], totals[kept], shares[kept]
    shares = shares / shares.sum(1, keepdim=True)

    merged = everything[members[:, 0]]
    if merged.has("scores"):
        merged.scores = totals
    else:
        merged.objectness_logits = totals.logit(1e-7)
    if box_field and not merged.has("pred_keypoint_heatmaps"):  # A heatmap is relative to its own box.
        merged.set(box_field, _mean_boxes(boxes, members, shares))
    if merged.has("pred_masks"):
        _vote_on_masks(merged.pred_masks, everything.pred_masks, members, shares)
    return merged


def _group(boxes: Boxes, classes: Tensor, votes: Tensor, view_of: Tensor, iou_threshold: float) -> Tensor:
    """A row of indices for each object: its leading detection, and then at most one from each other view, or -1."""
    ious = pairwise_iou_rotated(boxes, boxes) if isinstance(boxes, RotatedBoxes) else pairwise_iou(boxes, boxes)
    matches = ((ious > iou_threshold) & (classes[:, None] == classes) & (view_of[:, None] != view_of)).cpu().numpy()
    order, views = votes.argsort(descending=True, stable=True).cpu().numpy(), view_of.cpu().numpy()
    is_free = np.ones(len(order), bool)
    rows = []
    for leader in order:
        if is_free[leader]:
            candidates = order[(matches[leader] & is_free)[order]]
            row = [leader, *candidates[np.unique(views[candidates], return_index=True)[1]]]
            is_free[row] = False
            rows.append(row + [-1] * (views.max() + 1 - len(row)))
    return torch.tensor(np.array(rows), device=votes.device)


def _mean_boxes(boxes: Boxes, members: Tensor, shares: Tensor) -> Boxes:
    values = boxes.tensor[members]
    if isinstance(boxes, RotatedBoxes):
        # One rectangle has four descriptions. Take the one nearest to the leader's.
        quarters = ((values[..., 4:] - values[:, :1, 4:]) / 90).round()
        sizes = values[..., 2:4].where(quarters % 2 == 0, values[..., 2:4].flip(-1))
        values = torch.cat((values[..., :2], sizes, values[..., 4:] - 90 * quarters), -1)
    return type(boxes)((values * shares[..., None]).sum(1))


def _vote_on_masks(leading: Tensor, masks: Tensor, members: Tensor, shares: Tensor) -> None:
    """Overwrite each leader's mask, within the rows that any member covers."""
    covered = masks.any(2).cpu()
    for mask, row, share in zip(leading, members.tolist(), shares.tolist(), strict=True):
        voters = [(index, amount) for index, amount in zip(row, share, strict=True) if index >= 0]
        rows = covered[[index for index, _ in voters]].any(0).nonzero()
        if share[0] <= 0.5 and len(rows):  # Otherwise the leader outvotes the rest.
            band = slice(int(rows[0]), int(rows[-1]) + 1)
            mask[band] = sum(masks[index, band] * amount for index, amount in voters) >= 0.5
