"""Hugging Face's DETR family: a fixed number of queries, with boxes as fractions of the unpadded image."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anyangle._checks import check_images, listing
from anyangle._hosts.detectors.base import Detectors, Parts, Request, Shot
from anyangle._objects.merge import Limits
from anyangle._objects.values import MAIN, Objects
from anyangle._structure import matches
from anyangle._tensors import Pair
from anyangle._views.boxes import mask_boxes
from anyangle._views.grids import size_of
from anyangle._views.sets import View
from anyangle._views.warp import size_in_view

_NEVER = -1e4
"""The logit of a score of zero. It is finite in half precision."""
_MASK_STRIDE = 4


@dataclass(frozen=True)
class _Call(Request):
    padded: Pair
    """The size of the batch that the image came in."""
    return_dict: bool | None
    last: list[Any]
    """The class of the host's latest output, and its logits' shape and type, which the merged one takes over."""

    def in_view(self, view: View) -> "_Call":
        return replace(self, size=size_in_view(view, self.size))


class HuggingFaceDetectors(Detectors):
    def shots(  # type: ignore[override]
        self, pixel_values: Any, pixel_mask: Any = None, *others: Any, return_dict: bool | None = None, **options: Any
    ) -> list[Shot]:
        given = {f"argument {place}": value for place, value in enumerate(others, 3)} | options
        if refused := [name for name, value in given.items() if value is not None and value is not False]:
            raise ValueError(
                f"In eval mode the wrapper takes pixel_values and pixel_mask, and not {listing(refused)}: queries do "
                "not correspond between views. For a loss or hidden states, call revert_model first."
            )
        check_images(pixel_values)
        padded, shots = size_of(pixel_values), []
        for row, image in enumerate(pixel_values):
            if pixel_mask is not None:
                left, top, right, bottom = mask_boxes(pixel_mask[row, None] != 0)[0].tolist()
                image = image[:, top:bottom, left:right]
            shots.append(Shot(image, _Call(size_of(image), padded, return_dict, [])))
        return shots

    def alone(self, image: Tensor) -> Shot:
        return self.shots(image[None])[0]

    def batch_shots(self, batch: Any) -> list[Shot]:
        if isinstance(batch, Mapping):
            return self.shots(batch["pixel_values"], batch.get("pixel_mask"))
        return [self.alone(shot.image) for shot in super().batch_shots(batch)]

    def detect(self, model: Any, plain: Callable[..., Any], shot: Shot) -> Parts:
        output, (height, width) = plain(shot.image[None], return_dict=True), shot.request.size
        if "pred_boxes" not in output:
            raise TypeError(f"{type(model).__name__} gives no pred_boxes, as the DETR family does. Wrap a function.")
        logits = output.logits[0].float()
        shot.request.last[:] = type(output), logits.shape, output.logits.dtype
        if _has_softmax(model, logits.shape[1]):
            scores, labels = logits.softmax(1)[:, :-1].max(1)
            queries = torch.arange(len(logits), device=logits.device)
        else:
            scores, places = logits.sigmoid().flatten().topk(len(logits))
            queries, labels = places // logits.shape[1], places % logits.shape[1]
        centres, sides = (output.pred_boxes[0, queries].float() * logits.new_tensor([width, height] * 2)).split(2, 1)
        fields = {"boxes": torch.cat((centres - sides / 2, centres + sides / 2), 1), "scores": scores, "labels": labels}
        if output.get("pred_masks") is not None:
            fields["masks"] = output.pred_masks[0, queries].float().sigmoid()
        return {MAIN: Objects((height, width), fields).resized((height, width), _mask_size((height, width)))}

    def output(self, model: Any, found: Sequence[Parts], shots: Sequence[Shot]) -> Any:
        call = shots[0].request
        kind, shape, dtype = call.last
        rows = [_encoded(parts[MAIN], shape, _has_softmax(model, shape[1]), call.padded) for parts in found]
        output = kind(**{name: torch.stack([row[name] for row in rows]).to(dtype) for name in rows[0]})
        as_dict = model.config.return_dict if call.return_dict is None else call.return_dict
        return output if as_dict else output.to_tuple()

    def limits(self, model: Any) -> Limits:
        return Limits(0.0, 0)

    def backbone(self, model: Any) -> nn.Module | None:
        """The outer ones also want the padding mask."""
        for name, module in model.named_modules():
            if matches(name, ("*backbone", "*backbone.*")):
                parameters = inspect.signature(module.forward).parameters.values()
                if sum(each.default is each.empty and each.kind < each.VAR_POSITIONAL for each in parameters) == 1:
                    return module
        return None


def _has_softmax(model: Any, classes: int) -> bool:
    """DETR has a last class for "no object". Its successors score each class alone."""
    return classes == model.config.num_labels + 1


def _mask_size(size: Pair) -> Pair:
    return math.ceil(size[0] / _MASK_STRIDE), math.ceil(size[1] / _MASK_STRIDE)


def _encoded(objects: Objects, shape: Sequence[int], has_softmax: bool, padded: Pair) -> dict[str, Tensor]:
    """One query for each object, whose logits give its score back. The remaining queries hold nothing."""
    scores, (height, width), spare = objects.scores, objects.size, shape[0] - len(objects)
    logits = scores.new_full(tuple(shape), _NEVER)
    logits[torch.arange(len(objects)), objects.labels] = scores.logit().clamp(_NEVER, -_NEVER)
    if has_softmax:
        logits[:, -1] = 0
    low, high = (objects.fields["boxes"] / scores.new_tensor([width, height] * 2)).split(2, 1)
    row = {"logits": logits, "pred_boxes": F.pad(torch.cat(((low + high) / 2, high - low), 1), (0, 0, 0, spare))}
    if (masks := objects.fields.get("masks")) is not None:
        rows, columns = (whole - own for whole, own in zip(_mask_size(padded), size_of(masks), strict=True))
        row["pred_masks"] = F.pad(masks, (0, columns, 0, rows, 0, spare)).logit(1e-7)
    return row
