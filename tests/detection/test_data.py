"""Rotation augmentation, the mapper, and data sets as labelling tools save them."""

import math
import struct

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog, transforms
from detectron2.evaluation import COCOEvaluator
from detectron2.structures import Boxes, Instances
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.testing import assert_close

from anyangle_detectron2 import RandomTurn, RotationMapper, register_dataset
from anyangle_detectron2._data.coco import keypoint_flip_of
from anyangle_detectron2._data.evaluation import SemanticEvaluator
from anyangle_detectron2._data.mapper import semantic_labels
from anyangle_detectron2._data.rotation import Turn
from small import rewritten

angles = st.floats(0, 360) | st.sampled_from([0.0, 45.0, 90.0, 180.0, 270.0])


def centre_of(mass):
    rows, columns = np.indices(mass.shape) + 0.5
    return np.array([(columns * mass).sum(), (rows * mass).sum()]) / mass.sum()


@given(angles)
def test_pixels_labels_and_points_turn_together(degrees):
    image = np.zeros((60, 81), np.uint8)
    image[18:26, 43:55] = 255
    turn = Turn(image.shape, degrees)
    (point,) = turn.apply_coords(np.array([[49.0, 22.0]]))
    pixels, labels = turn.apply_image(image), turn.apply_segmentation(image)
    moved = complex(49 - 40.5, 30 - 22) * np.exp(1j * math.radians(degrees))
    np.testing.assert_allclose(point, np.array(pixels.shape[::-1]) / 2 + [moved.real, -moved.imag], atol=1e-9)
    np.testing.assert_allclose(centre_of(pixels), point, atol=0.05)
    np.testing.assert_allclose(centre_of(labels), point, atol=0.4)
    assert set(np.unique(labels)) == {0, 255}
    if degrees % 90 == 0:
        assert np.array_equal(pixels, np.rot90(image, int(degrees // 90)))
        assert np.array_equal(labels, pixels)


@given(angles)
def test_a_box_goes_around_its_turned_ellipse_and_a_rotated_box_gains_the_angle(degrees):
    turn, around = Turn((60, 81), degrees), np.linspace(0, 2 * math.pi, 2000)
    outline = turn.apply_coords(np.stack([30 + 20 * np.cos(around), 25 + 5 * np.sin(around)], 1))
    np.testing.assert_allclose(
        turn.apply_box(np.array([[10, 20, 50, 30]]))[0], [*outline.min(0), *outline.max(0)], atol=1e-3
    )
    *place, angle = turn.apply_rotated_box(np.array([[30.0, 25, 40, 10, 20]]))[0]
    np.testing.assert_allclose(place, [*turn.apply_coords(np.array([[30, 25]]))[0], 40, 10])
    assert -180 <= angle < 180
    assert abs((angle - 20 - degrees + 180) % 360 - 180) < 1e-6


def test_random_turns_cover_their_range_and_blank_corners_are_ignored():
    np.random.seed(0)
    image = np.zeros((20, 20, 3), np.uint8)
    assert {RandomTurn("quarter").get_transform(image).degrees for _ in range(40)} == {0, 90, 180, 270}
    assert len({RandomTurn().get_transform(image).degrees // 30 for _ in range(200)}) == 12
    inputs = transforms.AugInput(image, sem_seg=np.zeros((20, 20), np.uint8))
    while RandomTurn("any", -1)(inputs).degrees % 90 < 10:
        pass
    assert (inputs.sem_seg[0, 0], inputs.sem_seg[10, 10]) == (-1, 0)


@pytest.mark.parametrize("masks", ["polygon", "bitmask", None])
def test_the_mapper_keeps_every_label_on_the_turned_object(dataset, masks):
    record = DatasetCatalog.get(register_dataset(dataset))[1]
    steps = [transforms.HFlipTransform(50), Turn((70, 50), 200)]
    mapped = RotationMapper(True, steps, "RGB", masks, keypoints=True, keypoint_flip=[0, 2, 1], semantic=True)(record)
    bright, found = mapped["image"][0] > 128, mapped["instances"]
    rows, columns = bright.nonzero().T
    extent = torch.tensor([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]).float()
    assert_close(found.gt_boxes.tensor, extent, atol=2, rtol=0)
    assert ((mapped["sem_seg"] == 1) & bright).sum() / bright.sum() > 0.9
    assert found.has("gt_masks") == bool(masks)
    tip, left, right = found.gt_keypoints.tensor[0, :, :2]
    assert tip[1] > left[1]
    assert left[0] > right[0]  # Upside down, and still named as the object sees them.


def test_the_mapper_moves_rotated_boxes_as_detectron2_does(rotated_dataset):
    record = DatasetCatalog.get(register_dataset(rotated_dataset))[1]
    steps = [transforms.ResizeTransform(70, 50, 100, 120), transforms.HFlipTransform(120)]
    expected = transforms.TransformList(steps).apply_rotated_box(np.array([record["annotations"][0]["bbox"]]))
    actual = RotationMapper(True, steps, "RGB", rotated_boxes=True)(record)["instances"].gt_boxes.tensor
    assert_close(actual, torch.tensor(expected).float())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_a_labelling_tool_scores_like_a_clean_one(dataset, tmp_path, encoding):
    def loosen(data):
        del data["info"]
        data["categories"].reverse()
        data["categories"][0]["name"] = 7
        for image in data["images"]:
            image.update(file_name=f".\\{image['file_name']}", width=float(image["width"]))
        for annotation in data["annotations"]:
            del annotation["area"], annotation["iscrowd"], annotation["num_keypoints"]
            annotation.update(id=annotation["id"] - 1, keypoints=[str(value) for value in annotation["keypoints"]])
        del data["annotations"][0]["keypoints"]

    name = register_dataset(rewritten(dataset, tmp_path / "größe.json", loosen, encoding))
    assert MetadataCatalog.get(name).thing_classes == ["near", "7"]
    assert DatasetCatalog.get(name)[1]["annotations"][0]["keypoints"][2::3] == [0, 0, 0]
    mapper, evaluator = RotationMapper(True, [], "RGB"), COCOEvaluator(name)
    evaluator.reset()
    for record in DatasetCatalog.get(name):
        truth = mapper(record)["instances"]
        fields = {"pred_boxes": Boxes(truth.gt_boxes.tensor), "pred_classes": truth.gt_classes}
        evaluator.process(
            [record], [{"instances": Instances(truth.image_size, scores=torch.ones(len(truth)), **fields)}]
        )
    assert evaluator.evaluate()["bbox"]["AP"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.pop("categories"), "'categories' is missing"),
        (lambda data: data["categories"][0].update(name=None), "category 3 has no name"),
        (lambda data: data["images"][0].pop("file_name"), "'file_name' is missing"),
        (lambda data: data["annotations"][0]["segmentation"][0].append(1), "annotation 1 has a polygon with an odd"),
        (lambda data: data["annotations"][0].update(attributes={"rotation": "left"}), "rotation of annotation 1"),
        (lambda data: data["annotations"][0].update(bbox=[9] * 5, attributes={"rotation": 5}), "has two angles"),
        (lambda data: data["images"][0].update(width=math.inf), "the size of 0.png must be finite"),
        (lambda data: data["annotations"][0].update(bbox=[1, 2, math.nan, 4]), "bbox of annotation 1 must be finite"),
        (lambda data: data["images"][0].update(id=1), "two of its images share an id"),
        (lambda data: data["annotations"][1].update(category_id=9), "annotation 2 has the unknown category_id 9"),
        (lambda data: data["annotations"][0].update(bbox=[]), "annotation 1 has a bbox of 0 numbers"),
    ],
)
def test_a_broken_file_is_refused_with_its_cause(dataset, tmp_path, change, message):
    name = rewritten(dataset, tmp_path / "broken.json", change)
    with pytest.raises(ValueError, match=f"broken.json is not in COCO format: .*{message}"):
        register_dataset(name)
    assert name not in DatasetCatalog


@pytest.mark.parametrize(
    ("category", "expected"),
    [
        ({"keypoints": ["LeftEye", "nose", "RightEye"]}, [2, 1, 0]),
        ({"keypoints": ["r_wing", "l_wing", "tail"]}, [1, 0, 2]),
        ({"keypoints": ["a", "b", "c"], "keypoint_flip_map": [["a", "c"]]}, [2, 1, 0]),
        ({"keypoints": ["a", "b", "c"], "keypoint_flip_map": []}, [0, 1, 2]),
        ({"keypoints": ["a", "b", "c"]}, None),
    ],
)
def test_flip_maps_come_from_names_or_the_file_and_are_never_guessed(dataset, tmp_path, category, expected):
    name = rewritten(dataset, tmp_path / "points.json", lambda data: data["categories"][0].update(category))
    if expected:
        assert keypoint_flip_of([name]) == expected
    else:
        with pytest.raises(ValueError, match="no data set says which"):
            keypoint_flip_of([name])


def test_images_as_users_save_them(tmp_path):
    grey = np.random.default_rng(0).integers(0, 256, (12, 17), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(grey.astype(">u2") * np.array(257, ">u2")).save(tmp_path / "deep.tif")
    Image.fromarray(np.rot90(grey)).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(grey).convert("P").save(tmp_path / "palette.png")
    mapper = RotationMapper(False, [], "BGR")
    for path in tmp_path.iterdir():
        assert np.array_equal(mapper({"file_name": str(path)})["image"], np.stack([grey] * 3)), path.name
    (tmp_path / "cut.png").write_bytes((tmp_path / "deep.png").read_bytes()[:80])
    with pytest.raises(ValueError, match=r"cut.png"):
        mapper({"file_name": str(tmp_path / "cut.png")})


def tagged(path, *entries):
    """With EXIF entries of (tag, type, count, value) that Pillow would not write."""
    packed = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + packed + bytes(4)
    Image.fromarray(np.arange(6, dtype=np.uint8).reshape(2, 3)).save(path, exif=exif)
    return {"file_name": str(path)}


@pytest.mark.parametrize("entry", [(282, 2, 3, b"72"), (271, 11, 1, b"\0\0\x80?")], ids=["resolution", "make"])
def test_a_mistyped_exif_tag_does_not_stop_the_turn(entry, tmp_path):
    record = tagged(tmp_path / "phone.png", (274, 3, 1, b"\6"), entry)
    assert RotationMapper(False, [], "RGB")(record)["image"][0].tolist() == [[3, 0], [4, 1], [5, 2]]


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
def test_an_unreadable_orientation_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"phone\.png as an image: its EXIF data is damaged"):
        RotationMapper(False, [], "RGB")(tagged(tmp_path / "phone.png", (274, 5, 1, b"6")))


def test_semantic_scores(dataset):
    records, evaluator = DatasetCatalog.get(register_dataset(dataset)), SemanticEvaluator(dataset, 255)
    truths = [torch.tensor(semantic_labels(record)).long() for record in records]
    guesses = [truth.roll(3, 1) for truth in truths]
    evaluator.reset()
    evaluator.process(records, [{"sem_seg": torch.eye(3)[guess].permute(2, 0, 1)} for guess in guesses])
    truth, guess = (torch.cat([each.flatten() for each in maps]) for maps in (truths, guesses))
    ious = [
        ((truth == label) & (guess == label)).sum() / ((truth == label) | (guess == label)).sum() for label in range(3)
    ]
    assert evaluator.evaluate()["sem_seg"]["mIoU"] == pytest.approx(100 * sum(ious) / 3)
