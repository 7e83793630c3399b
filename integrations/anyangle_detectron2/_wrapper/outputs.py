"""Mirroring and turning what a detector gives."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from detectron2.structures import Boxes, Instances, RotatedBoxes
from torch import Tensor

from anyangle.extend import View, apply_view, move_points, size_in_view
from anyangle_detectron2._geometry import move_boxes, move_rotated_boxes

Output = dict[str, Any]
"""For one image."""

INSTANCE_KEYS = ("instances", "proposals")
_MAP_FIELDS = ("pred_masks", "pred_keypoint_heatmaps")
_KEYPOINT_FIELDS = ("pred_keypoints", "pred_keypoint_heatmaps")


def turn_maps(view: View, maps: Tensor) -> Tensor:
    """Of shape (..., height, width)."""
    turned = apply_view(View(view.mirror, view.turns), maps.reshape(1, maps.shape[:-2].numel(), *maps.shape[-2:]))
    return turned.reshape(*maps.shape[:-2], *turned.shape[-2:]).contiguous()


def turn_output(view: View, output: Output, keypoint_flip: Sequence[int] | None) -> Output:
    turned: Output = {}
    for key, value in output.items():
        if isinstance(value, Instances) and key in INSTANCE_KEYS:
            turned[key] = turn_instances(view, value, keypoint_flip)
        elif key == "sem_seg":
            turned[key] = turn_maps(view, value)
        elif key == "panoptic_seg":
            turned[key] = turn_maps(view, value[0]), value[1]
        else:
            raise ValueError(
                f"The wrapper cannot turn the output {key!r}. It knows instances, proposals, sem_seg and panoptic_seg."
            )
    return turned


def turn_instances(view: View, instances: Instances, keypoint_flip: Sequence[int] | None = None) -> Instances:
    move = functools.partial(move_points, view, instances.image_size)
    fields = {}
    for name, value in instances.get_fields().items():
        if name in _KEYPOINT_FIELDS and view.mirror:
            if keypoint_flip is None or len(keypoint_flip) != value.shape[1]:
                raise ValueError(
                    f"A mirror swaps the model's {value.shape[1]} keypoints, and keypoint_flip is {keypoint_flip}."
                )
            value = value[:, list(keypoint_flip)]
        if isinstance(value, RotatedBoxes):
            value = RotatedBoxes(move_rotated_boxes(move, value.tensor))
        elif isinstance(value, Boxes):
            value = Boxes(move_boxes(move, value.tensor))
        elif name == "pred_keypoints":
            value = torch.cat((move(value[..., :2]), value[..., 2:]), -1)
        elif name in _MAP_FIELDS:
            value = turn_maps(view, value)
        elif not isinstance(value, Tensor) or value.ndim > 2:
            raise ValueError(f"The wrapper cannot tell how the field {name!r} turns with the image.")
        fields[name] = value
    return Instances(size_in_view(view, instances.image_size), **fields)
