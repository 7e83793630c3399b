"""The wrapper on a function, on torchvision's detectors and on Hugging Face's."""

import copy
import inspect
import math
import pickle

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import ConvexHull
from torch import nn
from torch.testing import assert_close
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign, box_iou

from anyangle import FME, Route, calibrate, describe, from_pretrained, orientation, revert_model, tiled, wrap_detector
from anyangle._objects.merge import Limits, merge_objects
from anyangle.extend import Objects, box_ious
from blobs import find_blobs, scene, turned_once

BOXES = [(3, 4, 12, 9), (20, 2, 24, 25), (30, 15, 45, 28)]
ROUTER = Route(router="test_resnet")


def picture(height=48, width=70):
    return torch.rand(3, height, width)


@pytest.mark.parametrize("views", ["c4", "d4", Route(by="content"), Route(by="confidence")], ids=str)
@pytest.mark.parametrize("reduce", ["weighted", "confidence", "mean", "max"])
def test_a_functions_objects_stay_in_place_and_turn_exactly(views, reduce):
    detect, image = wrap_detector(find_blobs, views, reduce), scene(30, 47, BOXES)
    found = detect(image)
    order = found["boxes"][:, 0].argsort()
    assert_close(found["boxes"][order], torch.tensor(BOXES).float())
    assert torch.equal(found["masks"][order], find_blobs(image)["masks"])
    assert found["labels"][order].tolist() == [1, 0, 1]
    for _ in range(3):
        image, found = image.rot90(1, (1, 2)), turned_once(found, image.shape[2])
        assert_close(detect(image), found, atol=1e-5, rtol=0)


def test_rotated_boxes_and_scales():
    def find_bar(image):
        points = (image[0] > 0.5).nonzero().flip(1).double() + 0.5
        spreads, axes = torch.linalg.eigh(points.T.cov())
        degrees = -math.degrees(math.atan2(axes[1, 1], axes[0, 1]))
        box = [*points.mean(0), *(12 * spreads.flip(0)).sqrt(), degrees]
        return {"boxes": np.array([box]), "scores": np.array([0.8]), "labels": np.array([2.0])}

    rows, columns = torch.meshgrid(torch.arange(80) - 29.5, torch.arange(100) - 59.5, indexing="ij")
    along, across = 0.8 * columns - 0.6 * rows, 0.6 * columns + 0.8 * rows
    found = wrap_detector(find_bar, "d4+scale:2")(((along.abs() < 20) & (across.abs() < 5)).float()[None])
    expected = torch.tensor([[60, 30, 40, 10, math.degrees(math.atan2(0.6, 0.8))]])
    assert box_ious(found["boxes"], expected).item() > 0.95
    assert found["labels"].tolist() == [2]


def shared_area(one, other):
    """By the hull of the corners that lie within the other box, and the points where edges cross."""

    def corners(x, y, width, height, degrees):
        turn = np.exp(-1j * np.radians(degrees))
        return [x + 1j * y + turn * (a * width + 1j * b * height) / 2 for a, b in ((-1, -1), (1, -1), (1, 1), (-1, 1))]

    def edges(points):
        return list(zip(points, np.roll(points, -1) - points, strict=True))

    def cross(a, b):
        return (a.conjugate() * b).imag

    a, b = np.array(corners(*one)), np.array(corners(*other))
    points = [
        *a,
        *b,
        *(p + d * cross(q - p, e) / cross(d, e) for p, d in edges(a) for q, e in edges(b) if abs(cross(d, e)) > 1e-9),
    ]
    inside = [(z.real, z.imag) for z in points if all(cross(d, z - p) > -1e-7 for p, d in edges(a) + edges(b))]
    return (
        ConvexHull(inside, qhull_options="QJ").volume
        if len(inside) > 3
        else ConvexHull([*inside, inside[0]], qhull_options="QJ").volume
        if len(inside) == 3
        else 0
    )


rotated = st.tuples(*[st.integers(0, 6)] * 2, *[st.integers(1, 9)] * 2, st.sampled_from([0, 90, 180, 30, -45, 7]))


@given(rotated, rotated)
def test_the_iou_of_rotated_boxes(one, other):
    shared = shared_area(one, other)
    ious = box_ious(torch.tensor([one]).double(), torch.tensor([other, one]).double())
    assert ious[0].tolist() == pytest.approx([shared / (one[2] * one[3] + other[2] * other[3] - shared), 1], abs=1e-5)


