"""Mask R-CNN as a LazyConfig. Override `data.num_classes`, and give the data sets with --train and --test."""

import torch
from detectron2 import data as d2_data
from detectron2 import modeling
from detectron2.config import LazyCall as L
from detectron2.data import transforms
from detectron2.evaluation import COCOEvaluator
from detectron2.layers import ShapeSpec
from detectron2.modeling import anchor_generator, box_regression, matcher, poolers, proposal_generator, roi_heads
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from detectron2.solver import WarmupParamScheduler, get_default_optimizer_params
from fvcore.common.param_scheduler import CosineParamScheduler
from omegaconf import OmegaConf

from anyangle import FME
from anyangle_detectron2 import RandomTurn, RotationMapper, convert_detector, timm_backbone, warmup_length

data = {
    "num_classes": 80,
    "format": "RGB",
    "mean": [123.675, 116.28, 103.53],
    "std": [58.395, 57.12, 57.375],
    "short_edge": 800,
}
train = {
    "output_dir": "./output",
    "init_checkpoint": "",
    "max_iter": 90000,
    "device": "cuda" if torch.cuda.is_available() else "cpu",
    "amp": {"enabled": False},
    "ddp": {"broadcast_buffers": False},
    "checkpointer": {"period": 5000},
    "eval_period": 5000,
    "log_period": 20,
}

_LEVELS = ["p2", "p3", "p4", "p5"]
_WIDTH = 256


def _pooler(size: int) -> object:
    scales = [1 / 4, 1 / 8, 1 / 16, 1 / 32]
    return L(poolers.ROIPooler)(output_size=size, scales=scales, sampling_ratio=0, pooler_type="ROIAlignV2")


_detector = L(modeling.GeneralizedRCNN)(
    backbone=L(modeling.FPN)(
        bottom_up=L(timm_backbone)(
            name="resnet50.tv_in1k",
            pretrained=True,
            freeze_at=2,
            pixel_mean="${data.mean}",
            pixel_std="${data.std}",
            input_format="${data.format}",
        ),
        in_features=["res2", "res3", "res4", "res5"],
        out_channels=_WIDTH,
        top_block=L(LastLevelMaxPool)(),
    ),
    proposal_generator=L(proposal_generator.RPN)(
        in_features=[*_LEVELS, "p6"],
        head=L(proposal_generator.StandardRPNHead)(in_channels=_WIDTH, num_anchors=3),
        anchor_generator=L(anchor_generator.DefaultAnchorGenerator)(
            sizes=[[32], [64], [128], [256], [512]], aspect_ratios=[0.5, 1, 2], strides=[4, 8, 16, 32, 64], offset=0
        ),
        anchor_matcher=L(matcher.Matcher)(thresholds=[0.3, 0.7], labels=[0, -1, 1], allow_low_quality_matches=True),
        box2box_transform=L(box_regression.Box2BoxTransform)(weights=[1, 1, 1, 1]),
        batch_size_per_image=256,
        positive_fraction=0.5,
        pre_nms_topk=(2000, 1000),
        post_nms_topk=(1000, 1000),
    ),
    roi_heads=L(roi_heads.StandardROIHeads)(
        num_classes="${data.num_classes}",
        batch_size_per_image=512,
        positive_fraction=0.25,
        proposal_matcher=L(matcher.Matcher)(thresholds=[0.5], labels=[0, 1]),
        box_in_features=_LEVELS,
        box_pooler=_pooler(7),
        box_head=L(roi_heads.FastRCNNConvFCHead)(
            input_shape=L(ShapeSpec)(channels=_WIDTH, height=7, width=7), conv_dims=[], fc_dims=[1024, 1024]
        ),
        box_predictor=L(roi_heads.FastRCNNOutputLayers)(
            input_shape=L(ShapeSpec)(channels=1024),
            box2box_transform=L(box_regression.Box2BoxTransform)(weights=[10, 10, 5, 5]),
            num_classes="${data.num_classes}",
            test_score_thresh=0.05,
        ),
        mask_in_features=_LEVELS,
        mask_pooler=_pooler(14),
        mask_head=L(roi_heads.MaskRCNNConvUpsampleHead)(
            input_shape=L(ShapeSpec)(channels=_WIDTH, height=14, width=14),
            num_classes="${data.num_classes}",
            conv_dims=[_WIDTH] * 5,
        ),
    ),
    pixel_mean="${data.mean}",
    pixel_std="${data.std}",
    input_format="${data.format}",
)
model = L(convert_detector)(model=_detector, recipes=[FME().to_dict()])

_resize = L(transforms.ResizeShortestEdge)(short_edge_length="${data.short_edge}", max_size=1333)
dataloader = OmegaConf.create()
dataloader.train = L(d2_data.build_detection_train_loader)(
    dataset=L(d2_data.get_detection_dataset_dicts)(names="coco_2017_train", filter_empty=False),
    mapper=L(RotationMapper)(
        is_train=True,
        augmentations=[_resize, L(RandomTurn)(angles="any")],
        image_format="${data.format}",
        masks="bitmask",
    ),
    total_batch_size=16,
    num_workers=4,
)
dataloader.test = L(d2_data.build_detection_test_loader)(
    dataset=L(d2_data.get_detection_dataset_dicts)(names="coco_2017_val", filter_empty=False),
    mapper=L(RotationMapper)(is_train=False, augmentations=[_resize], image_format="${data.format}"),
    num_workers=4,
)
dataloader.evaluator = L(COCOEvaluator)(dataset_name="${..test.dataset.names}")

optimizer = L(torch.optim.SGD)(
    params=L(get_default_optimizer_params)(weight_decay_norm=0.0), lr=0.02, momentum=0.9, weight_decay=1e-4
)
lr_multiplier = L(WarmupParamScheduler)(
    scheduler=L(CosineParamScheduler)(start_value=1, end_value=0),
    warmup_factor=0.001,
    warmup_length=L(warmup_length)(max_iter="${train.max_iter}"),
)
