"""Detectors through the command: predictions as COCO, and AP by angle."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from pycocotools import mask as rle
from pycocotools.coco import COCO
from torch import nn

from anyangle.extend import View, turned
from anyangle_cli import _models
from anyangle_cli._audit.precision import Detections, average_precision
from anyangle_cli._audit.truth import Truth, shape_of, truth_in
from anyangle_cli._labels import Labels
from anyangle_cli._models.base import Model, image_config
from anyangle_cli._predict.objects import _run_lengths
from cli_support import does, refuses

BOXES = {"a.png": [[30, 22, 30, 12], [44, 44, 12, 20]], "b.png": [[26, 30, 28, 10], [58, 28, 10, 24]]}
NAMES = ["red", "green"]


class Finder(nn.Module):
    """It finds a red and a green patch, but calls a red one green if it is taller than wide."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))

    def forward(self, image):
        masks = [(label, mask) for label, mask in enumerate(image[:2] > 0.5) if mask.any()]
        found = {"boxes": [], "scores": [], "labels": [], "masks": torch.zeros(0, *image.shape[1:]) > 0}
        for label, mask in masks:
            points = mask.nonzero().flip(1)
            low, high = points.amin(0), points.amax(0) + 1
            is_misread = label == 0 and (high - low).argmax() == 1
            found["boxes"].append([*low.tolist(), *high.tolist()])
            found["scores"].append(0.2 if is_misread else 0.9 - label / 10)
            found["labels"].append(1 if is_misread else label)
            found["masks"] = torch.cat([found["masks"], mask[None]])
        return found


@pytest.fixture(autouse=True)
def _files(monkeypatch):
    def named(name, *arguments, real=_models._named):
        if name != "finder":
            return real(name, *arguments)
        model = Model()
        model.network, model.task, model.labels = Finder(), "objects", Labels.named(NAMES)
        model.config = image_config(3, 0, {"mean": [0], "std": [1]})
        return model

    monkeypatch.setattr(_models, "_named", named)
    Path("data").mkdir()
    images, annotations = [], []
    for number, (file, boxes) in enumerate(BOXES.items()):
        pixels = np.random.default_rng(number).integers(0, 60, (80, 96, 3), np.uint8)
        for label, (x, y, width, height) in enumerate(boxes):
            pixels[y : y + height, x : x + width, label] = 255
            outline = [x, y, x + width, y, x + width, y + height, x, y + height]
            annotations.append(
                {"image_id": number, "category_id": 7 - label, "bbox": boxes[label], "segmentation": [outline]}
            )
        Image.fromarray(pixels).save(f"data/{file}")
        images.append({"id": number, "file_name": file})
    categories = [{"id": 7 - label, "name": name} for label, name in enumerate(NAMES)]
    Path("truth.json").write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))


def objects(folder):
    """By file: each one's name, box and mask."""
    coco = COCO(f"{folder}/detections.json")
    return {
        image["file_name"]: [
            (coco.cats[each["category_id"]]["name"], each["bbox"], each["segmentation"] and coco.annToMask(each))
            for each in coco.imgToAnns[number]
        ]
        for number, image in coco.imgs.items()
    }


@pytest.mark.parametrize("options", ["", "--recipe FME", "--recipe FME --tile 48"])
def test_predictions_are_a_coco_data_set(options):
    does(f"predict finder --data data --out out {options}")
    assert Path("out/previews.jpg").is_file()
    for file, found in objects("out").items():
        assert [(name, box) for name, box, _ in found] == list(zip(NAMES, BOXES[file], strict=True))
        with Image.open(f"data/{file}") as image:
            assert all(
                np.array_equal(mask, np.asarray(image)[..., band] > 127) for band, (*_, mask) in enumerate(found)
            )
    does("audit finder --data data --annotations out/detections.json --out report --angles 4")
    assert json.loads(Path("report/audit.json").read_bytes())["models"][0]["accuracy"]["upright"] == pytest.approx(1)


