"""The papers' networks in forms that suit small images, assembled from timm's blocks.

Importing this module registers their names. `stem_stride=2` quarters the arithmetic.
"""

from collections import OrderedDict
from collections.abc import Sequence

import timm
from timm.layers import ClassifierHead, ConvNormAct
from timm.models import register_model
from timm.models.resnet import BasicBlock, ResNet
from timm.models.resnetv2 import ResNetV2
from torch import nn

import anyangle_timm  # noqa: F401


@register_model
def small_resnet18(
    num_classes: int, in_chans: int = 3, width: int = 64, stem_stride: int = 1, **_: object
) -> nn.Module:
    """A 3×3 stem with no pool."""
    channels = tuple(width * factor for factor in (1, 2, 4, 8))
    # timm's deep stem is the one whose width can be chosen.
    model = ResNet(BasicBlock, (2, 2, 2, 2), num_classes, stem_type="deep", stem_width=width // 2, channels=channels)
    model.conv1, model.maxpool = nn.Conv2d(in_chans, width, 3, stem_stride, 1, bias=False), nn.Identity()
    return model


@register_model
def small_mobilenetv2(num_classes: int, width: float = 1.0, stem_stride: int = 1, **_: object) -> nn.Module:
    """No stride in the second stage."""
    model = timm.models.efficientnet._gen_mobilenet_v2("mobilenetv2_100", width, num_classes=num_classes)
    model.conv_stem.stride = (stem_stride, stem_stride)
    model.blocks[1][0].conv_dw.stride = (1, 1)
    # timm scales the classifier by its outputs, which for ten classes diverges at the paper's rate.
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.reset_parameters()
    return model


@register_model
def small_wide_resnet(
    num_classes: int, depth: int = 28, widen: int = 10, stem_stride: int = 1, **_: object
) -> nn.Module:
    """WRN-depth-widen, with pre-activation blocks."""
    model = ResNetV2(
        [(depth - 4) // 6] * 3,
        [channels * widen for channels in (16, 32, 64)],
        num_classes,
        stem_chs=16,
        basic=True,
        bottle_ratio=1.0,
        conv_layer=timm.layers.create_conv2d,
        norm_layer=timm.layers.BatchNormAct2d,
    )
    model.stem = nn.Conv2d(3, 16, 3, stem_stride, 1, bias=False)
    return model


@register_model
def digit_net(
    num_classes: int, stem: int, stages: Sequence[Sequence[int]], drop_rate: float = 0.0, **_: object
) -> nn.Module:
    """A stem of stride 2 on one channel, and 3×3 convolutions of these widths, with a max pool between the stages."""
    layers, inputs = [ConvNormAct(1, stem, 6, stride=2, padding=2)], stem
    for widths in stages:
        for width in widths:
            layers.append(ConvNormAct(inputs, width, 3))
            inputs = width
        layers.append(nn.MaxPool2d(2))
    head = ClassifierHead(inputs, num_classes, drop_rate=drop_rate)
    return nn.Sequential(OrderedDict(features=nn.Sequential(*layers[:-1]), head=head))


@register_model
def small_zfnet(num_classes: int, variant: str, width: float, **_: object) -> nn.Module:
    """For 28×28 crops: no stride in the first layer, and padding all through. The 3×3 layers see 4×4 cells."""
    model = timm.create_model(variant, num_classes=num_classes, width=width)
    first, second, *_, last = model.features
    first.conv.stride, first.conv.padding, second.conv.padding, last.pool.padding = (1, 1), (3, 3), (2, 2), 1
    model.pre_logits.pool = nn.Identity()
    model.pre_logits.fc1 = nn.Linear(model.num_features * 2 * 2, model.head_hidden_size)
    nn.init.kaiming_normal_(model.pre_logits.fc1.weight, nonlinearity="relu")
    return model
