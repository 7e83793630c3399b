"""The models and recipes of the format-1 checkpoints in this folder. The files fix these, so only add to them."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import timm
import torch
import torch.nn.functional as F
from timm.layers import ClassifierHead
from timm.models.vgg import VGG, ConvMlp
from torch import nn

from anyangle import FME, FRPC, RPC, Directions, Recipe, Route, SDropout


def block(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU())


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.early, self.late = block(3, 8, 2), block(8, 8, 2)
        self.pool, self.drop, self.fc = nn.AdaptiveAvgPool2d(1), nn.Dropout(0.25), nn.Linear(8, 5)

    def forward(self, x):
        return self.fc(self.drop(self.pool(self.late(self.early(x))).flatten(1)))


def flatten_head():
    return nn.Sequential(block(3, 4, 2), block(4, 4, 2), nn.Flatten(), nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 5))


class ParallelFlattenHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(block(3, 4, 2), block(4, 4, 2))
        self.kind, self.colour = nn.Linear(64, 5), nn.Linear(64, 3)

    def forward(self, x):
        flat = self.body(x).flatten(1)
        return self.kind(flat), self.colour(flat)


class FunctionalPool(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.fc = nn.Sequential(block(3, 8, 2), block(8, 8)), nn.Linear(8, 5)

    def forward(self, x):
        return self.fc(self.body(x).mean((2, 3)))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.top, self.bottom = block(3, 4), block(4, 8, 2)
        self.up, self.out = nn.ConvTranspose2d(8, 4, 2, 2), nn.Conv2d(8, 2, 3, padding=1)

    def forward(self, x):
        skip = self.top(x)
        return self.out(torch.cat([skip, self.up(self.bottom(skip))], 1))


class DecoderBesideHead(FunctionalPool):
    def __init__(self):
        super().__init__()
        self.pool, self.decoder = nn.AdaptiveAvgPool2d(1), nn.ConvTranspose2d(8, 2, 2, 2)

    def forward(self, x):
        maps = self.body(x)
        return self.fc(self.pool(maps).flatten(1)), self.decoder(maps)


class SkipAroundTheCut(Pooled):
    def forward(self, x):
        early = self.early(x)
        return self.fc(self.pool(self.late(early)).flatten(1) + F.adaptive_avg_pool2d(early, 1).flatten(1))


def strided_maps():
    return nn.Sequential(block(3, 4, 2), nn.Conv2d(4, 2, 3, 2, 1))


def timm_resnet(**options):
    """Its deep stem is as narrow as asked, where the ordinary one has 64 filters."""
    narrow = {"channels": (4, 4, 4, 4), "stem_width": 4, "stem_type": "deep", "layers": (1, 1, 1, 1)}
    return timm.create_model("resnet18", num_classes=5, **narrow, **options)


def timm_features():
    return timm_resnet(features_only=True, out_indices=(1, 2))


def timm_vit():
    narrow = {"embed_dim": 8, "depth": 1, "num_heads": 2, "mlp_ratio": 1}
    return timm.create_model("vit_tiny_patch16_224", img_size=16, patch_size=4, num_classes=5, **narrow)


def timm_vgg():
    """No argument narrows its 4,096 hidden units, so the head is built again."""
    model = VGG([4, "M", 4, "M"], num_classes=5, mlp_ratio=1 / 1024)
    model.pre_logits, model.head, model.head_hidden_size = ConvMlp(4, 8, 4), ClassifierHead(8, 5), 8
    return model


def hugging_face_resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic", num_labels=5)
    return ResNetForImageClassification(config)


class Fixture(NamedTuple):
    """`recipes` are as a user wrote them, and none stands for the bare call."""

    host: Callable[[], nn.Module]
    recipes: tuple[Recipe, ...]
    size: tuple[int, int] = (12, 20)
    is_calibrated: bool = False


SQUARE, LARGE = (16, 16), (32, 40)
FLOW, ARROWS = Directions(vectors=[(0, 1)]), Directions(quarter_turn=[(0, 1, 2, 3)])

FIXTURES = {
    "fme_global_pool": Fixture(Pooled, (FME(),)),
    "fme_flatten_head": Fixture(flatten_head, (FME(),), SQUARE),
    "fme_parallel_heads": Fixture(ParallelFlattenHeads, (FME(),), SQUARE),
    "fme_functional_pool": Fixture(FunctionalPool, (FME(),)),
    "fme_skip_around_the_cut": Fixture(SkipAroundTheCut, (FME(),)),
    "fme_unet": Fixture(UNet, (FME(),)),
    # Its decoder's maps do not turn with the image. A checkpoint still opens with the outputs that it had.
    "fme_decoder_beside_head": Fixture(DecoderBesideHead, (FME(),)),
    "fme_mean": Fixture(Pooled, (FME(reduce="mean"),)),
    "fme_stated_max": Fixture(UNet, (FME(reduce="max"),)),
    "fme_d4": Fixture(Pooled, (FME(views="d4"),)),
    "fme_through": Fixture(Pooled, (FME(through="early"),)),
    "fme_layers": Fixture(Pooled, (FME(layers=["early", "late"]),)),
    "fme_vectors": Fixture(UNet, (FME(directions=FLOW),)),
    "fme_classes": Fixture(Pooled, (FME(directions=ARROWS),)),
    "fme_centre": Fixture(strided_maps, (FME(align="centre"),)),
    "frpc": Fixture(Pooled, (FRPC(),), is_calibrated=True),
    "rpc": Fixture(Pooled, (RPC(layers=["late.*"], select="random", seed=3),)),
    "sdropout": Fixture(Pooled, (SDropout(0.4),)),
    "bare": Fixture(Pooled, ()),
    "all_three": Fixture(Pooled, (FME(), FRPC(), SDropout())),
    "route_confidence": Fixture(Pooled, (Route(by="confidence"),)),
    "route_calibrated": Fixture(Pooled, (Route(),), is_calibrated=True),
    "route_calibrated_unet": Fixture(UNet, (Route(),), is_calibrated=True),
    "timm_resnet": Fixture(timm_resnet, (FME(),), LARGE),
    "timm_features_only": Fixture(timm_features, (FME(),), LARGE),
    "timm_vit": Fixture(timm_vit, (FME(),), SQUARE),
    "timm_vgg": Fixture(timm_vgg, (FME(),), SQUARE),
    "hugging_face_resnet": Fixture(hugging_face_resnet, (FME(),), (16, 24)),
}


def path_of(name):
    return Path(__file__).with_name(f"{name}.safetensors")
