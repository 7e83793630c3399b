"""The whole-detector wrapper: exact under turns, right in its geometry, and plain in its merge."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.engine import DefaultPredictor
from detectron2.modeling import build_model
from detectron2.structures import BitMasks, Boxes, Instances, RotatedBoxes, pairwise_iou_rotated
from detectron2.utils.events import EventStorage
from torch import nn
from torch.testing import assert_close

import anyangle
from anyangle import Route, calibrate, orientation
from anyangle.extend import box_ious
from anyangle_detectron2 import unwrap_detector, wrap_detector
from reference import turn
from small import CONFIGS, FME_ON, WRAPPER_ON, config, detector, picture, stock_config, training_batch
from support import unchanged

FLIP = [0, 2, 1]


def turned_once(output):
    """An anticlockwise quarter turn takes (x, y) to (y, width − x)."""
    result = {}
    for key, value in output.items():
        if key == "sem_seg":
            result[key] = turn(value)
        elif key == "panoptic_seg":
            result[key] = turn(value[0]), value[1]
        else:
            height, width = value.image_size
            result[key] = Instances((width, height))
            for name, field in value.get_fields().items():
                if isinstance(field, RotatedBoxes):
                    x, y, w, h, angle = field.tensor.T
                    field = RotatedBoxes(torch.stack([y, width - x, w, h, angle + 90], 1))
                elif isinstance(field, Boxes):
                    left, top, right, bottom = field.tensor.T
                    field = Boxes(torch.stack([top, width - right, bottom, width - left], 1))
                elif name == "pred_keypoints":
                    field = torch.stack([field[..., 1], width - field[..., 0], field[..., 2]], -1)
                result[key].set(name, turn(field) if name in ("pred_masks", "pred_keypoint_heatmaps") else field)
    return result


def assert_same(actual, expected, pixels=1e-3):
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        if key == "panoptic_seg":
            assert torch.equal(actual[key][0], value[0])
            assert actual[key][1] == value[1]
        elif key == "sem_seg":
            assert_close(actual[key], value)
        else:
            assert actual[key].image_size == value.image_size
            assert actual[key].get_fields().keys() == value.get_fields().keys()
            for name, field in value.get_fields().items():
                own = actual[key].get(name)
                if isinstance(field, Boxes):
                    assert_close(own.tensor[:, :4], field.tensor[:, :4], atol=pixels, rtol=0)
                    assert (((own.tensor[:, 4:] - field.tensor[:, 4:] + 180) % 360 - 180).abs() < 1e-2).all()
                else:
                    assert_close(own, field, atol=pixels if name == "pred_keypoints" else 1e-6, rtol=0)


MODELS = {name: lambda name=name: detector(name, {FME_ON: False}) for name in CONFIGS} | {
    "panoptic": lambda: build_model(
        stock_config(
            "COCO-PanopticSegmentation/panoptic_fpn_R_50_1x.yaml",
            {
                "MODEL.PANOPTIC_FPN.COMBINE.STUFF_AREA_LIMIT": 10,
                "MODEL.PANOPTIC_FPN.COMBINE.INSTANCES_CONFIDENCE_THRESH": 0.0,
            },
        )
    ),
    "cascade": lambda: build_model(stock_config("Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml")),
    "proposals": lambda: build_model(stock_config("COCO-Detection/rpn_R_50_FPN_1x.yaml")),
    "with FME": detector,
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("views", "reduce"), [("c4", "confidence"), ("d4", "mean"), ("c4+scale:1.5", "max")])
@torch.no_grad()
def test_outputs_turn_with_the_input(name, views, reduce):
    model = wrap_detector(MODELS[name]().eval(), views, reduce, keypoint_flip=FLIP if views == "d4" else None)
    image, size = picture(), (75, 120)
    (expected,) = model([{"image": image, "height": size[0], "width": size[1]}])
    assert all(len(value) > 0 for value in expected.values())
    for _ in range(3):
        image, size, expected = turn(image), size[::-1], turned_once(expected)
        assert_same(model([{"image": image, "height": size[0], "width": size[1]}])[0], expected)


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_one_view_is_the_plain_model(name):
    plain, inputs = MODELS[name]().eval(), [{"image": picture()}]
    actual, expected = wrap_detector(copy.deepcopy(plain), "c1")(inputs)[0], plain(inputs)[0]
    assert_same(actual, expected)


class Oracle(nn.Module):
    """Reads an arrow off the image, so each view must give the same answer once it is reversed.

    Channel 0 is the mask. Channel 1 marks the tip with 1, and the two feet with 2 and 3.
    """

    def __init__(self, is_rotated):
        super().__init__()
        self.is_rotated = is_rotated

    def forward(self, batch):
        (inputs,) = batch
        mask, marks = inputs["image"][0] > 0, inputs["image"][1]
        tip, one, other = ((marks == value).nonzero()[0].flip(0) + 0.5 for value in (1, 2, 3))
        up, side = tip - (one + other) / 2, other - one
        left, right = (one, other) if up[0] * side[1] - up[1] * side[0] > 0 else (other, one)
        found = Instances(tuple(mask.shape), scores=torch.tensor([0.8]), pred_classes=torch.tensor([4]))
        found.pred_masks = mask[None]
        found.pred_keypoints = nn.functional.pad(torch.stack([tip, left, right]), (0, 1), value=1.0)[None]
        found.pred_boxes = BitMasks(mask[None]).get_bounding_boxes()
        if self.is_rotated:
            angle = math.degrees(math.atan2(-up[0], -up[1]))
            found.pred_boxes = RotatedBoxes(torch.tensor([[*(tip - up / 2), side.norm(), up.norm(), angle]]))
        return [{"instances": found, "sem_seg": inputs["image"].float()}]


@pytest.mark.parametrize("is_rotated", [False, True])
@pytest.mark.parametrize("views", ["c2", "c4", "flip", "d4"])
@pytest.mark.parametrize("reduce", ["confidence", "mean", "max"])
def test_every_view_is_reversed_onto_the_object(is_rotated, views, reduce):
    image = torch.zeros(2, 30, 47)
    image[0, 3:20, 5:12] = image[0, 15:20, 5:30] = 1
    image[1, 4, 10], image[1, 18, 12], image[1, 14, 20] = 1, 2, 3
    ours = wrap_detector(
        Oracle(is_rotated).eval(), views, reduce, keypoint_flip=FLIP if views in ("flip", "d4") else None
    )
    assert_same(ours([{"image": image}])[0], Oracle(is_rotated)([{"image": image}])[0])


def test_the_iou_of_rotated_boxes_is_detectron2s():
    boxes = torch.rand(30, 5) * torch.tensor([20, 20, 15, 15, 360]) + 1
    expected = pairwise_iou_rotated(RotatedBoxes(boxes), RotatedBoxes(boxes[:20] + 0.1))
    assert_close(box_ious(boxes, boxes[:20] + 0.1).float(), expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_the_cores_wrapper_serves_detectron2_too():
    plain, inputs = MODELS["mask_rcnn"]().eval(), [{"image": picture()}]
    model = anyangle.wrap_detector(copy.deepcopy(plain), reduce="confidence")
    assert_same(model(inputs)[0], wrap_detector(plain)(inputs)[0])
    assert "exact under quarter turns" in anyangle.describe(plain)
    (found,) = anyangle.tiled(model, picture(90, 140)[None], 64)
    assert len(found["masks"]) == len(found["boxes"]) > 0
    assert "not converted" in anyangle.describe(anyangle.revert_model(plain))


def test_a_model_of_masks_alone_that_leaves_out_empty_results():
    class BottomUp(nn.Module):
        def forward(self, batch):
            mask = batch[0]["image"] > 0
            output = {"sem_seg": torch.cat([~mask, mask]).float(), "panoptic_seg": (mask[0].long(), None)}
            if mask.shape[1] < mask.shape[2]:
                fields = {"pred_masks": mask.float(), "pred_boxes": Boxes(torch.zeros(1, 4)), "scores": torch.ones(1)}
                output["instances"] = Instances(mask.shape[1:], **fields)
            return [output]

    image = torch.zeros(1, 30, 20)
    image[0, 2:9, 3:7] = 1
    (output,) = wrap_detector(BottomUp().eval())([{"image": image}])
    assert torch.equal(output["instances"].pred_masks, image)
    assert torch.equal(output["panoptic_seg"][0], image[0].long())


class KnowsUpright(nn.Module):
    """Sure of three objects while the bright row is on top. Otherwise surer still of one, in a wrong class."""

    def forward(self, batch):
        image = batch[0]["image"]
        is_upright = bool(image[0, 0].all())
        scores = torch.tensor([0.95, 0.9, 0.9] if is_upright else [0.99, 0.5, 0.4])
        boxes = Boxes(torch.tensor([[0.0, 0, 5, 5], [6, 6, 9, 9], [2, 10, 6, 14]]))
        classes = torch.full((3,), 0 if is_upright else 1)
        return [{"instances": Instances(image.shape[1:], pred_boxes=boxes, scores=scores, pred_classes=classes)}]


def test_the_view_that_the_model_is_sure_of_counts_most():
    image = torch.zeros(1, 20, 30)
    image[0, 0] = 1
    found = wrap_detector(KnowsUpright().eval())([{"image": turn(image)}])[0]["instances"]
    assert found.pred_classes[found.scores > 0.05].tolist() == [0, 0, 0]
    assert found.scores[0] > 0.9


@pytest.mark.parametrize("name", ["mask_rcnn", "keypoint_rcnn", "rotated_rcnn", "retinanet"])
@torch.no_grad()
def test_the_hosts_limits_hold_and_no_detections_are_fine(name):
    def found(threshold):
        options = {f"MODEL.{head}.SCORE_THRESH_TEST": threshold for head in ("ROI_HEADS", "RETINANET")}
        torch.manual_seed(0)
        return detector(name, {FME_ON: False, WRAPPER_ON: True, **options})([{"image": picture()}])[0]["instances"]

    everything, nothing = found(0.0), found(1.0)
    assert (len(everything), len(nothing)) == (10, 0)
    assert nothing.image_size == (50, 83)
    threshold = everything.scores[5].item()
    assert (found(threshold).scores > threshold).all()


@torch.no_grad()
def test_an_image_does_not_depend_on_its_batch():
    model, batch = detector(options={WRAPPER_ON: True}), [{"image": picture()}, {"image": picture(100, 40)}]
    for together, inputs in zip(model(batch), batch, strict=True):
        assert_same(together, model([inputs])[0])


@torch.no_grad()
def test_given_proposals_turn_too():
    plain = build_model(stock_config("COCO-Detection/fast_rcnn_R_50_FPN_1x.yaml")).eval()
    nn.init.zeros_(plain.roi_heads.box_predictor.bbox_pred.weight)
    box = torch.tensor([[4.0, 6, 30, 20]])
    proposals = Instances((50, 83), proposal_boxes=Boxes(box.clone()), objectness_logits=torch.ones(1))
    (output,) = wrap_detector(plain, "d4+scale:2", "mean")([{"image": picture(), "proposals": proposals}])
    assert_close(output["instances"].pred_boxes.tensor, box.expand(2, 4))
    assert_close(proposals.proposal_boxes.tensor, box)


def test_default_predictor_with_a_plain_checkpoint_and_the_data_sets_flip_map(dataset, tmp_path):
    DetectionCheckpointer(detector("keypoint_rcnn", {FME_ON: False}), str(tmp_path)).save("plain")
    options = {FME_ON: False, "MODEL.WEIGHTS": str(tmp_path / "plain.pth"), "DATASETS.TEST": (dataset,)}
    keyed = DefaultPredictor(
        config("keypoint_rcnn", {**options, WRAPPER_ON: True, "MODEL.ANYANGLE.WRAPPER.VIEWS": "d4"})
    )
    called = DefaultPredictor(config("keypoint_rcnn", options))
    wrap_detector(called.model, "d4", keypoint_flip=FLIP)
    image = picture(64, 90).permute(1, 2, 0).numpy()
    upright = keyed(image)
    assert_same(called(image), upright)
    assert_same(keyed(np.rot90(image)), turned_once(upright))
    points, mirrored = upright["instances"].pred_keypoints, keyed(image[:, ::-1])["instances"].pred_keypoints
    assert_close(mirrored[:, FLIP, 0], 90 - points[..., 0])
    assert_close(mirrored[:, FLIP, 1:], points[..., 1:])


def lit_from_above(count):
    fall = torch.linspace(1, 0, 96)[:, None] ** 2
    return [
        {"image": (picture(96, 128) * 0.2 + 200 * fall.roll(-int(shift), 0)).byte()} for shift in torch.rand(count) * 6
    ]


@torch.no_grad()
def test_a_router_runs_the_detector_once_on_the_upright_view(tmp_path):
    plain = build_model(stock_config()).eval()
    ours = wrap_detector(copy.deepcopy(plain), Route())
    (inputs,) = lit_from_above(1)
    with pytest.raises(RuntimeError, match="calibrate"):
        ours([inputs])
    with pytest.raises(TypeError, match="list of dicts"):
        calibrate(ours, [torch.zeros(50, 3, 64, 64)])
    calibrate(ours, [lit_from_above(10) for _ in range(5)])
    DetectionCheckpointer(ours, str(tmp_path)).save("routed")
    keys = {
        WRAPPER_ON: True,
        "MODEL.ANYANGLE.WRAPPER.ROUTE_BY": "router",
        "MODEL.WEIGHTS": str(tmp_path / "routed.pth"),
    }
    loaded = DefaultPredictor(stock_config(options=keys)).model
    with pytest.raises(RuntimeError, match=r"cost=2\.0, and the model has .*cost=3\.0"):
        DefaultPredictor(stock_config(options={**keys, "MODEL.ANYANGLE.WRAPPER.ROUTE_COST": 3.0}))

    calls, (expected,) = [], plain([inputs])
    loaded.roi_heads.register_forward_hook(lambda *_: calls.append(1))
    for quarters in range(4):
        turned = [{"image": turn(inputs["image"], quarters)}]
        assert_same(loaded(turned)[0], expected)
        assert orientation(ours, turned).degrees.tolist() == [90 * quarters]
        expected = turned_once(expected)
    assert len(calls) == 4
    assert unwrap_detector(loaded).state_dict().keys() == plain.state_dict().keys()


def test_routing_by_confidence_keeps_the_surest_view_alone():
    image = torch.zeros(1, 20, 30)
    image[0, 0] = 1
    (output,) = wrap_detector(KnowsUpright().eval(), Route(by="confidence"))([{"image": turn(image)}])
    assert_same(output, turned_once(KnowsUpright()([{"image": image}])[0]))


def test_routing_by_content_is_exact_in_one_pass():
    model, image, calls = wrap_detector(KnowsUpright().eval(), Route(by="content")), torch.rand(1, 20, 30), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(KnowsUpright, "forward", lambda *args, run=KnowsUpright.forward: calls.append(1) or run(*args))
        assert_same(model([{"image": turn(image)}])[0], turned_once(model([{"image": image}])[0]))
    assert len(calls) == 2


def test_it_trains_pickles_and_unwraps_as_the_plain_model():
    plain = detector(options={FME_ON: False}).train()
    losses = []
    with unchanged(plain):
        wrapped = pickle.loads(pickle.dumps(wrap_detector(plain)))
        unwrap_detector(plain)
    assert wrapped.state_dict().keys() == plain.state_dict().keys()
    for model in (plain, wrapped):
        torch.manual_seed(0)
        with EventStorage():
            losses.append(model(training_batch()))
    assert_close(*losses)


def test_what_cannot_be_turned_is_refused():
    class Gives(nn.Module):
        def __init__(self, output):
            super().__init__()
            self.output = output

        def forward(self, batch):
            return [self.output]

    for output, message in [
        ({"depth": torch.zeros(5, 5)}, "output 'depth'"),
        ({"instances": Instances((5, 5), normals=torch.zeros(1, 3, 5, 5))}, "field 'normals'"),
        (
            {"instances": Instances((5, 5), scores=torch.ones(1), pred_keypoints=torch.zeros(1, 3, 3))},
            "swaps the model's 3 keypoints",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            wrap_detector(Gives(output).eval(), "d4")([{"image": picture(5, 5)}])
    model = detector("keypoint_rcnn")
    for options, message in [
        ({"views": "flip"}, "Pass keypoint_flip"),
        ({"views": "flip", "keypoint_flip": [1, 2, 0]}, "in pairs"),
        ({"views": "c4+brightness:1"}, "holds other views"),
        ({"iou_threshold": 2}, "iou_threshold"),
        ({"views": Route(by="agreement")}, "needs class scores"),
        ({"views": Route(directions={"mirror": [(0, 1)]})}, "would be ignored"),
    ]:
        with unchanged(model), pytest.raises(ValueError, match=message):
            wrap_detector(model, **options)
