"""Every key acts or is refused, under Detectron2's own `build_model` and checkpointer."""

import copy
import os
import pickle
import re
import subprocess
import sys

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.data import DatasetMapper
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN, build_model
from detectron2.utils.events import EventStorage
from torch import nn
from torch.testing import assert_close

from anyangle import FME, FRPC, SDropout, describe, recorded_recipes
from anyangle_detectron2 import RandomTurn, config_file, convert_detector
from small import FME_ON, FRPC_ON, WRAPPER_ON, config, detector, picture, stock_config, training_batch
from support import gradients, unchanged

DROPOUT = "MODEL.ANYANGLE.SPLIT_DROPOUT"
EVERYTHING = {FME_ON: True, FRPC_ON: True, DROPOUT: 0.5}


def saved(model, folder):
    DetectionCheckpointer(model, str(folder)).save("model")
    return str(folder / "model.pth")


def test_keys_become_the_cores_recipes():
    fme = {"VIEWS": "d4", "REDUCE": "mean", "THROUGH": "res3", "ALIGN": "centre"}
    frpc = {"ROTATE": 0.5, "FLIP": 0.0, "LAYERS": ["res5.*"], "SELECT": "random", "SEED": 3}
    options = {f"MODEL.ANYANGLE.FME.{key}": value for key, value in fme.items()}
    options |= {f"MODEL.ANYANGLE.FRPC.{key}": value for key, value in frpc.items()}
    model = build_model(stock_config(options=EVERYTHING | options))
    assert recorded_recipes(model.backbone.bottom_up.state_dict()) == (
        FME("d4", "mean", "res3", None, "centre"),
        FRPC(0.5, 0.0, ["res5.*"], "random", 3),
    )
    assert isinstance(model, GeneralizedRCNN)
    assert META_ARCH_REGISTRY.get("GeneralizedRCNN") is GeneralizedRCNN


