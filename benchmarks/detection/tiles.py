"""`tiled` against SAHI, with one detector and the same tiles, on mosaics of test images. SAHI must be installed."""

import argparse
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from detectron2.data import DatasetCatalog
from detectron2.data.detection_utils import read_image
from sahi.models.base import DetectionModel
from sahi.predict import get_sliced_prediction
from sahi.prediction import ObjectPrediction

from anyangle import tiled, wrap_detector
from anyangle_cli._audit.precision import Detections, average_precision
from anyangle_cli._audit.truth import Truth
from anyangle_detectron2 import register_dataset
from rows import trained

sys.path.append(str(Path(__file__).parent.parent))
from timing import median_milliseconds

OVERLAP = 0.25
LAYOUTS = {"digits": (4, 7, 128), "bccd": (2, 6, 192)}
"""Images down and across, and a tile's side. At these sizes SAHI's tiles lie where ours do."""
SAHI_MERGES = [("GREEDYNMM", "IOS"), ("NMM", "IOS"), ("NMS", "IOS"), ("NMS", "IOU")]


def mosaics(annotations: Path, down: int, across: int, colours: str) -> Iterator[tuple[np.ndarray, Truth]]:
    records = DatasetCatalog.get(register_dataset(str(annotations)))
    for group in itertools.batched(records[: len(records) - len(records) % (down * across)], down * across):
        images = [read_image(record["file_name"], colours) for record in group]
        boxes, labels = [], []
        for place, record in enumerate(group):
            left, top = place % across * record["width"], place // across * record["height"]
            for each in record["annotations"]:
                x, y, width, height = each["bbox"]
                boxes.append([left + x, top + y, left + x + width, top + y + height])
                labels.append(each["category_id"])
        scene = np.vstack([np.hstack(row) for row in itertools.batched(images, across)])
        yield scene, Truth(torch.tensor(boxes), torch.tensor(labels), torch.tensor(labels) < 0)


def as_tensor(pixels: np.ndarray) -> torch.Tensor:
    return torch.tensor(pixels).permute(2, 0, 1)


def detect(model: torch.nn.Module, image: torch.Tensor) -> dict[str, torch.Tensor]:
    found = model([{"image": image}])[0]["instances"]
    return {"boxes": found.pred_boxes.tensor, "labels": found.pred_classes, "scores": found.scores}


class ForSahi(DetectionModel):
    def set_model(self, model: Callable) -> None:
        self.model = model

    def perform_inference(self, image: np.ndarray) -> None:
        self._original_predictions = self.model(as_tensor(image))

    def _create_object_prediction_list_from_original_predictions(self, shift_amount_list, full_shape_list) -> None:
        place = {"shift_amount": shift_amount_list[0], "full_shape": full_shape_list[0]}
        rows = zip(*(each.tolist() for each in self._original_predictions.values()), strict=True)
        self._object_prediction_list_per_image = [
            [ObjectPrediction(box, label, str(label), score=score, **place) for box, label, score in rows]
        ]


def by_sahi(function: Callable, side: int, merge: tuple[str, str], scene: np.ndarray) -> Detections:
    model, tiles = ForSahi(model=function, device="cpu"), (side, side, OVERLAP, OVERLAP)
    found = get_sliced_prediction(scene, model, *tiles, False, *merge, verbose=0).object_prediction_list
    columns = zip(*((each.bbox.to_xyxy(), each.category.id, each.score.value) for each in found), strict=True)
    return Detections(*map(torch.tensor, columns))


def by_us(function: Callable, side: int, views: str, scene: np.ndarray) -> Detections:
    (found,) = tiled(wrap_detector(function, views), as_tensor(scene)[None], side, OVERLAP)
    return Detections(found["boxes"], found["labels"], found["scores"])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="the folder that train.py filled")
    parser.add_argument("--split", choices=["val", "test"], default="test")
    args = parser.parse_args()
    for task, (down, across, side) in LAYOUTS.items():
        cfg, model = trained(args.work, task, "plain", f"{args.split}_0")
        scenes = list(mosaics(Path(cfg.DATASETS.TEST[0]), down, across, cfg.INPUT.FORMAT))
        function = functools.partial(detect, model)
        rows = {f"SAHI, {' by '.join(each)}": functools.partial(by_sahi, function, side, each) for each in SAHI_MERGES}
        rows |= {f"`tiled`, {views}": functools.partial(by_us, function, side, views) for views in ("c1", "c4")}
        times = median_milliseconds({row: functools.partial(run, scenes[0][0]) for row, run in rows.items()}, rounds=3)
        print(f"\n| {task}, {len(scenes)} mosaics | box AP | ms for a mosaic |\n|---|---|---|")
        for row, run in rows.items():
            precision = average_precision([(truth, run(scene)) for scene, truth in scenes])
            print(f"| {row} | {100 * precision:.1f} | {times[row]:.0f} |", flush=True)


if __name__ == "__main__":
    main()
