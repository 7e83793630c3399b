"""The objects in each image, as one COCO data set."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from anyangle.extend import (
    WRAPPER_KEY,
    Pair,
    SceneObjects,
    Tiles,
    box_corners,
    exact_frames,
    scene_objects,
)
from anyangle_cli._detecting import detected
from anyangle_cli._errors import printable
from anyangle_cli._predict.base import Predictor, running
from anyangle_cli._predict.results import Entry
from anyangle_cli._predict.writers import class_colours
from anyangle_cli._reading.bands import Scaled
from anyangle_cli._reading.scenes import opened

_LARGEST_WHOLE_SCENE = 2048
"""A larger raster is tiled: shrunk to the model's input, it would lose its objects."""


@dataclass
class ObjectPredictor(Predictor):
    threshold: float = 0.3
    summary = "detections.json"

    def answer(self, file: str) -> Entry:
        model = self.model

        def detect(values: Tensor) -> Any:
            with running(model), self.place.inference():
                objects = detected(model, values)
            return objects.rows(objects.scores >= self.threshold)

        with opened(self.folder.root, file, self.bands.stack) as scene:
            scaled = Scaled(scene, self.bands, model.channels)
            if self.tile or (not scene.is_photo and max(scene.size) > _LARGEST_WHOLE_SCENE):
                flip = getattr(getattr(model.network, WRAPPER_KEY, None), "keypoint_flip", None)
                tiles, frames = Tiles(self.tile or Tiles.size), exact_frames(model.network)
                found = scene_objects(
                    detect, lambda *window: scaled(*window).nan_to_num()[None], scene.size, tiles, frames, flip
                )
            else:
                found = SceneObjects.of(detect(scaled.whole()))
            return {"height": scene.size[0], "width": scene.size[1], "objects": _annotations(found)}

    def summarise(self, entries: Sequence[Entry], path: Path) -> None:
        """Classes count from 1, since tools take 0 for the background."""
        labels = self.model.labels
        used = {each["category_id"] for entry in entries for each in entry["objects"]}
        blanks = ("N/A", "__background__")
        indices = [index for index in range(labels.count) if labels.title(index) not in blanks or index in used]
        shift = int(0 in indices)
        categories = [{"id": index + shift, "name": labels.title(index), "supercategory": ""} for index in indices]
        images, annotations = [], list[dict[str, Any]]()
        for number, entry in enumerate(entries, 1):
            images.append(
                {"id": number, "file_name": entry["file"], "height": entry["height"], "width": entry["width"]}
            )
            for each in entry["objects"]:
                annotations.append(
                    {"id": len(annotations) + 1, "image_id": number, **each, "category_id": each["category_id"] + shift}
                )
        if points := max((len(each.get("keypoints", ())) // 3 for each in annotations), default=0):
            names = self.model.keypoint_names or [str(number) for number in range(1, points + 1)]
            categories = [category | {"keypoints": names, "skeleton": []} for category in categories]
        data = {"info": {"description": f"Predicted by {self.model.name}"}, "licenses": [], "images": images}
        path.write_text(json.dumps(data | {"annotations": annotations, "categories": categories}), encoding="utf-8")

    def preview(self, entry: Entry) -> tuple[Image.Image, str]:
        picture = super().preview(entry)[0].convert("RGB")
        pen, scale, colours = (
            ImageDraw.Draw(picture),
            picture.width / entry["width"],
            class_colours(self.model.classes + 1),
        )
        for each in reversed(entry["objects"]):
            left, top, width, height = each["bbox"]
            turn = -each.get("attributes", {}).get("rotation", 0)
            corners = box_corners(torch.tensor([[left + width / 2, top + height / 2, width, height, turn]]))[0] * scale
            colour = tuple(colours[each["category_id"] + 1].tolist())
            pen.polygon(corners.flatten().tolist(), outline=colour, width=2)
            if min(width, height) * scale > 24:
                title = printable(self.model.labels.title(each["category_id"]))
                pen.text((corners[0] + 3).tolist(), title, colour, stroke_width=1, stroke_fill="black")
        return picture, f"{len(entry['objects'])} object{'s' * (len(entry['objects']) != 1)}"


def _annotations(found: SceneObjects) -> list[dict[str, Any]]:
    """A rotated box is written as CVAT does: upright, with its clockwise angle among the attributes."""
    objects, annotations = found.objects, []
    for row in objects.scores.argsort(descending=True, stable=True).tolist():
        box, more = objects.boxes[row].double(), dict[str, Any]()
        if len(box) == 5:
            box, more = (
                torch.cat([box[:2] - box[2:4] / 2, box[2:4]]),
                {"attributes": {"rotation": round(-box[4].item() % 360, 2)}},
            )
        else:
            box = box.clamp(box.new_zeros(4), box.new_tensor(objects.size[::-1] * 2))
            box = torch.cat([box[:2], box[2:] - box[:2]])
        area = box[2:].prod().item()
        if found.patches is not None:
            mask = found.patches.masks[row]
            more["segmentation"], area = (
                _run_lengths(mask.numpy(), found.patches.boxes[row].tolist(), objects.size),
                int(mask.sum()),
            )
        if "keypoints" in objects.fields:
            points = objects.fields["keypoints"][row, :, :2].tolist()
            more |= {
                "keypoints": [value for x, y in points for value in (round(x, 2), round(y, 2), 2)],
                "num_keypoints": len(points),
            }
        answer = {"category_id": int(objects.labels[row]), "score": round(objects.scores[row].item(), 4)}
        annotations.append(
            answer
            | {"bbox": box.round(decimals=2).tolist(), "area": round(area, 2), "iscrowd": 0, "segmentation": []}
            | more
        )
    return annotations


def _run_lengths(patch: np.ndarray, box: Sequence[int], size: Pair) -> dict[str, Any]:
    """COCO's, down the whole image's columns, without ever holding that."""
    columns, rows = np.diff(np.pad(patch.T, ((0, 0), (1, 1)))).nonzero()
    changes, times = np.unique((columns + box[0]) * size[0] + rows + box[1], return_counts=True)
    counts = np.diff([0, *changes[times == 1], size[0] * size[1]]).tolist()  # A run may go on in the next column.
    return {"size": list(size), "counts": counts[:-1] if counts[-1] == 0 else counts}
