"""Small detectors and data that the Detectron2 tests share."""

import json
from pathlib import Path

import detectron2
import numpy as np
import torch
from detectron2.config import get_cfg
from detectron2.modeling import build_model
from detectron2.structures import BitMasks, Boxes, Instances
from PIL import Image

from anyangle_detectron2 import add_anyangle_config, config_file, train_net

CONFIGS = ["faster_rcnn", "mask_rcnn", "keypoint_rcnn", "retinanet", "rotated_rcnn", "semantic_fpn"]
KEYPOINTS = ["top", "left_foot", "right_foot"]
FME_ON, FRPC_ON, WRAPPER_ON = (f"MODEL.ANYANGLE.{section}.ENABLED" for section in ("FME", "FRPC", "WRAPPER"))

HEADS = {
    "MODEL.DEVICE": "cpu",
    "MODEL.FPN.OUT_CHANNELS": 32,
    "MODEL.RPN.PRE_NMS_TOPK_TRAIN": 100,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 20,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 12,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 8,
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.0,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 16,
    "MODEL.ROI_MASK_HEAD.CONV_DIM": 8,
    "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS": (8,),
    "MODEL.RETINANET.NUM_CONVS": 1,
    "MODEL.RETINANET.SCORE_THRESH_TEST": 0.0,
    "MODEL.RETINANET.TOPK_CANDIDATES_TEST": 20,
    "MODEL.SEM_SEG_HEAD.CONVS_DIM": 32,
    "INPUT.MIN_SIZE_TRAIN": (48, 64),
    "INPUT.MIN_SIZE_TEST": 64,
    "DATALOADER.NUM_WORKERS": 0,
    "SOLVER.IMS_PER_BATCH": 2,
    "SOLVER.MAX_ITER": 3,
    "SOLVER.BASE_LR": 1e-4,
    "TEST.DETECTIONS_PER_IMAGE": 10,
    "SEED": 0,
}
TIMM = {"MODEL.ANYANGLE.TIMM.NAME": "test_resnet", "MODEL.ANYANGLE.TIMM.PRETRAINED": False}
RESNET = {
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 8,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 16,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 4,
    "MODEL.RESNETS.OUT_FEATURES": ["res2", "res3", "res4", "res5"],
    "MODEL.PIXEL_STD": [57.0, 57.0, 57.0],
}
COUNTS = {
    "MODEL.ROI_HEADS.NUM_CLASSES": 2,
    "MODEL.RETINANET.NUM_CLASSES": 2,
    "MODEL.SEM_SEG_HEAD.NUM_CLASSES": 3,
    "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS": 3,
}


def flat(options):
    return [item for pair in options.items() for item in pair]


def config(name="mask_rcnn", options=None):
    """A shipped config, made small."""
    cfg = add_anyangle_config(get_cfg())
    cfg.merge_from_file(config_file(f"{name}.yaml"))
    cfg.merge_from_list(flat(HEADS | TIMM | COUNTS | (options or {})))
    return cfg


def stock_config(path="COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml", options=None):
    """One of Detectron2's own configs, made small."""
    cfg = add_anyangle_config(get_cfg())
    cfg.merge_from_file(f"{detectron2.__path__[0]}/model_zoo/configs/{path}")
    cfg.merge_from_list(flat(HEADS | RESNET | COUNTS | {"MODEL.WEIGHTS": ""} | (options or {})))
    return cfg


def arguments(name, folder, *flags, options=None):
    options = HEADS | TIMM | {"MODEL.RPN.PRE_NMS_TOPK_TEST": 50, "OUTPUT_DIR": str(folder)} | (options or {})
    return ["--config-file", f"{name}.yaml", *flags, *map(str, flat(options))]


