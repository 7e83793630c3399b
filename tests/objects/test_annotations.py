"""One scene in each format gives the same objects."""

import json
import math
from pathlib import Path

import pytest
from PIL import Image

from anyangle_annotations import read_annotations

BOX = [10, 20, 30, 40]
YOLO_BOX = "0.125 0.4 0.15 0.4"


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (200, 100)).save(name)
        else:
            Path(name).write_bytes(content.encode())


def read(path, images=None):
    data = read_annotations(path, images, lambda image: (100, 200))
    assert all(Path(image["file_name"]).is_file() for image in data["images"])
    assert {(image["height"], image["width"]) for image in data["images"]} == {(100, 200)}
    names = {category["id"]: category["name"] for category in data["categories"]}
    return data, [each | {"name": names[each["category_id"]]} for each in data["annotations"]]


def voc(*objects, name="cell", size="<size><width>200</width><height>100</height></size>"):
    listed = "".join(f"<object><name>{name}</name>{each}</object>" for each in objects)
    return f"<annotation><filename>stale.jpg</filename>{size}{listed}</annotation>"


def voc_box(*edges):
    pairs = zip(("xmin", "ymin", "xmax", "ymax"), edges, strict=True)
    return f"<bndbox>{''.join(f'<{tag}>{edge}</{tag}>' for tag, edge in pairs)}</bndbox>"


COCO = {
    "images": [{"id": 5, "file_name": "a.jpg"}],
    "categories": [{"id": 9, "name": "cell"}],
    "annotations": [{"image_id": 5, "category_id": 9, "bbox": BOX}],
}
VOC = {"set/Annotations/a.xml": voc(voc_box(11, 21, 40, 60), voc_box(7, 7, 7, 7)), "set/JPEGImages/a.jpg": None}
YOLO = {"set/data.yaml": "names: [dust, cell]", "set/labels/val/a.txt": f"1 {YOLO_BOX}", "set/images/val/a.jpg": None}


@pytest.mark.parametrize(
    ("files", "path"),
    [
        ({"set/coco.json": json.dumps(COCO), "set/a.jpg": None}, "set/coco.json"),
        (VOC, "set"),
        (VOC, "set/Annotations"),
        (VOC | {"set/ImageSets/Main/val.txt": "\ufeffa  1\r\n\r\n"}, "set/ImageSets/Main/val.txt"),
        ({"set/a.xml": voc(voc_box("40.0", 60, " 11 ", 21), size=""), "set/a.JPG": None}, "set"),
        (YOLO, "set/labels/val"),
        (YOLO, "set/images/val"),
        ({"set/classes.txt": "cell\r\n", "set/a.txt": f"\ufeff0\t{YOLO_BOX} 0.9\r\n\r\n", "set/a.png": None}, "set"),
        (
            {"data.yaml": "names: {3: cell}", "val/labels/a.txt": f"3 {YOLO_BOX}", "val/images/a.jpg": None},
            "val",
        ),
    ],
    ids=["COCO", "VOC", "XML", "a split", "labelImg", "YOLO", "its images", "Darknet", "Roboflow"],
)
def test_each_form_gives_the_same_box(files, path):
    write(files)
    _, (found,) = read(path)
    assert (found["name"], found["bbox"], found["iscrowd"]) == ("cell", pytest.approx(BOX), 0)


def test_splits_share_their_classes_and_a_difficult_object_is_ignored():
    other = voc(voc_box(1, 1, 9, 9) + "<difficult>1</difficult>", name="dust")
    write(VOC | {"set/Annotations/b.xml": other, "set/JPEGImages/b.jpg": None, "set/ImageSets/Main/val.txt": "b"})
    data, (found,) = read("set/ImageSets/Main/val.txt")
    assert [category["name"] for category in data["categories"]] == ["cell", "dust"]
    assert (found["name"], found["iscrowd"]) == ("dust", 1)


def test_a_polygon_and_an_image_without_objects():
    write(YOLO | {"set/labels/val/a.txt": "1 0.05 0.2 0.2 0.2 0.1 0.6", "set/images/val/b.jpg": None})
    data, (found,) = read("set/labels/val")
    assert len(data["images"]) == 2
    assert found["bbox"] == pytest.approx(BOX)
    assert found["segmentation"][0] == pytest.approx([10, 20, 40, 20, 20, 60])


def test_rotated_boxes():
    """50 by 10 about (100, 50), with its long side pointing right and down, as 4 to 3."""
    corners = [(83, 31), (123, 61), (117, 69), (77, 39)]
    turned = f"<robndbox><cx>100</cx><cy>50</cy><w>50</w><h>10</h><angle>{math.atan2(3, 4)}</angle></robndbox>"
    line = " ".join(f"{x / 200} {y / 100}" for x, y in corners)
    write(YOLO | VOC | {"set/labels/val/a.txt": f"1 {line}", "set/Annotations/a.xml": voc(turned)})
    for path in ("set/labels/val", "set/Annotations"):
        _, (found,) = read(path)
        assert found["rotated_bbox"] == pytest.approx([100, 50, 50, 10, -math.degrees(math.atan2(3, 4))])
        assert found["bbox"] == pytest.approx([77, 31, 46, 38])


def test_keypoints():
    settings = "names: [cell]\nkpt_shape: [2, 3]\nflip_idx: [1, 0]"
    write(YOLO | {"set/data.yaml": settings, "set/labels/val/a.txt": f"0 {YOLO_BOX} 0.1 0.3 2 0 0 0"})
    data, (found,) = read("set/labels/val")
    assert (found["keypoints"], found["num_keypoints"]) == (pytest.approx([20, 30, 2, 0, 0, 0]), 1)
    assert data["categories"][0]["keypoint_flip_map"] == [["1", "2"]]


@pytest.mark.parametrize(
    ("files", "path", "message"),
    [
        ({}, "set", "do not exist"),
        (VOC | {"set/Annotations/b.xml": "<annotation>"}, "set", r"b\.xml, no element found"),
        (VOC | {"set/Annotations/b.xml": voc()}, "set", r"no image was found for .*b\.xml"),
        (VOC | {"set/Annotations/a.xml": voc("")}, "set", "an object has no bndbox"),
        (VOC | {"set/ImageSets/Main/val.txt": "c"}, "set/ImageSets/Main/val.txt", "it lists c"),
        (YOLO | {"set/labels/val/a.txt": f"\n2 {YOLO_BOX}"}, "set/labels/val", "line 2 .* class 2 is none"),
        (YOLO | {"set/labels/val/a.txt": "1 25 40 30 40"}, "set/labels/val", "fractions"),
        (YOLO | {"set/labels/val/a.txt": "1 0.1 0.2"}, "set/labels/val", "2 numbers"),
        (YOLO | {"set/data.yaml": "path: ."}, "set/labels/val", "no data.yaml with names"),
        (YOLO | {"set/images/val/a.png": None}, "set/labels/val", "share one file"),
    ],
)
def test_what_is_wrong_is_named(files, path, message):
    write(files)
    with pytest.raises(ValueError, match=message):
        read(path)
