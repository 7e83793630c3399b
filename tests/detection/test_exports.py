"""Data sets as CVAT, Label Studio and Roboflow export them, from the file to the loss and the score."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import Boxes, Instances, RotatedBoxes, polygons_to_bitmask
from detectron2.utils.events import EventStorage
from PIL import Image
from pycocotools import mask as rle

from anyangle_detectron2 import RotationMapper, Trainer, register_dataset
from anyangle_detectron2._data.fitting import fit_to_datasets
from anyangle_detectron2._data.mapper import semantic_labels
from anyangle_detectron2._data.rotation import Turn
from small import add_grouping_category, arguments, config, detector, lazy_arguments, rewritten, run


def export(path, images, annotations=(), files=()):
    """One class, and blank images of 80×64 at these paths."""
    for file in (path, *files):
        file.parent.mkdir(parents=True, exist_ok=True)
    for file in files:
        Image.new("RGB", (80, 64)).save(file)
    data = {
        "images": [{"id": number, **image} for number, image in enumerate(images)],
        "annotations": [{"image_id": 0, "category_id": 1, **annotation} for annotation in annotations],
        "categories": [{"id": 1, "name": "cell"}],
    }
    path.write_text(json.dumps(data))
    return str(path)


def one_image(folder, *annotations):
    return register_dataset(export(folder / "data.json", [{"file_name": "a.png"}], annotations, [folder / "a.png"]))


def scores(name, dataset, folder, options=None, **fields):
    cfg = config(name, {"DATASETS.TEST": (dataset,), "OUTPUT_DIR": str(folder), **(options or {})})
    count = len(fields["pred_boxes"])
    found = Instances((64, 80), scores=torch.linspace(1, 0.5, count), pred_classes=torch.zeros(count).long(), **fields)
    evaluator = Trainer.build_evaluator(cfg, dataset)
    evaluator.reset()
    evaluator.process(DatasetCatalog.get(dataset), [{"instances": found}])
    return {task: values["AP"] for task, values in evaluator.evaluate().items()}


@pytest.mark.parametrize(
    ("annotations", "name", "image"),
    [
        ("result.json", "/data/upload/3/ab12-a.png", "images/ab12-a.png"),
        ("result.json", "../../label-studio/media/upload/3/a.png", "images/a.png"),
        ("result.json", "images\\3\\a.png", "images/a.png"),
        ("result.json", "/data/local-files/?d=day%201/a.png", "day 1/a.png"),
        ("result.json", "https://labels.invalid/day%201/a.png?token=1", "images/a.png"),
        ("result.json", "s3://bucket/day/a.png", "day/a.png"),
        ("result.json", "C:\\Users\\me\\50%25.png", "50%25.png"),
        ("annotations/instances_Train.json", "day/a.png", "images/Train/day/a.png"),
        ("annotations/instances_default.json", "a.png", "images/a.png"),
        ("annotations/instances_val2017.json", "a.png", "val2017/a.png"),
    ],
)
def test_images_are_found_where_the_export_put_them(annotations, name, image, tmp_path):
    dataset = export(tmp_path / annotations, [{"file_name": name}], files=[tmp_path / image])
    (record,) = DatasetCatalog.get(register_dataset(dataset))
    assert Path(record["file_name"]).samefile(tmp_path / image)


@pytest.mark.parametrize(
    ("names", "files", "message"),
    [
        (["/upload/1/a.png", "/upload/2/a.png"], ["a.png"], "both lead to"),
        (["/upload/1/a.png"], ["a.png", "images/a.png"], "may be .*a.png or .*a.png"),
        (["day/a.png"], ["day/b.png", "a.png"], "day/a.png does not exist"),
    ],
)
def test_an_image_is_never_guessed(names, files, message, tmp_path):
    images, files = [{"file_name": name} for name in names], [tmp_path / file for file in files]
    with pytest.raises(ValueError, match=message):
        register_dataset(export(tmp_path / "data.json", images, files=files))


@pytest.mark.parametrize("size", [{}, {"width": None, "height": None}, {"width": 0, "height": 0}, {"width": 64}])
def test_a_missing_size_is_that_of_the_image_as_it_is_shown(size, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (80, 64)).save(tmp_path / "a.jpg", exif=exif)
    (record,) = DatasetCatalog.get(register_dataset(export(tmp_path / "data.json", [{"file_name": "a.jpg", **size}])))
    assert (record["width"], record["height"]) == (64, 80)


def test_a_boxs_rotation_is_clockwise_about_its_centre(tmp_path):
    dataset = one_image(tmp_path, {"bbox": [20, 27, 40, 10], "segmentation": [], "attributes": {"rotation": 30}})
    (record,) = DatasetCatalog.get(dataset)

    def box(*steps, **options):
        return RotationMapper(True, steps, "RGB", **options)(record)["instances"].gt_boxes.tensor[0].tolist()

    across, down = 20 * np.sqrt(0.75) + 5 / 2, 20 / 2 + 5 * np.sqrt(0.75)
    assert box() == pytest.approx([40 - across, 32 - down, 40 + across, 32 + down])
    assert box(rotated_boxes=True) == pytest.approx([40, 32, 40, 10, -30])
    assert box(Turn((64, 80), 30)) == [20, 27, 60, 37]  # Turned back, it is the box that was drawn.
    upright, rotated = Boxes(torch.tensor([box()])), RotatedBoxes(torch.tensor([[40.0, 32, 40, 10, -30]]))
    assert scores("faster_rcnn", dataset, tmp_path, pred_boxes=upright) == pytest.approx({"bbox": 100})
    assert scores("rotated_rcnn", dataset, tmp_path, pred_boxes=rotated) == pytest.approx({"bbox": 100})


def painted(left, top, width, height):
    pixels = np.zeros((64, 80), np.uint8, order="F")
    pixels[top : top + height, left : left + width] = 1
    mask = {"size": [64, 80], "counts": rle.encode(pixels)["counts"].decode()}
    return {"bbox": [left, top, width, height], "segmentation": mask, "iscrowd": 1}


def test_cvats_painted_masks_are_objects_whose_boxes_are_turned_already(tmp_path):
    ellipse = {**painted(10, 10, 30, 20), "attributes": {"occluded": False, "rotation": 40}}
    crowd = {**painted(50, 10, 9, 9), "attributes": {"occluded": False, "is_crowd": True}}
    (record,) = DatasetCatalog.get(one_image(tmp_path, ellipse, crowd, painted(50, 30, 9, 9)))
    found = RotationMapper(True, [], "RGB", "bitmask")(record)["instances"]
    assert (found.gt_boxes.tensor.tolist(), found.gt_masks.tensor.sum()) == ([[10, 10, 40, 30]], 600)


@pytest.mark.parametrize(
    ("name", "annotations", "message"),
    [
        ("faster_rcnn", [painted(1, 1, 9, 9)], "every object is marked as a crowd"),
        ("faster_rcnn", [{"bbox": [1, 1, 9, 9], "ignore": True}], "every object is marked as a crowd or as ignored"),
        ("mask_rcnn", [painted(1, 1, 9, 9), {"bbox": [1, 1, 9, 9]}], "every mask is marked as a crowd"),
        ("mask_rcnn", [{"bbox": [1, 1, 9, 9], "segmentation": [[1, 1, 10, 10]]}], "has no segmentation"),
        ("semantic_fpn", [{**painted(1, 1, 9, 9), "ignore": 1}], "every mask is marked as ignored"),
        ("faster_rcnn", [], "nothing to train on"),
        ("lazy", [painted(1, 1, 9, 9)], "every object is marked as a crowd"),
    ],
)
def test_a_set_with_nothing_to_learn_is_refused(name, annotations, message, tmp_path):
    dataset, folder = one_image(tmp_path, *annotations), tmp_path / "run"
    flags = "--train", dataset, "--test", dataset
    with pytest.raises(ValueError, match=message):
        run(lazy_arguments(folder, *flags) if name == "lazy" else arguments(name, folder, *flags))


TRIANGLE = {"bbox": [5, 5, 30, 30], "segmentation": [[5, 5, 35, 5, 5, 35], [1, 1, 2, 2]]}


@pytest.mark.parametrize("no_mask", [None, [], [[]], [[45, 20, 75, 50]], [45, 20, 75, 50]])
def test_an_object_without_a_mask_counts_as_a_box_alone(no_mask, tmp_path):
    dataset = one_image(tmp_path, TRIANGLE, {"bbox": [45, 20, 30, 30], "segmentation": no_mask})
    (record,) = DatasetCatalog.get(dataset)
    truth = RotationMapper(True, [], "RGB", "polygon")(record)["instances"]
    assert truth.gt_has_mask.tolist() == [True, False]
    assert semantic_labels(record)[[10, 30, 60], [10, 60, 40]].tolist() == [1, 255, 0]
    masks = torch.zeros(2, 64, 80, dtype=torch.bool)
    masks[0], masks[1, 30:35, 50:55] = torch.tensor(polygons_to_bitmask(TRIANGLE["segmentation"][:1], 64, 80)), True
    found = scores("mask_rcnn", dataset, tmp_path, pred_boxes=truth.gt_boxes[[1, 0]], pred_masks=masks.flip(0))
    assert found == pytest.approx({"bbox": 100, "segm": 100})


def test_the_mask_head_learns_nothing_from_an_object_without_a_mask(tmp_path):
    (record,) = DatasetCatalog.get(one_image(tmp_path, TRIANGLE, {"bbox": [45, 20, 30, 30]}))
    model, given = detector().train(), RotationMapper(True, [], "RGB", "bitmask")(record)

    def mask_loss(flipped):
        masks = given["instances"].gt_masks.tensor
        masks[flipped] = ~masks[flipped]
        torch.manual_seed(0)
        with EventStorage(), torch.no_grad():
            return model([given])["loss_mask"]

    assert mask_loss([]) == mask_loss([1]) != mask_loss([0])


@pytest.mark.parametrize("name", ["faster_rcnn", "rotated_rcnn"])
def test_an_ignored_object_is_neither_trained_on_nor_scored(name, tmp_path):
    turned = {"bbox": [5, 5, 20, 10], "attributes": {"rotation": 180}, "ignore": 0}
    dataset = one_image(tmp_path, turned, {"bbox": [40, 20, 40, 40], "ignore": 1}, {"bbox": [0, 50, 9, 9], "ignore": 1})
    mapper = RotationMapper(True, [], "RGB", rotated_boxes=name == "rotated_rcnn")
    truth = mapper(DatasetCatalog.get(dataset)[0])["instances"].gt_boxes
    assert len(truth) == 1
    within = torch.tensor([[60.0, 40, 10, 10, 30] if mapper.rotated_boxes else [55.0, 35, 65, 45]])
    boxes = type(truth)(torch.cat([within, truth.tensor]))
    assert scores(name, dataset, tmp_path, pred_boxes=boxes) == pytest.approx({"bbox": 100})


def test_a_semantic_map_paints_a_crowd_and_ignores_an_ignored_object(tmp_path):
    (record,) = DatasetCatalog.get(one_image(tmp_path, painted(0, 0, 9, 9), {**painted(20, 20, 9, 9), "ignore": 1}))
    assert semantic_labels(record).diagonal()[[5, 15, 25]].tolist() == [1, 0, 255]


@pytest.mark.parametrize("name", ["faster_rcnn", "rotated_rcnn"])
@pytest.mark.parametrize(("limit", "expected"), [(150, 100), (100, 67 / 1.01)])
def test_ap_counts_as_many_detections_as_the_config_allows(name, limit, expected, tmp_path):
    places = torch.cartesian_prod(torch.arange(15.0), torch.arange(10.0)) * 5
    if name == "rotated_rcnn":
        found = RotatedBoxes(written := torch.cat([places + 2, torch.tensor([4, 2, 30]).expand(150, 3)], 1))
    else:
        found = Boxes(torch.cat([places, places + 4], 1))
        written = torch.cat([places, torch.full((150, 2), 4)], 1)
    dataset = one_image(tmp_path, *({"bbox": box} for box in written.tolist()))
    result = scores(name, dataset, tmp_path, {"TEST.DETECTIONS_PER_IMAGE": limit}, pred_boxes=found)
    assert result == pytest.approx({"bbox": expected})


@pytest.mark.parametrize("group", ["shapes", "near"])
def test_a_category_that_only_groups_the_others_is_no_class(group, dataset, tmp_path):
    grouped = rewritten(dataset, tmp_path / "grouped.json", lambda data: add_grouping_category(data, group))
    options = {"DATASETS.TRAIN": (grouped,), "DATASETS.TEST": (dataset,), "MODEL.ROI_HEADS.NUM_CLASSES": 80}
    cfg = fit_to_datasets(config(options=options))
    assert (cfg.MODEL.ROI_HEADS.NUM_CLASSES, cfg.MODEL.ANYANGLE.LABELS.THING_CLASSES) == (2, ["near", "far"])
    assert [each["category_id"] for each in DatasetCatalog.get(grouped)[2]["annotations"]] == [0, 1]


@pytest.mark.parametrize("parents", [("near", "near"), ("none", "near")])
def test_a_class_that_one_set_lacks_is_still_a_class(parents, dataset, tmp_path):
    def nest(data):
        for category, parent in zip(data["categories"], parents, strict=True):
            category["supercategory"] = parent

    def nest_and_thin(data):
        nest(data)
        data["annotations"] = [each for each in data["annotations"] if each["category_id"] == 7]

    train, test = rewritten(dataset, tmp_path / "a.json", nest), rewritten(dataset, tmp_path / "b.json", nest_and_thin)
    fit_to_datasets(
        config(options={"DATASETS.TRAIN": (train,), "DATASETS.TEST": (test,), "MODEL.ROI_HEADS.NUM_CLASSES": 80})
    )
    assert MetadataCatalog.get(test).thing_classes == ["near", "far"]
    assert DatasetCatalog.get(test)[2]["annotations"][0]["category_id"] == 1


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (Path.unlink, "3.png does not exist"),
        (lambda path: path.write_bytes(path.read_bytes()[:-500]), "Cannot read .*3.png"),
        (lambda path: Image.new("L", (48, 80)).save(path), "3.png is 48×80, and its annotations say 80×48.*EXIF"),
    ],
)
@pytest.mark.parametrize("use", ["train", "test", "evaluation", "lazy"])
def test_every_image_is_checked_before_the_first_step(spoil, message, use, dataset, tmp_path):
    spoil(shutil.copytree(Path(dataset).parent, tmp_path / "bad") / "3.png")
    bad, folder = str(tmp_path / "bad/annotations.json"), tmp_path / "run"
    flags = ["--train", bad] if use == "train" else ["--train", dataset, "--test", bad]
    flags += ["--eval-only"] * (use == "evaluation")
    with pytest.raises(ValueError, match=f"1 of 4 images cannot be used.\n.*{message}"):
        run(lazy_arguments(folder, *flags) if use == "lazy" else arguments("faster_rcnn", folder, *flags))
    assert not (folder / "config.yaml").exists()