def test_ap_by_angle_without_and_with_the_wrapper():
    printed = does("audit finder --recipe FME --data data --annotations truth.json --out report --angles 8")
    assert "masks for 4" in printed
    plain, wrapped = json.loads(Path("report/audit.json").read_bytes())["models"]
    # Upright both classes are right. On its side, the red one is missed.
    assert plain["accuracy"]["turned"][::2] == pytest.approx([1, 0.5, 1, 0.5])
    assert wrapped["accuracy"]["turned"][::2] == pytest.approx([1] * 4)
    assert min(wrapped["accuracy"]["turned"]) > 0.4
    assert (plain["is_invariant"], wrapped["is_invariant"]) == (False, True)


def test_a_detectors_arithmetic_is_the_mean_over_images(monkeypatch):
    def forward(self, image, real=Finder.forward):
        torch.ones(1, image[0].numel()) @ torch.ones(image[0].numel(), 1)
        return real(self, image)

    monkeypatch.setattr(Finder, "forward", forward)
    Image.open("data/b.png").resize((48, 40)).save("data/b.png")
    does("audit finder --data data --out report --angles 4")
    cost = json.loads(Path("report/audit.json").read_bytes())["models"][0]["cost"]
    assert cost["flops"] == 96 * 80 + 48 * 40


def test_a_tilted_box_goes_around_the_mask_or_else_the_ellipse():
    box, view = {"bbox": [40, 45, 20, 10], "iscrowd": 0}, turned(View(), False, 45)
    masked = box | {"segmentation": [[40, 45, 60, 45, 60, 55, 40, 55]]}
    for annotation, half in ((masked, 15 / 2**0.5), (box, ((10**2 + 5**2) / 2) ** 0.5)):
        truth = truth_in(view, [shape_of(annotation, 0, (100, 100))], (100, 100))
        assert truth.boxes[0].tolist() == pytest.approx([50 - half] * 2 + [50 + half] * 2, abs=0.01)
    in_a_corner = shape_of({"bbox": [0, 0, 24, 24], "iscrowd": 0}, 0, (100, 100))
    assert truth_in(view, [in_a_corner], (100, 100)).is_ignored.tolist() == [True]


def test_ap_counts_more_than_a_hundred_objects():
    boxes = torch.arange(150.0)[:, None] * 10 + torch.tensor([0, 0, 8, 8])
    labels = torch.zeros(150, dtype=torch.long)
    assert average_precision([(Truth(boxes, labels, labels > 0), Detections(boxes, labels, labels + 0.5))]) > 0.999


@given(arrays(bool, (4, 3)), st.integers(0, 2), st.integers(0, 1), st.integers(0, 1))
def test_run_lengths_against_pycocotools(patch, left, top, below):
    whole = np.pad(patch, ((top, below), (left, 2 - left))).astype(np.uint8)
    packed = rle.frPyObjects(_run_lengths(patch, [left, top], whole.shape), *whole.shape)
    assert np.array_equal(rle.decode(packed), whole)


def test_a_wrapped_hugging_face_detector_is_saved_and_turns_with_its_files():
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_indices=[4])
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = transformers.DetrConfig(backbone_config=backbone, num_queries=4, num_labels=2, init_std=0.3, **sizes)
    transformers.DetrForObjectDetection(config).save_pretrained("theirs")
    transformers.DetrImageProcessor(size={"shortest_edge": 64, "longest_edge": 99}).save_pretrained("theirs")
    with Image.open("data/a.png") as image:
        image.transpose(Image.Transpose.ROTATE_90).save("data/b.png")
    does("convert hf:theirs --out wrapped")
    does("predict wrapped --data data --out out --threshold 0")
    upright, on_its_side = objects("out").values()
    assert upright
    for (name, (x, y, width, height), _), (other, box, _) in zip(upright, on_its_side, strict=True):
        assert (other, box) == (name, pytest.approx([y, 96 - x - width, height, width], abs=0.03))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("predict finder --data data --out out --uncertainty", "--uncertainty would be ignored"),
        ("predict finder --data data --out out --recipe Route(by=agreement)", "needs class scores"),
        ("audit finder --data data --out out --annotations none.json", "do not exist"),
        ("audit finder --data data --out out --masks data", "--masks does not suit"),
        ("train finder --data data --out out", "train_net"),
    ],
)
def test_bad_input_gives_one_line(tmp_path, line, message):
    refuses(message, *line.split(), leaving=tmp_path)
