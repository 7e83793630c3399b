"""The registered backbones: Detectron2's ResNet or a timm model, bare or under an FPN, converted as the keys say."""

from collections.abc import Callable, Iterable, Sequence

from detectron2.config import CfgNode, get_cfg
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, Backbone, build_resnet_backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool, LastLevelP6P7

from anyangle.extend import check_choice, listing
from anyangle_detectron2._config import backbone_recipes, blaming, check_section, head_keys, keys_of
from anyangle_detectron2._convert import check_records_on_load, convert_detector
from anyangle_detectron2._timm import timm_backbone

_BUILDERS: list[Callable[[CfgNode, ShapeSpec], Backbone]] = []


def _register(builder: Callable[[CfgNode, ShapeSpec], Backbone]) -> Callable[[CfgNode, ShapeSpec], Backbone]:
    BACKBONE_REGISTRY.register(builder)
    _BUILDERS.append(builder)
    return builder


def converts_itself(cfg: CfgNode) -> bool:
    return BACKBONE_REGISTRY.get(cfg.MODEL.BACKBONE.NAME) in _BUILDERS


def convert_backbone(cfg: CfgNode, backbone: Backbone) -> Backbone:
    if recipes := backbone_recipes(cfg):
        with blaming("MODEL.ANYANGLE"):
            convert_detector(backbone, *recipes)
    return check_records_on_load(backbone)


def check_levels(key: str, levels: Iterable[str], choices: Sequence[str]) -> None:
    with blaming(key):
        for level in levels:
            check_choice("feature level", level, choices)


@_register
def build_anyangle_resnet_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    check_section(cfg, "TIMM", False, f"the backbone is {cfg.MODEL.BACKBONE.NAME}")
    check_levels("MODEL.RESNETS.OUT_FEATURES", cfg.MODEL.RESNETS.OUT_FEATURES, ["stem", "res2", "res3", "res4", "res5"])
    return convert_backbone(cfg, build_resnet_backbone(cfg, input_shape))


@_register
def build_anyangle_timm_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    keys, unchanged = keys_of(cfg).TIMM, get_cfg().MODEL.RESNETS
    # Every base config sets OUT_FEATURES, and a level that is missing raises its own error.
    changed = [key for key, value in unchanged.items() if key != "OUT_FEATURES" and cfg.MODEL.RESNETS[key] != value]
    has_res5_head = cfg.MODEL.ROI_HEADS.NAME == "Res5ROIHeads" and "ROI_HEADS" in head_keys(cfg)
    if changed and not has_res5_head:
        raise ValueError(f"MODEL.RESNETS sets {listing(changed)}, which would be ignored: the backbone is timm's.")
    with blaming("MODEL.ANYANGLE.TIMM"):
        if not keys.NAME:
            raise ValueError("NAME is empty. Give a timm model, such as 'resnet50.a1_in1k'.")
        if input_shape.channels != len(cfg.MODEL.PIXEL_MEAN):
            raise ValueError(f"The input has {input_shape.channels} channels, and MODEL.PIXEL_MEAN has another number.")
        backbone = timm_backbone(
            keys.NAME,
            pixel_mean=cfg.MODEL.PIXEL_MEAN,
            pixel_std=cfg.MODEL.PIXEL_STD,
            input_format=cfg.INPUT.FORMAT,
            out_features=keys.OUT_FEATURES,
            pretrained=keys.PRETRAINED,
            norm=keys.NORM,
            freeze_at=cfg.MODEL.BACKBONE.FREEZE_AT,
            **keys.KWARGS,
        )
    return convert_backbone(cfg, backbone)


def _with_fpn(cfg: CfgNode, bottom_up: Backbone, is_retinanet: bool = False) -> Backbone:
    keys, shapes = cfg.MODEL.FPN, bottom_up.output_shape()
    if not keys.IN_FEATURES:
        raise ValueError(f"MODEL.FPN.IN_FEATURES is empty. The backbone gives {', '.join(shapes)}.")
    check_levels("MODEL.FPN.IN_FEATURES", keys.IN_FEATURES, list(shapes))
    top = keys.IN_FEATURES[-1]
    if is_retinanet:
        top_block = LastLevelP6P7(shapes[top].channels, keys.OUT_CHANNELS, top)
    else:
        top_block = LastLevelMaxPool()
        top_block.in_feature = f"p{shapes[top].stride.bit_length() - 1}"
    fpn = FPN(bottom_up, keys.IN_FEATURES, keys.OUT_CHANNELS, keys.NORM, top_block, keys.FUSE_TYPE)
    fpn._size_divisibility = max(fpn.size_divisibility, bottom_up.size_divisibility)  # FPN ignores the latter.
    return check_records_on_load(fpn)


@_register
def build_anyangle_resnet_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    return _with_fpn(cfg, build_anyangle_resnet_backbone(cfg, input_shape))


@_register
def build_anyangle_timm_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    return _with_fpn(cfg, build_anyangle_timm_backbone(cfg, input_shape))


@_register
def build_anyangle_retinanet_resnet_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    return _with_fpn(cfg, build_anyangle_resnet_backbone(cfg, input_shape), is_retinanet=True)


@_register
def build_anyangle_retinanet_timm_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    return _with_fpn(cfg, build_anyangle_timm_backbone(cfg, input_shape), is_retinanet=True)
