"""Opening a finished run's folder."""

import os
from typing import NamedTuple

from detectron2.config import LazyConfig, get_cfg, instantiate
from detectron2.data import MetadataCatalog
from detectron2.data.transforms import ResizeShortestEdge
from detectron2.modeling import build_model
from detectron2.utils.file_io import PathManager
from omegaconf import OmegaConf
from torch import nn

from anyangle.extend import HoldsRouter
from anyangle_detectron2._checkpoints import load_for_evaluation
from anyangle_detectron2._config import add_anyangle_config, head_keys, labels_of, without_download
from anyangle_detectron2._convert import check_records_on_load
from anyangle_detectron2._lazy import lazy_without_download
from anyangle_detectron2._lazy_runs import is_lazy
from anyangle_detectron2._runs import CONFIG, ROUTED_WEIGHTS, latest_checkpoint


class TrainedRun(NamedTuple):
    model: nn.Module
    """In eval mode, on the CPU."""
    classes: list[str]
    keypoints: list[str]
    colours: str
    """`"RGB"`, `"BGR"` or `"L"`."""
    shortest_side: int
    longest_side: int
    """Of its test images. A shortest side of 0 leaves them as they are."""


def load_run(folder: str, weights: str | None = None) -> TrainedRun:
    """The model that a run's folder holds, with what it takes to call it. By default it has the last weights."""
    config, routed = (os.path.join(folder, name) for name in (CONFIG, ROUTED_WEIGHTS))  # noqa: PTH118
    run = _of_lazy_config(config) if is_lazy(config) else _of_yaml(config)
    has_router = isinstance(run.model, HoldsRouter) and PathManager.isfile(routed)
    load_for_evaluation(run.model, folder, weights or (routed if has_router else latest_checkpoint(folder)), False)
    run.model.eval()
    return run


def _of_yaml(config: str) -> TrainedRun:
    cfg = add_anyangle_config(get_cfg())
    cfg.merge_from_file(config, allow_unsafe=False)
    cfg.MODEL.DEVICE, labels = "cpu", labels_of(cfg)
    model, names = build_model(without_download(cfg)), list(labels["thing_classes"])
    if not names and (heads := [head for head in head_keys(cfg) if head in ("ROI_HEADS", "RETINANET")]):
        known = (MetadataCatalog.get(name).get("thing_classes") for name in (*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST))
        names = next(filter(None, known), [f"class {index}" for index in range(cfg.MODEL[heads[0]].NUM_CLASSES)])
    sides = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
    return TrainedRun(model, names, list(labels["keypoint_names"]), cfg.INPUT.FORMAT, *sides)


def _of_lazy_config(config: str) -> TrainedRun:
    cfg = LazyConfig.load(config)
    model, mapper = check_records_on_load(instantiate(lazy_without_download(cfg).model)), cfg.dataloader.test.mapper
    resizes = [each for each in instantiate(mapper.augmentations) if isinstance(each, ResizeShortestEdge)]
    sides = (resizes[0].short_edge_length[0], resizes[0].max_size) if resizes else (0, 0)
    names, points = (
        list(OmegaConf.select(cfg, f"anyangle.labels.{key}", default=[])) for key in ("thing_classes", "keypoint_names")
    )
    return TrainedRun(model, names, points, mapper.image_format, *sides)
