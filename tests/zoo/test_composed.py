"""Models that are put together at random from a stem, a body, heads, a further input and a container."""

import dataclasses
from collections import namedtuple

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from zoo import checks
from zoo.case import LAST_TWO, MAP, SCORES, Case, masks, pictures
from zoo.parts import GeM, Residual, SqueezeExcite, block, conv, coordinate_grid, pooled_head


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, maps):
        return self.function(maps)


def scores_from(function):
    return nn.Sequential(Apply(function), nn.Linear(8, 5))


def map_then(function):
    return nn.Sequential(conv(8, 4), Apply(function))


def with_coordinates(images):
    return torch.cat([images, coordinate_grid(images)], 1)


STEMS = {
    "plain": lambda channels: block(channels, 8),
    "strided": lambda channels: nn.Sequential(conv(channels, 8, 2), nn.BatchNorm2d(8), nn.ReLU(inplace=True)),
    "patches": lambda channels: nn.Conv2d(channels, 8, 2, 2),
    "coordinates": lambda channels: nn.Sequential(Apply(with_coordinates), block(channels + 2, 8)),
}
BODIES = {
    "plain": lambda: block(8, 8),
    "residual": Residual,
    "excited": lambda: nn.Sequential(block(8, 8), SqueezeExcite()),
    "pooled": lambda: nn.Sequential(nn.MaxPool2d(2), conv(8, 8), nn.GroupNorm(2, 8)),
}
HEADS = {
    "pool": (pooled_head, SCORES),
    "gem": (lambda: nn.Sequential(GeM(), nn.Flatten(), nn.Linear(8, 5)), SCORES),
    "mean": (lambda: scores_from(lambda maps: maps.mean((2, 3))), SCORES),
    "top row": (lambda: scores_from(lambda maps: maps[:, :, 0].mean(2)), SCORES),
    "one parity": (lambda: scores_from(lambda maps: F.avg_pool2d(maps, 2).amax((2, 3))), SCORES),
    "decoder": (lambda: nn.ConvTranspose2d(8, 2, 2, 2), MAP),
    "softmax": (lambda: map_then(lambda maps: maps.softmax(1)), MAP),
    "depth": (lambda: map_then(lambda maps: maps[:, 0]), "b h w"),
    "channels last": (lambda: map_then(lambda maps: maps.permute(0, 2, 3, 1)), "b h w c"),
    "labels": (lambda: map_then(lambda maps: maps.argmax(1)), "b h w"),
}
EXTRAS = {
    "none": None,
    "mask": masks,
    "second image": pictures,
    "gain": lambda batch, size: torch.rand(batch, 8) + 0.5,
    "number": lambda batch, size: 1.5,
}
FIELDS = ("first", "second", "third")
Fields = dataclasses.make_dataclass("Fields", [(name, object, None) for name in FIELDS])
Named = namedtuple("Named", FIELDS, defaults=(None, None))
CONTAINERS = {
    "tuple": (tuple, (0, 1, 2)),
    "list": (list, (0, 1, 2)),
    "dict": (lambda outputs: dict(zip(FIELDS, outputs, strict=False)), FIELDS),
    "dataclass": (lambda outputs: Fields(*outputs), FIELDS),
    "named tuple": (lambda outputs: Named(*outputs), FIELDS),
    "nest": (lambda outputs: {"main": outputs[0], "rest": (None, outputs[1:])}, ("main", "rest.1.0", "rest.1.1")),
}


class Composed(nn.Module):
    def __init__(self, stem, body, heads, extra, container):
        super().__init__()
        self.stem, self.body = STEMS[stem](6 if extra == "second image" else 3), BODIES[body]()
        self.heads = nn.ModuleList(HEADS[head][0]() for head in heads)
        self.extra, self.container = extra, container

    def forward(self, images, extra=None):
        if self.extra == "second image":
            images = torch.cat([images, extra], 1)
        elif self.extra in ("mask", "number"):
            images = images * extra
        maps = self.body(self.stem(images))
        if self.extra == "gain":
            maps = maps * extra[..., None, None]
        return CONTAINERS[self.container][0]([head(maps) for head in self.heads])


def one_of(choices):
    return st.sampled_from(list(choices))


@settings(max_examples=40)
@given(
    stem=one_of(STEMS),
    body=one_of(BODIES),
    heads=st.lists(one_of(HEADS), min_size=1, max_size=3),
    extra=one_of(EXTRAS),
    extra_key=one_of([1, "extra"]),
    container=one_of(CONTAINERS),
    recipe=one_of(checks.RECIPES),
)
def test_a_composed_model_is_right(stem, body, heads, extra, extra_key, container, recipe):
    def inputs(batch, size):
        return {0: pictures(batch, size)} | ({extra_key: EXTRAS[extra](batch, size)} if EXTRAS[extra] else {})

    case = Case(
        lambda: Composed(stem, body, heads, extra, container),
        outputs={name: HEADS[head][1] for name, head in zip(CONTAINERS[container][1], heads, strict=False)},
        inputs=inputs,
        turns=dict.fromkeys([0, extra_key] if extra in ("mask", "second image") else [0], LAST_TWO),
        cut="body",
    )
    # The default has the most ways to go wrong, so every model gets it.
    for each in dict.fromkeys(["fme", recipe]):
        checks.assert_right(case, each)