def test_the_iou_of_upright_boxes():
    boxes = torch.rand(20, 2, 2).sort(1).values.flatten(1)
    assert_close(box_ious(boxes, boxes[:7]).float(), box_iou(boxes, boxes[:7]))


@st.composite
def detections(draw):
    """Objects far apart, each found by some of four views, a little out of place."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    found = draw(st.lists(st.lists(st.booleans(), min_size=4, max_size=4).filter(any), min_size=1, max_size=4))
    corners = torch.arange(len(found))[:, None, None] * 30.0 + torch.tensor([0, 0, 20, 20])
    boxes = corners + torch.rand(len(found), 4, 4, generator=generator)
    scores = torch.rand(len(found), 4, generator=generator) * 0.9 + 0.1
    masks = torch.rand(len(found), 4, 6, 5, generator=generator)
    return torch.tensor(found), boxes, scores, masks, torch.rand(4, generator=generator).softmax(0)


@given(detections(), st.booleans())
def test_the_merge_is_a_weighted_mean(drawn, is_soft):
    found, boxes, scores, masks, weights = drawn
    masks = masks if is_soft else masks > 0.6
    views = [
        Objects((6, 5), {"boxes": boxes[:, view], "scores": scores[:, view], "masks": masks[:, view]}).rows(
            found[:, view]
        )
        for view in range(4)
    ]
    merged, votes = merge_objects(views, weights, True, 0.5, Limits()), found * scores * weights
    order, shares = votes.sum(1).argsort(descending=True), votes / votes.sum(1, keepdim=True)
    assert_close(merged.scores, votes.sum(1)[order])
    assert_close(merged.boxes, torch.einsum("ov,ovc->oc", shares, boxes)[order])
    mean = torch.einsum("ov,ovhw->ohw", shares, masks.float())[order]
    assert_close(merged.fields["masks"], mean if is_soft else mean >= 0.5)
    highest = (found * scores).amax(1).sort(descending=True).values
    assert_close(merge_objects(views, torch.ones(4), False, 0.5, Limits()).scores, highest)


def test_classes_and_a_views_own_neighbours_stay_apart_and_rotated_boxes_meet_in_any_description():
    def view(boxes, labels):
        return Objects.from_dict({"boxes": boxes, "scores": [0.8] * len(boxes), "labels": labels}, (50, 50))

    first = view([[20, 20, 10, 30, 170], [21, 20, 10, 30, 170]], [0, 0])
    second = view([[20, 20, 32, 10, -96], [20, 20, 10, 30, 170]], [0, 1])
    merged = merge_objects([first, second], torch.tensor([0.5, 0.5]), True, 0.5, Limits())
    assert_close(merged.scores, torch.tensor([0.8, 0.4, 0.4]))
    assert_close(merged.boxes[0], torch.tensor([20.0, 20, 10, 31, 172]))


def test_the_default_follows_the_view_with_the_most_sure_objects():
    def knows_upright(image):
        is_upright = bool(image[0, 0].all())
        scores = [0.95, 0.9, 0.9] if is_upright else [0.96, 0.5, 0.4]
        return {"boxes": [[0, 0, 5, 5], [6, 6, 9, 9], [2, 10, 6, 14]], "scores": scores, "labels": [not is_upright] * 3}

    found = wrap_detector(knows_upright)(torch.zeros(1, 20, 30).index_fill(2, torch.tensor(0), 1))
    assert found["labels"][found["scores"] > 0.1].tolist() == [0, 0, 0]
    assert found["scores"][0] > 0.8


def torchvision_detector(kind):
    torch.manual_seed(0)
    backbone = nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, 2, 1)
    )
    backbone.out_channels, anchors = 8, AnchorGenerator(((16, 32),), ((1.0,),))
    sizes = {"min_size": 48, "max_size": 80}
    if kind == "RetinaNet":
        return detection.RetinaNet(
            backbone, 3, anchor_generator=anchors, score_thresh=0, detections_per_img=5, **sizes
        ).eval()
    more = {"box_roi_pool": MultiScaleRoIAlign(["0"], 2, 1), "box_detections_per_img": 5, "rpn_post_nms_top_n_test": 10}
    if kind == "MaskRCNN":
        more["mask_roi_pool"] = MultiScaleRoIAlign(["0"], 3, 1)
    if kind == "KeypointRCNN":
        head = nn.Conv2d(8, 512, 1)
        more |= {"keypoint_roi_pool": MultiScaleRoIAlign(["0"], 3, 1), "num_keypoints": 3, "keypoint_head": head}
    return getattr(detection, kind)(backbone, 3, rpn_anchor_generator=anchors, **sizes, **more).eval()


@pytest.mark.parametrize("kind", ["FasterRCNN", "MaskRCNN", "KeypointRCNN", "RetinaNet"])
@torch.no_grad()
def test_torchvision(kind):
    plain, images = torchvision_detector(kind), [picture(), picture(60, 41)]
    assert_close(wrap_detector(copy.deepcopy(plain), "c1")(images), [plain([image])[0] for image in images])
    model = wrap_detector(copy.deepcopy(plain), "d4", keypoint_flip=[0, 2, 1] if kind == "KeypointRCNN" else None)
    found = model(images=images)
    assert [len(each["boxes"]) for each in found] == [5, 5] or kind != "RetinaNet"
    assert all(len(each["boxes"]) for each in found)
    for _ in range(3):
        found = [turned_once(each, image.shape[2]) for each, image in zip(found, images, strict=True)]
        images = [image.rot90(1, (1, 2)) for image in images]
        assert_close(model(images), found, atol=1e-4, rtol=0)
    assert "exact under quarter turns and mirrors" in describe(model)
    assert model.state_dict().keys() == plain.state_dict().keys()
    assert type(revert_model(pickle.loads(pickle.dumps(model)))) is type(plain)


def test_a_wrapped_model_trains_as_before():
    plain, losses = torchvision_detector("FasterRCNN").train(), []
    images, targets = [picture()], [{"boxes": torch.tensor([[4.0, 4, 30, 20]]), "labels": torch.tensor([1])}]
    for model in (plain, wrap_detector(copy.deepcopy(plain))):
        torch.manual_seed(0)
        losses.append(model(images, targets))
    assert_close(*losses)


def hugging_face_detector(kind):
    torch.manual_seed(0)
    family = kind.partition("For")[0]
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_indices=[1, 2, 3, 4]
    )
    sizes = {"d_model": 128, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = getattr(transformers, f"{family}Config")(
        backbone_config=backbone, num_queries=6, num_labels=3, init_std=0.3, **sizes
    )
    return getattr(transformers, kind)(config).eval(), getattr(transformers, f"{family}ImageProcessor")(do_resize=False)


@pytest.mark.parametrize("kind", ["DetrForObjectDetection", "ConditionalDetrForObjectDetection"])
@torch.no_grad()
def test_hugging_face_through_its_own_processor_in_a_padded_batch(kind):
    plain, processor = hugging_face_detector(kind)

    def objects(model, images, most=6):
        output = model(**processor(images, return_tensors="pt"))
        assert type(output).__name__.endswith("DetrObjectDetectionOutput")
        found = processor.post_process_object_detection(output, 0, [image.shape[1:] for image in images])
        return [{key: each[key][each["scores"].argsort(descending=True)[:most]] for key in each} for each in found]

    images = [(picture() * 255).byte(), (picture(64, 40) * 255).byte()]
    alone = [objects(plain, [image])[0] for image in images]
    assert_close(objects(wrap_detector(copy.deepcopy(plain), "c1"), images), alone, atol=1e-4, rtol=0)
    model = wrap_detector(plain)
    found = objects(model, images)
    for _ in range(3):
        found = [turned_once(each, image.shape[2]) for each, image in zip(found, images, strict=True)]
        images = [image.rot90(1, (1, 2)) for image in images]
        assert_close(objects(model, images), found, atol=1e-4, rtol=0)
    assert "pixel_mask" in inspect.signature(type(model).forward).parameters
    with pytest.raises(ValueError, match="not 'labels'"):
        model(picture()[None], labels=[{}])


@torch.no_grad()
def test_detrs_masks_turn():
    model, images = wrap_detector(hugging_face_detector("DetrForSegmentation")[0]), picture(50, 66)[None]
    upright, turned = model(images).pred_masks, model(images.rot90(1, (2, 3))).pred_masks
    assert upright.shape == (1, 6, 13, 17)
    assert_close(turned, upright.rot90(1, (2, 3)))


def lit_from_above(count):
    return (
        picture(count * 64, 80).view(3, count, 64, 80).transpose(0, 1) * 0.2 + torch.linspace(0.8, 0, 64)[:, None] ** 2
    )


@pytest.mark.parametrize(
    ("host", "route"), [("function", ROUTER), ("torchvision", Route(cost=3)), ("hf", Route(cost=3))]
)
@torch.no_grad()
def test_a_router_runs_the_detector_once_on_the_upright_view(host, route, tmp_path):
    seen, images = [], lit_from_above(41)
    if host == "function":
        model, call = wrap_detector(lambda x: seen.append(x) or find_blobs(x.round()), route), lambda x: model(x)
    elif host == "torchvision":
        model, call = wrap_detector(torchvision_detector("FasterRCNN"), route), lambda x: model([x])
    else:
        model, call = wrap_detector(hugging_face_detector("DetrForObjectDetection")[0], route), lambda x: model(x[None])
    with pytest.raises(RuntimeError, match="calibrate"):
        call(images[0])
    calibrate(model, [list(images[1:21]), images[21:]])
    if host == "hf":
        model.save_pretrained(tmp_path)
        with pytest.raises(ValueError, match=r"anyangle.from_pretrained"):
            type(revert_model(copy.deepcopy(model))).from_pretrained(tmp_path)
        model = from_pretrained(tmp_path)
        model.model.register_forward_pre_hook(
            lambda _, args, kwargs: seen.append([*args, *kwargs.values()][0][0]), with_kwargs=True
        )
    elif host == "torchvision":
        model.transform.register_forward_pre_hook(lambda _, args: seen.append(args[0][0]))
    for turns in range(4):
        seen.clear()
        call(turned := images[0].rot90(turns, (1, 2)))
        assert_close(seen, [images[0]])
        assert orientation(model, turned).degrees.tolist() == [90 * turns]
    assert "finds the turn of 100%" in describe(model)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wrap_detector(find_blobs, Route()), "Borrow one"),
        (lambda: wrap_detector(find_blobs, FME()), "views, such as"),
        (lambda: wrap_detector(find_blobs, "c8"), "holds other views"),
        (lambda: wrap_detector("yolo.pt"), "Expected a detector"),
        (lambda: wrap_detector(find_blobs)(picture()[None]), "channels, height, width"),
        (lambda: wrap_detector(lambda image: [image])(picture()), "dict of boxes"),
        (
            lambda: wrap_detector(lambda _: {"boxes": [[0, 0, 1, 1]], "scores": [7.0], "labels": [0]})(picture()),
            "sigmoid",
        ),
        (
            lambda: wrap_detector(lambda _: {"boxes": [[0, 0, 1]], "scores": [1], "labels": [0]})(picture()),
            "Expected boxes",
        ),
        (lambda: wrap_detector(torchvision_detector("KeypointRCNN"), "d4"), "keypoint_flip"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@st.composite
def scenes(draw):
    """Objects that do not touch, some of them larger than a tile."""
    height, width, boxes = draw(st.integers(20, 90)), draw(st.integers(20, 90)), []
    for _ in range(draw(st.integers(0, 6))):
        left, top = draw(st.integers(0, width - 4)), draw(st.integers(0, height - 4))
        box = left, top, min(width, left + draw(st.integers(4, 45))), min(height, top + draw(st.integers(4, 45)))
        if not any(box[0] <= x1 and x0 <= box[2] and box[1] <= y1 and y0 <= box[3] for x0, y0, x1, y1 in boxes):
            boxes.append(box)
    return scene(height, width, boxes), boxes


@given(scenes())
def test_tiles_give_each_object_once_and_whole_at_every_turn(drawn):
    (image, boxes), detect = drawn, wrap_detector(find_blobs)
    (found,) = tiled(detect, image[None], 32)
    assert sorted(map(tuple, found["boxes"].round().int().tolist())) == sorted(boxes)
    for (left, top, right, bottom), mask in zip(found["mask_boxes"].tolist(), found["masks"], strict=True):
        assert torch.equal(mask, image[0, top:bottom, left:right] == image[0, bottom - 1, right - 1])
    image, found = image.rot90(1, (1, 2)), turned_once(found, image.shape[2])
    assert_close(tiled(detect, image[None], 32)[0], found, atol=1e-4, rtol=0)


def test_tiles_that_only_touch_and_a_plain_host():
    (found,) = tiled(wrap_detector(find_blobs, "c1"), scene(32, 64, [(20, 5, 50, 15), (2, 20, 9, 30)])[None], 32, 0)
    assert sorted(found["boxes"].round().tolist()) == [[2, 20, 9, 30], [20, 5, 50, 15]]
    plain, image = torchvision_detector("KeypointRCNN"), picture()
    assert_close(tiled(plain, image[None], 128)[0], plain([image])[0])