def lazy_arguments(folder, *flags, steps=2, overrides=()):
    network, heads = "model.model.backbone.bottom_up", "model.model.roi_heads"
    return [
        *("--config-file", "mask_rcnn_lazy.py", *flags),
        *(f"{network}.name=test_resnet", f"{network}.pretrained=False", "data.num_classes=2", "data.short_edge=48"),
        *(f"{heads}.batch_size_per_image=8", f"{heads}.mask_head.conv_dims=[8]", f"{heads}.box_head.fc_dims=[16]"),
        *(f"{heads}.box_predictor.input_shape.channels=16", "model.model.proposal_generator.post_nms_topk=[10,10]"),
        *("dataloader.train.total_batch_size=2", "dataloader.train.num_workers=0", "dataloader.test.num_workers=0"),
        *("optimizer.lr=0.0001", f"train.max_iter={steps}", f"train.output_dir={folder}", "train.device=cpu"),
        *overrides,
    ]


def run(argv):
    return train_net.run(train_net.parse([*map(str, argv)]))


def weights(path):
    return torch.load(path, weights_only=True)


def saved_config(folder):
    cfg = add_anyangle_config(get_cfg())
    cfg.merge_from_file(str(Path(folder, "config.yaml")))
    return cfg


def rewritten(dataset, path, change, encoding="utf-8"):
    data = json.loads(Path(dataset).read_text())
    change(data)
    path.write_text(json.dumps(data, indent=1, ensure_ascii=False), encoding=encoding, newline="\r\n")
    return f"{path}::{Path(dataset).parent}"


def add_grouping_category(data, name="shapes"):
    """As Roboflow does."""
    for category in data["categories"]:
        category["supercategory"] = name
    data["categories"].insert(0, {"id": 0, "name": name, "supercategory": "none"})


def detector(name="mask_rcnn", options=None):
    return build_model(config(name, options)).eval()


def picture(height=50, width=83):
    return torch.randint(0, 256, (3, height, width), dtype=torch.uint8)


def training_batch():
    """Two sizes, and an image with no object."""
    batch = []
    for size, boxes in (((50, 83), [[5, 5, 40, 30], [30, 10, 70, 45]]), ((70, 45), [])):
        masks = torch.zeros(len(boxes), *size, dtype=torch.bool)
        for mask, (left, top, right, bottom) in zip(masks, boxes, strict=True):
            mask[top:bottom, left:right] = True
        fields = {
            "gt_boxes": Boxes(torch.tensor(boxes)),
            "gt_classes": torch.arange(len(boxes)),
            "gt_masks": BitMasks(masks),
        }
        batch.append({"image": picture(*size), "instances": Instances(size, **fields)})
    return batch


def write_dataset(folder, rotated=False):
    """Bright triangles, in images of mixed sizes. One image has no object."""
    random = np.random.default_rng(0)
    images, annotations = [], []
    for number, (height, width) in enumerate([(48, 64), (70, 50), (60, 60), (48, 80)]):
        pixels = random.integers(0, 50, (height, width, 3), dtype=np.uint8)
        for category, (x, y) in list(zip((3, 7), ((6, 8), (24, 22)), strict=True))[: min(number, 2)]:
            for row in range(20):
                pixels[y + row, x + 10 - row // 2 : x + 10 + row // 2] = 255
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": number,
                    "category_id": category,
                    "bbox": [x + 10, y + 10, 20, 20, 15] if rotated else [x, y, 20, 20],
                    "area": 400,
                    "iscrowd": 0,
                    "segmentation": [[x + 10, y, x, y + 20, x + 20, y + 20]],
                    "keypoints": [x + 10, y, 2, x, y + 19, 2, x + 19, y + 19, 2],
                    "num_keypoints": 3,
                }
            )
        Image.fromarray(pixels).save(folder / f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png", "height": height, "width": width})
    categories = [{"id": 3, "name": "near", "keypoints": KEYPOINTS}, {"id": 7, "name": "far", "keypoints": KEYPOINTS}]
    path = folder / "annotations.json"
    path.write_text(json.dumps({"info": {}, "images": images, "annotations": annotations, "categories": categories}))
    return str(path)