@pytest.mark.parametrize("backbone", ["build_resnet_fpn_backbone", "build_anyangle_resnet_fpn_backbone"])
@pytest.mark.parametrize("kind", ["pth", "pkl"])
def test_an_existing_checkpoint_loads_with_no_weight_missing(backbone, kind, tmp_path):
    plain = build_model(stock_config())
    path = saved(plain, tmp_path)
    if kind == "pkl":  # As the model zoo has them.
        arrays = {key: value.numpy() for key, value in plain.state_dict().items()}
        (path := tmp_path / "zoo.pkl").write_bytes(pickle.dumps({"model": arrays, "__author__": "zoo"}))
    ours = build_model(stock_config(options={**EVERYTHING, WRAPPER_ON: True, "MODEL.BACKBONE.NAME": backbone}))
    checkpointer = DetectionCheckpointer(ours)
    assert checkpointer._load_model(checkpointer._load_file(str(path))) == ([], [], [])
    assert_close(ours.state_dict(), convert_detector(plain, FME(), FRPC(), SDropout(0.5)).state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"MODEL.ANYANGLE.FME.VIEWS": "d4"}, "views is 'c4' in the checkpoint and 'd4'"),
        ({"MODEL.ANYANGLE.FME.REDUCE": "mean"}, "reduce is 'max' in the checkpoint and 'mean'"),  # Of another length.
        ({FRPC_ON: False}, "only the checkpoint has FRPC"),
        ({FME_ON: False, FRPC_ON: False}, "bottom_up.anyangle_record.*only the checkpoint has FME"),
        ({DROPOUT: 0.0}, "box_head.anyangle_record.*only the checkpoint has SDropout"),
        ({DROPOUT: 0.25}, "p is 0.5 in the checkpoint and 0.25"),
        (None, "only the checkpoint has FME"),
    ],
)
def test_a_record_that_disagrees_is_refused_before_any_weight_changes(change, message, tmp_path):
    path = saved(build_model(stock_config(options=EVERYTHING)), tmp_path)
    cfg = stock_config(options=change and EVERYTHING | change)
    if change is None:
        del cfg.MODEL["ANYANGLE"]
    model = build_model(cfg)
    with unchanged(model), pytest.raises(RuntimeError, match=message):
        DetectionCheckpointer(model).load(path)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mask_rcnn", {"MODEL.ANYANGLE.FME.VIEWS": "c"}, "MODEL.ANYANGLE.FME: Unknown view 'c'"),
        ("mask_rcnn", {"MODEL.ANYANGLE.FME.REDUCE": "sum"}, "MODEL.ANYANGLE.FME: Unknown reduce 'sum'"),
        ("mask_rcnn", {"MODEL.ANYANGLE.FME.THROUGH": "res9"}, "through='res9' is no module"),
        ("mask_rcnn", {FRPC_ON: True, "MODEL.ANYANGLE.FRPC.ROTATE": 2.0}, "MODEL.ANYANGLE.FRPC: rotate"),
        ("mask_rcnn", {"MODEL.ANYANGLE.FRPC.ROTATE": 0.5}, "FRPC sets 'ROTATE', which would be ignored"),
        ("mask_rcnn", {"MODEL.ANYANGLE.WRAPPER.VIEWS": "d4"}, "WRAPPER sets 'VIEWS', which would be ignored"),
        ("mask_rcnn", {WRAPPER_ON: True, "MODEL.ANYANGLE.WRAPPER.VIEWS": "c8"}, "WRAPPER: .*'c8' holds other views"),
        ("mask_rcnn", {WRAPPER_ON: True, "MODEL.ANYANGLE.WRAPPER.REDUCE": "nms"}, "WRAPPER: Unknown reduce 'nms'"),
        ("mask_rcnn", {WRAPPER_ON: True, "MODEL.ANYANGLE.WRAPPER.KEYPOINT_FLIP": [0]}, "would be ignored"),
        ("keypoint_rcnn", {WRAPPER_ON: True, "MODEL.ANYANGLE.WRAPPER.VIEWS": "d4"}, "no data set says which"),
        ("mask_rcnn", {WRAPPER_ON: True, "MODEL.ANYANGLE.WRAPPER.ROUTE_COST": 3.0}, "ROUTE_COST would be ignored"),
        ("mask_rcnn", {WRAPPER_ON: True, "MODEL.ANYANGLE.WRAPPER.ROUTE_BY": "luck"}, "WRAPPER: Unknown by 'luck'"),
        ("mask_rcnn", {DROPOUT: 1.0}, "SPLIT_DROPOUT: p must"),
        ("retinanet", {DROPOUT: 0.5}, "SPLIT_DROPOUT: .*this RetinaNet has none"),
        ("mask_rcnn", {"MODEL.ANYANGLE.TIMM.NORM": "GN"}, "TIMM: Unknown norm 'GN'"),
        ("mask_rcnn", {"MODEL.ANYANGLE.TIMM.NAME": ""}, "TIMM: NAME is empty"),
        ("mask_rcnn", {"MODEL.ANYANGLE.TIMM.NAME": "resnet19"}, "TIMM: .*resnet19"),
        ("mask_rcnn", {"MODEL.ANYANGLE.TIMM.OUT_FEATURES": ["res6"]}, "TIMM: Unknown feature level .*'res6'"),
        ("mask_rcnn", {"MODEL.ANYANGLE.TIMM.OUT_FEATURES": ["res2"]}, "FPN.IN_FEATURES: Unknown feature level 'res3'"),
        ("mask_rcnn", {"MODEL.RPN.IN_FEATURES": ["p2", "p7"]}, "RPN.IN_FEATURES: Unknown feature level 'p7'"),
        (
            "semantic_fpn",
            {"MODEL.SEM_SEG_HEAD.IN_FEATURES": ["p2", "p1"]},
            "HEAD.IN_FEATURES: Unknown feature level 'p1'",
        ),
        ("mask_rcnn", {"MODEL.RESNETS.DEPTH": 101}, "MODEL.RESNETS sets 'DEPTH', which would be ignored"),
        ("mask_rcnn", {"MODEL.BACKBONE.NAME": "build_anyangle_resnet_fpn_backbone"}, "TIMM sets 'NAME'"),
    ],
)
def test_bad_values_name_their_key(name, options, message):
    with pytest.raises(ValueError, match=message):
        detector(name, options)


