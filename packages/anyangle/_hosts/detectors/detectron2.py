"""Detectron2's models take a list of dicts, and give `Instances`, semantic maps and panoptic segments."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from anyangle._hosts.detectors.base import Detectors, Parts, Shot
from anyangle._objects.merge import Limits
from anyangle._objects.values import MAIN, Objects
from anyangle._structure import is_a, is_within
from anyangle._tensors import Pair
from anyangle._values.nests import Turnable
from anyangle._views.grids import size_of
from anyangle._views.sets import View
from anyangle._views.warp import scaled_size, size_in_view

BACKBONES = ("detectron2.modeling.backbone.backbone.Backbone",)

_OUR_NAMES = {
    **{f"pred_{name}": name for name in ("boxes", "masks", "keypoints", "keypoint_heatmaps")},
    "pred_classes": "labels",
}
_THEIR_NAMES = {ours: theirs for theirs, ours in _OUR_NAMES.items()}


def bottom_up_networks(model: nn.Module) -> list[str]:
    """The names of the Detectron2 backbones in a model that hold no other, as an FPN does."""
    names = [name for name, module in model.named_modules() if is_a(module, BACKBONES)]
    return [name for name in names if not any(other != name and is_within(other, name) for other in names)]


@dataclass(frozen=True)
class _Fields(Turnable):
    """What a model takes beside an image of this size."""

    values: Mapping[str, Any]
    image_size: Pair

    def in_view(self, view: View) -> "_Fields":
        values, scaled = dict(self.values), scaled_size(size_in_view(view, self.image_size), view)
        wanted = values.get("height", self.image_size[0]), values.get("width", self.image_size[1])
        values["height"], values["width"] = size_in_view(view, wanted)
        if "proposals" in values:
            proposals = _as_objects(values["proposals"]).turned(View(view.mirror, view.turns))
            values["proposals"] = _as_instances(proposals.resized(scaled), "proposals")
        return _Fields(values, scaled)


class Detectron2Detectors(Detectors):
    def shots(self, batched_inputs: Any) -> list[Shot]:
        if not isinstance(batched_inputs, list | tuple) or not all(isinstance(each, dict) for each in batched_inputs):
            raise TypeError("A detector's batch is a list of dicts with an 'image', as its data loader gives.")
        return [Shot(each["image"], _Fields(each, size_of(each["image"]))) for each in batched_inputs]

    batch_shots = shots  # type: ignore[assignment]

    def alone(self, image: Tensor) -> Shot:
        return self.shots([{"image": image}])[0]

    def detect(self, model: Any, plain: Callable[..., Any], shot: Shot) -> Parts:
        (output,) = plain([{**shot.request.values, "image": shot.image}])
        for key in output.keys() - {MAIN, "proposals", "sem_seg", "panoptic_seg"}:
            raise ValueError(
                f"The wrapper cannot turn the output {key!r}. It knows instances, proposals, sem_seg and panoptic_seg."
            )
        return {key: _as_objects(value) if key in (MAIN, "proposals") else value for key, value in output.items()}

    def output(self, model: Any, found: Sequence[Parts], shots: Sequence[Shot]) -> Any:
        return [
            {key: _as_instances(part, key) if isinstance(part, Objects) else part for key, part in parts.items()}
            for parts in found
        ]

    def completed(self, model: Any, merged: Parts) -> Parts:
        if not is_a(model, ("detectron2.*.PanopticFPN",)):
            return merged
        from detectron2.modeling.meta_arch.panoptic_fpn import combine_semantic_and_instance_outputs

        segments = combine_semantic_and_instance_outputs(
            _as_instances(merged[MAIN], MAIN),
            merged["sem_seg"].argmax(0),
            model.combine_overlap_thresh,
            model.combine_stuff_area_thresh,
            model.combine_instances_score_thresh,
        )
        return {**merged, "panoptic_seg": segments}

    def limits(self, model: Any) -> Limits:
        def last(*names: str) -> Any:
            values = [vars(module)[name] for module in model.modules() for name in names if name in vars(module)]
            return max(values[-1], 0) if values else 0

        return Limits(last("test_score_thresh"), last("test_topk_per_image", "max_detections_per_image"))

    def backbone(self, model: Any) -> nn.Module | None:
        return model.get_submodule(names[0]) if len(names := bottom_up_networks(model)) == 1 else None

    def normalised(self, model: Any, image: Tensor) -> Tensor:
        return (image.to(model.pixel_mean.device) - model.pixel_mean) / model.pixel_std

    def has_keypoints(self, model: Any) -> bool:
        return any(is_a(module, ("detectron2.*.BaseKeypointRCNNHead",)) for module in model.modules())


def _as_objects(instances: Any) -> Objects:
    names = _OUR_NAMES | {"proposal_boxes": "boxes"}
    fields = {names.get(name, name): value for name, value in instances.get_fields().items()}
    if "boxes" in fields:
        fields["boxes"] = fields["boxes"].tensor
    if "scores" not in fields and "objectness_logits" in fields:
        fields["scores"] = fields["objectness_logits"].float().sigmoid()
    return Objects(tuple(instances.image_size), fields)


def _as_instances(objects: Objects, key: str) -> Any:
    from detectron2.structures import Boxes, Instances, RotatedBoxes

    fields: dict[str, Any] = dict(objects.fields)
    if "boxes" in fields:
        fields["boxes"] = (RotatedBoxes if fields["boxes"].shape[1] == 5 else Boxes)(fields["boxes"])
    if key == "proposals" and "objectness_logits" in fields:
        fields["objectness_logits"] = fields.pop("scores").logit(1e-7)
    names = _THEIR_NAMES | ({"boxes": "proposal_boxes"} if key == "proposals" else {})
    return Instances(objects.size, **{names.get(name, name): value for name, value in fields.items()})
