"""From Pascal VOC through `train_net` to the `anyangle` command."""

import json
from pathlib import Path

import numpy as np
import pytest
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor
from PIL import Image

from anyangle_detectron2 import add_anyangle_config
from cli_support import succeeds
from small import arguments, lazy_arguments, run


def as_voc(dataset, folder):
    data = json.loads(Path(dataset).read_bytes())
    names = {category["id"]: category["name"] for category in data["categories"]}
    folder.mkdir()
    for image in data["images"]:
        objects = "".join(
            f"<object><name>{names[each['category_id']]}</name><bndbox><xmin>{x + 1}</xmin><ymin>{y + 1}</ymin>"
            f"<xmax>{x + width}</xmax><ymax>{y + height}</ymax></bndbox></object>"
            for each in data["annotations"]
            if each["image_id"] == image["id"]
            for x, y, width, height in [each["bbox"]]
        )
        (folder / image["file_name"]).with_suffix(".xml").write_text(f"<annotation>{objects}</annotation>")
        (folder / image["file_name"]).write_bytes(Path(dataset).with_name(image["file_name"]).read_bytes())
    return folder


def test_a_run_on_voc_is_audited_and_predicts_as_its_own_predictor(dataset, tmp_path):
    data, folder = as_voc(dataset, tmp_path / "voc"), tmp_path / "run"
    options = {"INPUT.MIN_SIZE_TEST": 0}
    run(arguments("faster_rcnn_small", folder, "--train", str(data), options=options))
    succeeds("predict", folder, "--data", data, "--out", tmp_path / "out", "--threshold", 0)
    written = json.loads((tmp_path / "out" / "detections.json").read_bytes())
    assert [category["name"] for category in written["categories"]] == ["far", "near"]

    cfg = add_anyangle_config(get_cfg())
    cfg.merge_from_file(str(folder / "config.yaml"))
    with Image.open(data / "0.png") as image:
        expected = DefaultPredictor(cfg)(np.asarray(image)[..., ::-1])["instances"]
    found = [each for each in written["annotations"] if each["image_id"] == 1]
    assert len(found) == len(expected) > 0
    assert [each["score"] for each in found] == pytest.approx(expected.scores.tolist(), abs=1e-4)
    assert found[0]["bbox"][:2] == pytest.approx(expected.pred_boxes.tensor[0, :2].tolist(), abs=0.01)

    report = ["--out", tmp_path / "report", "--angles", 8]
    succeeds("audit", folder, "--recipe", "FME", "--data", data, "--annotations", data, *report)
    plain, wrapped = json.loads((tmp_path / "report" / "audit.json").read_bytes())["models"]
    assert (plain["is_invariant"], wrapped["is_invariant"]) == (False, True)


@pytest.mark.parametrize("name", ["rotated_rcnn", "keypoint_rcnn", "lazy"])
def test_each_kind_of_object_is_written(name, dataset, rotated_dataset, tmp_path):
    data, folder = rotated_dataset if name == "rotated_rcnn" else dataset, tmp_path / "run"
    flags = "--train", data, "--test", data
    run(lazy_arguments(folder, *flags) if name == "lazy" else arguments(name, folder, *flags))
    image = Path(data).with_name("3.png")
    succeeds("predict", folder, "--recipe", "FME", "--data", image, "--out", tmp_path / "out", "--threshold", 0)
    written = json.loads((tmp_path / "out" / "detections.json").read_bytes())
    assert [category["name"] for category in written["categories"]] == ["near", "far"]
    field = {"rotated_rcnn": "attributes", "keypoint_rcnn": "keypoints", "lazy": "segmentation"}[name]
    assert written["annotations"][0][field]
