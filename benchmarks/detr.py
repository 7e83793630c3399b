"""Pretrained DETR on COCO photos: AP at the quarter turns, and time, without and with the wrapper."""

import argparse
import contextlib
import copy
import io
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import torch
import transformers
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor, nn

from anyangle import Route, calibrate, wrap_detector
from anyangle.extend import View, inverse, move_boxes, move_points, size_in_view

NAME = "facebook/detr-resnet-50"
SPLITS = ("train2017", "val2017")


class Remembered(nn.Module):
    """The rows that are not timed read each view's features from the one that is."""

    def __init__(self, body: nn.Module, kept: dict, reads: bool) -> None:
        super().__init__()
        self.body, self.kept, self.reads = body, kept, reads

    def forward(self, images: Tensor, **options: object) -> object:
        key = images.shape, images[0, :, ::16, ::16].numpy().tobytes()
        if not self.reads:
            self.kept[key] = self.body(images, **options)
        return self.kept[key]


def read_coco(root: Path, split: str) -> tuple[COCO, dict[int, Image.Image]]:
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO(root / "annotations" / f"instances_{split}.json")
    coco.dataset.setdefault("info", {})
    return coco, {key: Image.open(root / split / each["file_name"]).convert("RGB") for key, each in coco.imgs.items()}


def score(coco: COCO, detections: list[dict]) -> float:
    with contextlib.redirect_stdout(io.StringIO()):
        scorer = COCOeval(coco, coco.loadRes(detections), "bbox")
        scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    return 100 * scorer.stats[0]


def as_coco(found: dict[str, Tensor], view: View, size: tuple[int, int], image: int) -> Iterable[dict]:
    boxes = move_boxes(lambda points: move_points(inverse(view), size, points), found["boxes"]).tolist()
    for (x0, y0, x1, y1), label, value in zip(boxes, found["labels"].tolist(), found["scores"].tolist(), strict=True):
        yield {"image_id": image, "category_id": label, "score": value, "bbox": [x0, y0, x1 - x0, y1 - y0]}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("coco", type=Path, help="a folder with train2017, val2017 and annotations")
    parser.add_argument("--split", choices=SPLITS, default=SPLITS[1], help="the router is fitted on the other")
    options = parser.parse_args()
    processor = transformers.AutoImageProcessor.from_pretrained(NAME)
    plain, kept = transformers.AutoModelForObjectDetection.from_pretrained(NAME), {}

    def remembering(reads: bool) -> nn.Module:
        model = copy.deepcopy(plain)
        model.model = Remembered(model.model, kept, reads)
        return model

    routed = wrap_detector(copy.deepcopy(plain), Route(router="resnet18"))
    upright = read_coco(options.coco, SPLITS[options.split == SPLITS[0]])[1].values()
    calibrate(routed, (processor(photo, return_tensors="pt") for photo in upright))
    # Each row's model and turn. The wrapper is exact, so each photo meets it at one turn.
    timed = {
        "plain, upright": (plain, 0),
        '`Route(router="resnet18")`': (routed, None),
        "four views": (wrap_detector(remembering(False)), None),
    }
    rows = timed | {
        f'four views, `reduce="{reduce}"`': (wrap_detector(remembering(True), reduce=reduce), None)
        for reduce in ("confidence", "max", "mean")
    }
    rows |= {f"plain, at {90 * turns}°": (remembering(True), turns) for turns in (1, 2, 3)}
    coco, photos = read_coco(options.coco, options.split)
    detections, seconds = defaultdict(list), defaultdict(float)
    for place, (key, photo) in enumerate(photos.items()):
        pixels = processor(photo, return_tensors="pt").pixel_values
        kept.clear()
        for row, (model, turns) in rows.items():
            view = View(turns=place % 4 if turns is None else turns)
            size, turned = size_in_view(view, photo.size[::-1]), pixels.rot90(view.turns, (2, 3)).contiguous()
            start, output = time.perf_counter(), model(turned)
            seconds[row] += time.perf_counter() - start
            (found,) = processor.post_process_object_detection(output, 0.0, [size])
            detections[row] += as_coco(found, view, size, key)
    print(f"| DETR, {len(photos)} photos | box AP | time |\n|---|---|---|")
    for row in sorted(rows, key=lambda row: "plain" not in row):
        cost = f"{seconds[row] / seconds['plain, upright']:.2f}×" if row in timed else ""
        print(f"| {row} | {score(coco, detections[row]):.1f} | {cost} |")


if __name__ == "__main__":
    main()
