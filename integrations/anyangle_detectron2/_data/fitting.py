"""Fitting a config to its data sets: class counts come from the data, and what cannot work is refused early."""

from detectron2.config import CfgNode, get_cfg
from detectron2.data import MetadataCatalog

from anyangle_detectron2._config import head_keys, labels_of
from anyangle_detectron2._data.checks import Needs, check_annotations
from anyangle_detectron2._data.labels import settle_labels
from anyangle_detectron2._runs import names_own_checkpoint

_USUAL_OKS_SIGMA = 0.07
"""About the mean of COCO's, for data sets that have none of their own."""


def has_rotated_boxes(cfg: CfgNode) -> bool:
    return cfg.MODEL.PROPOSAL_GENERATOR.NAME == "RRPN"


def fit_to_datasets(cfg: CfgNode) -> CfgNode:
    """Register the data sets that are paths, and give a copy of the config with the names of their classes."""
    cfg = cfg.clone()
    cfg.defrost()
    names = (*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST)
    heads = [head for head in head_keys(cfg) if head != "RPN"]
    counts = [cfg.MODEL[head].NUM_CLASSES - (head == "SEM_SEG_HEAD") for head in heads]
    trained = labels_of(cfg) if names_own_checkpoint(cfg) or not cfg.DATASETS.TRAIN else {}
    labels = settle_labels(names, trained, counts)
    if "ANYANGLE" in cfg.MODEL:
        cfg.MODEL.ANYANGLE.LABELS = CfgNode(
            {field.upper(): value if _is_learnt(cfg, field) else [] for field, value in labels.items()}
        )
    for name in names:
        metadata = MetadataCatalog.get(name)
        for head in heads:
            classes = metadata.get("stuff_classes" if head == "SEM_SEG_HEAD" else "thing_classes")
            _set_count(cfg, head, "NUM_CLASSES", classes, name)
        if cfg.MODEL.KEYPOINT_ON:
            _set_count(cfg, "ROI_KEYPOINT_HEAD", "NUM_KEYPOINTS", metadata.get("keypoint_names"), name)
    check_annotations(cfg.DATASETS.TRAIN, cfg.DATASETS.TEST, _needs(cfg))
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


def _is_learnt(cfg: CfgNode, field: str) -> bool:
    if field == "stuff_classes":
        return "SEM_SEG_HEAD" in head_keys(cfg)
    return cfg.MODEL.KEYPOINT_ON if field.startswith("keypoint") else head_keys(cfg) != ["RPN"]


def _needs(cfg: CfgNode) -> Needs:
    return Needs(
        objects=head_keys(cfg) != ["SEM_SEG_HEAD"],
        masks=cfg.INPUT.MASK_FORMAT if cfg.MODEL.MASK_ON else None,
        semantic="SEM_SEG_HEAD" in head_keys(cfg),
        keypoints=cfg.MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS if cfg.MODEL.KEYPOINT_ON else 0,
        rotated_boxes=has_rotated_boxes(cfg),
    )
