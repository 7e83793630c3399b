"""Fitting a config to its data sets: class counts come from the data, and what cannot work is refused early."""

from typing import Any

from detectron2.config import CfgNode, get_cfg
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode
from detectron2.utils.file_io import PathManager

from anyangle_detectron2._config import head_keys
from anyangle_detectron2._data.coco import register_dataset

_USUAL_OKS_SIGMA = 0.07
"""About the mean of COCO's, for data sets that have none of their own."""


def has_rotated_boxes(cfg: CfgNode) -> bool:
    return cfg.MODEL.PROPOSAL_GENERATOR.NAME == "RRPN"


def fit_to_datasets(cfg: CfgNode) -> CfgNode:
    """Register the data sets that are paths, and give a copy of the config with their numbers of classes."""
    cfg = cfg.clone()
    cfg.defrost()
    names = [register_dataset(name) for name in (*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST)]
    for field in ("thing_classes", "keypoint_names"):
        found = {name: value for name in names if (value := MetadataCatalog.get(name).get(field))}
        if len(set(map(tuple, found.values()))) > 1:
            raise ValueError(f"The data sets differ in their {field}, in the order of their ids: {found}.")
    for name in names:
        metadata = MetadataCatalog.get(name)
        for head in head_keys(cfg):
            if head != "RPN":
                classes = metadata.get("stuff_classes" if head == "SEM_SEG_HEAD" else "thing_classes")
                _set_count(cfg, head, "NUM_CLASSES", classes, name)
        if cfg.MODEL.KEYPOINT_ON:
            _set_count(cfg, "ROI_KEYPOINT_HEAD", "NUM_KEYPOINTS", metadata.get("keypoint_names"), name)
        _check_annotations(cfg, name)
    if cfg.MODEL.KEYPOINT_ON:
        count = cfg.MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS
        if not cfg.TEST.KEYPOINT_OKS_SIGMAS and count != get_cfg().MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS:
            cfg.TEST.KEYPOINT_OKS_SIGMAS = [_USUAL_OKS_SIGMA] * count
        if len(cfg.TEST.KEYPOINT_OKS_SIGMAS) not in (0, count):
            raise ValueError(f"TEST.KEYPOINT_OKS_SIGMAS must hold one value for each of the {count} keypoints.")
    cfg.freeze()
    return cfg


def _set_count(cfg: CfgNode, section: str, key: str, names: list[str] | None, dataset: str) -> None:
    if names is None:
        return
    if cfg.MODEL[section][key] not in (len(names), get_cfg().MODEL[section][key]):
        raise ValueError(f"MODEL.{section}.{key} is {cfg.MODEL[section][key]}, and {dataset} has {len(names)}.")
    cfg.MODEL[section][key] = len(names)


def _check_annotations(cfg: CfgNode, dataset: str) -> None:
    is_semantic = "SEM_SEG_HEAD" in head_keys(cfg)

    def problem(record: dict[str, Any], annotation: dict[str, Any]) -> str | None:
        mask = annotation.get("segmentation")
        if not mask and (cfg.MODEL.MASK_ON or (is_semantic and "sem_seg_file_name" not in record)):
            return "has no segmentation, which this model needs"
        if annotation.get("iscrowd"):
            return None
        if isinstance(mask, dict) and cfg.MODEL.MASK_ON and cfg.INPUT.MASK_FORMAT != "bitmask":
            return "has a run-length mask, which needs INPUT.MASK_FORMAT bitmask"
        if annotation["bbox_mode"] == BoxMode.XYWHA_ABS and not has_rotated_boxes(cfg):
            return "has a rotated box, which needs rotated_rcnn.yaml"
        count = cfg.MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS
        if cfg.MODEL.KEYPOINT_ON and len(annotation.get("keypoints", ())) != 3 * count:
            return f"does not have {count} keypoints"
        return None

    records = DatasetCatalog.get(dataset)
    if records and not PathManager.isfile(first := records[0]["file_name"]):
        raise ValueError(f"The image {first} does not exist. Give the images' folder, as in annotations.json::folder.")
    for record in records:
        for annotation in record.get("annotations", ()):
            if reason := problem(record, annotation):
                raise ValueError(f"In {dataset}, an object in {record['file_name']} {reason}.")
