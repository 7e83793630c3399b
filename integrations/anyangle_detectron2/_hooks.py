"""Hooks, so that the keys hold in Detectron2's own functions, whichever script calls them.

Detectron2 has no other way to act on a key, and one that it passed over would give a wrong model without a word.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from detectron2.config import CfgNode, LazyConfig
from detectron2.data import detection_utils
from detectron2.modeling import build_backbone
from detectron2.modeling.meta_arch import build
from detectron2.modeling.roi_heads import mask_head
from detectron2.utils.file_io import PathManager
from fvcore.common.registry import Registry
from torch import Tensor, nn

from anyangle.extend import Detectron2Detectors, has_graft, parse_views, views_name
from anyangle_detectron2._backbones import check_levels, convert_backbone, converts_itself
from anyangle_detectron2._config import (
    blaming,
    check_section,
    head_keys,
    head_recipes,
    is_enabled,
    keys_of,
    labels_of,
    without_download,
    wrapper_views,
)
from anyangle_detectron2._convert import check_records_on_load, convert_detector
from anyangle_detectron2._data.coco import keypoint_flip_of
from anyangle_detectron2._data.labels import publish_labels
from anyangle_detectron2._data.rotation import RandomTurn
from anyangle_detectron2._lazy_runs import follow_lazy_folder
from anyangle_detectron2._runs import follow_folder, names_own_checkpoint
from anyangle_detectron2._solver import FOLLOWS_THE_RUN, warmup_steps
from anyangle_detectron2._timm import TimmBackbone
from anyangle_detectron2._wrapper import wrap_detector


def _check_head_levels(cfg: CfgNode, levels: list[str]) -> None:
    for key in head_keys(cfg):
        check_levels(f"MODEL.{key}.IN_FEATURES", cfg.MODEL[key].IN_FEATURES, levels)


def _build(architecture: Callable[[CfgNode], Any], cfg: CfgNode) -> nn.Module:
    if "ANYANGLE" not in cfg.MODEL:
        return check_records_on_load(architecture(cfg))
    try:
        model = architecture(without_download(cfg) if names_own_checkpoint(cfg) else cfg)
    except KeyError:  # What a head makes of a missing level.
        _check_head_levels(cfg, list(build_backbone(cfg).output_shape()))
        raise
    if head_keys(cfg):
        _check_head_levels(cfg, list(model.backbone.output_shape()))
    is_timm = any(has_graft(module, TimmBackbone) for module in model.modules())
    check_section(cfg, "TIMM", is_timm, f"the backbone is {cfg.MODEL.BACKBONE.NAME}")
    if not converts_itself(cfg):
        convert_backbone(cfg, model)
    if recipes := head_recipes(cfg):
        with blaming("MODEL.ANYANGLE.SPLIT_DROPOUT"):
            convert_detector(model, *recipes)
    datasets = (*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST)
    publish_labels(datasets, labels_of(cfg))
    if is_enabled(cfg, "WRAPPER"):
        keys = keys_of(cfg).WRAPPER
        with blaming("MODEL.ANYANGLE.WRAPPER"):
            flip = keys.KEYPOINT_FLIP or None
            mirrors = any(view.mirror for view in parse_views(views_name(keys.VIEWS)))
            if flip is None and mirrors and Detectron2Detectors().has_keypoints(model):
                flip = labels_of(cfg)["keypoint_flip"] or keypoint_flip_of(datasets)
            wrap_detector(model, wrapper_views(cfg), keys.REDUCE, keys.IOU_THRESH, flip)
    return check_records_on_load(model)


class _Architectures(Registry):  # type: ignore[misc]
    """The registry as `build_model` sees it. Everyone else keeps the original, which shares its entries."""

    def get(self, name: str) -> Callable[[CfgNode], nn.Module]:
        return functools.partial(_build, super().get(name))


def _build_augmentation(cfg: CfgNode, is_train: bool) -> list[Any]:
    augmentations = _plain_augmentation(cfg, is_train)
    if is_train and (angles := cfg.INPUT.get("RANDOM_ROTATION", "none")) != "none":
        with blaming("INPUT.RANDOM_ROTATION"):
            augmentations.append(RandomTurn(angles, cfg.MODEL.SEM_SEG_HEAD.IGNORE_VALUE))
    return augmentations


def _warmup_iters(solver: CfgNode) -> int:
    if "WARMUP_ITERS" not in solver:
        raise AttributeError("WARMUP_ITERS")
    return warmup_steps(solver.MAX_ITER) if solver["WARMUP_ITERS"] == FOLLOWS_THE_RUN else solver["WARMUP_ITERS"]


def _load_yaml(cls: type[CfgNode], filename: str, allow_unsafe: bool = False) -> Any:
    loaded = _plain_yaml(cls, filename, allow_unsafe)
    follow_folder(loaded, os.fspath(filename))
    return loaded


def _load_lazy(filename: str, keys: Any = None) -> Any:
    loaded = _plain_lazy(filename, keys)
    if keys is None and "anyangle" in loaded:
        follow_lazy_folder(loaded, filename)
    return loaded


def _mask_loss(logits: Tensor, instances: list[Any], *args: Any, **kwargs: Any) -> Tensor:
    """An object that has a box and no mask trains the box head alone."""
    if any(each.has("gt_has_mask") for each in instances):
        kept = [
            each.get_fields().get("gt_has_mask", logits.new_ones(len(each), dtype=torch.bool)) for each in instances
        ]
        logits, instances = logits[torch.cat(kept)], [each[keep] for each, keep in zip(instances, kept, strict=True)]
    return _plain_mask_loss(logits, instances, *args, **kwargs)


PathManager.set_logging(False)  # iopath's telemetry prints a traceback on its first use.
CfgNode.WARMUP_ITERS = property(_warmup_iters)
_plain_yaml, CfgNode.load_yaml_with_base = CfgNode.load_yaml_with_base.__func__, classmethod(_load_yaml)
_plain_lazy, LazyConfig.load = LazyConfig.load, staticmethod(_load_lazy)
_plain_mask_loss, mask_head.mask_rcnn_loss = mask_head.mask_rcnn_loss, _mask_loss
_architectures = _Architectures("META_ARCH")
_architectures._obj_map = build.META_ARCH_REGISTRY._obj_map
build.META_ARCH_REGISTRY = _architectures
_plain_augmentation, detection_utils.build_augmentation = detection_utils.build_augmentation, _build_augmentation