def test_misspelt_and_unused_keys_are_refused():
    cfg = stock_config()
    cfg.MODEL.ANYANGLE.FME.ENABLE = True
    with pytest.raises(ValueError, match=r"'ENABLE'. Did you mean 'ENABLED'"):
        build_model(cfg)
    with pytest.raises(ValueError, match=r"TIMM sets 'NAME'.*build_resnet_fpn_backbone"):
        build_model(stock_config(options={"MODEL.ANYANGLE.TIMM.NAME": "resnet18"}))
    with pytest.raises(ValueError, match=r"Did you mean 'mask_rcnn.yaml'"):
        config_file("mask_rcnn")


def test_detectron2s_own_mapper_follows_the_rotation_key():
    def augmentations(cfg, is_train=True):
        return [type(each) for each in DatasetMapper(cfg, is_train).augmentations.augs]

    assert RandomTurn in augmentations(config())
    assert RandomTurn not in augmentations(config(), is_train=False) + augmentations(get_cfg())
    with pytest.raises(ValueError, match=r"INPUT.RANDOM_ROTATION: Unknown rotation 'all'"):
        augmentations(config(options={"INPUT.RANDOM_ROTATION": "all"}))


@pytest.mark.parametrize("first", ["detectron2", "anyangle_detectron2"])
def test_the_environment_module_adds_the_keys(first):
    code = f"import {first}; from detectron2.config import get_cfg; print(get_cfg().MODEL.ANYANGLE.FME.VIEWS)"
    env = {**os.environ, "DETECTRON2_ENV_MODULE": "anyangle_detectron2.env"}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True).strip() == "c4"


def test_split_dropout_trains_on_the_mean_of_its_branches_losses(monkeypatch):
    plain = build_model(stock_config()).train()
    ours = convert_detector(copy.deepcopy(plain), SDropout(0.5))
    assert [name for name, _ in ours.roi_heads.box_head.named_children() if "fc" in name] == [
        f"fc{kind}{number}" for number in (1, 2) for kind in ("", "_relu", "_drop")
    ]
    assert ours.state_dict().keys() - plain.state_dict().keys() == {"roi_heads.box_head.anyangle_record"}
    batch, draws = training_batch(), torch.rand(16)
    monkeypatch.setattr(torch, "rand", lambda shape, device: draws.expand(shape))

    def backward(model, share):
        torch.manual_seed(1)
        with EventStorage():
            (sum(model(batch).values()) * share).backward()

    backward(ours, 1)
    head = plain.roi_heads.box_head
    for first in (draws >= 0.5, draws <= 0.5):
        for second in (draws >= 0.5, draws <= 0.5):
            with (
                head.fc_relu1.register_forward_hook(lambda *call, kept=first: call[2] * kept * 2),
                head.fc_relu2.register_forward_hook(lambda *call, kept=second: call[2] * kept * 2),
            ):
                backward(plain, 1 / 4)
    assert_close(gradients(ours), gradients(plain), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml", EVERYTHING),
        ("COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml", {**EVERYTHING, "MODEL.ROI_BOX_HEAD.TRAIN_ON_PRED_BOXES": True}),
        (
            "COCO-Detection/faster_rcnn_R_50_C4_1x.yaml",
            {FME_ON: True, FRPC_ON: True, "MODEL.RESNETS.OUT_FEATURES": ["res4"]},
        ),
    ],
)
def test_other_stock_models_train_in_mixed_precision_and_predict(path, options):
    model = build_model(stock_config(path, options)).train()
    with EventStorage(), torch.autocast("cpu", torch.bfloat16):
        loss = sum(model(training_batch()).values())
    loss.backward()
    assert all(each.grad.isfinite().all() for each in model.parameters() if each.requires_grad)
    assert len(model.eval()([{"image": picture()}])[0]["instances"]) > 0


def test_converting_again_replaces_and_a_refusal_changes_nothing():
    model = convert_detector(build_model(stock_config()), FME(), SDropout(0.5))
    convert_detector(model, FME("d4"), SDropout(0.25))
    assert re.findall(r"\d views|p=\S+", describe(model)) == ["8 views", "p=0.25", "p=0.25"]
    for recipes in ([], [FME(), SDropout()], [FME(through="res9"), SDropout(0.1)]):
        with unchanged(model), pytest.raises(ValueError, match=r"recipe|SDropout\(p\)|res9"):
            convert_detector(model, *recipes)
    with pytest.raises(ValueError, match="one Detectron2 Backbone"):
        convert_detector(nn.Linear(1, 1), FME())
