"""Models that take more than a batch of images."""

import torch
import torch.nn.functional as F
from torch import nn

from zoo.case import LAST_TWO, MAP, Case, masks, pictures
from zoo.parts import Classifier, Segmenter, backbone


def turning(*names):
    return dict.fromkeys(names, LAST_TWO)


def images_and(make, key=1):
    return lambda batch, size: {0: pictures(batch, size), key: make(batch, size)}


def depth_maps(batch, size):
    return pictures(batch, size, (1,))


def table(batch, size):
    return torch.randn(batch, 4)


class Siamese(Classifier):
    def forward(self, left, right):
        return self.fc((self.embed(left) - self.embed(right)).abs())


class SiameseInOneBatch(Classifier):
    def forward(self, left, right):
        return F.pairwise_distance(*self.embed(torch.cat([left, right])).chunk(2))


class ChangeDetector(Segmenter):
    def forward(self, before, after):
        return self.head(self.body(after) - self.body(before))


class TwoStreams(Classifier):
    def __init__(self):
        super().__init__()
        self.depth_body = backbone(channels=1)

    def forward(self, image, depth):
        return self.classify(self.body(image) + self.depth_body(depth))


class Inpainter(Segmenter):
    def __init__(self):
        super().__init__(channels=4, classes=3)

    def forward(self, image, hole):
        return torch.where(hole, self.logits(torch.cat([image * ~hole, hole.float()], 1)), image)


class PoolsUnderAMask(Classifier):
    def forward(self, image, mask):
        maps = self.body(image)
        return self.classify(maps * F.adaptive_avg_pool2d(mask.float(), maps.shape[-2:]))


class PriorLabels(Segmenter):
    def forward(self, image, labels):
        return self.logits(image) + F.one_hot(labels, 4).permute(0, 3, 1, 2)


class OptionalMask(Segmenter):
    def forward(self, image, mask=None):
        return self.logits(image) if mask is None else self.logits(image) * mask


class WithATable(Classifier):
    def __init__(self):
        super().__init__(features=12)

    def forward(self, image, table):
        return self.fc(torch.cat([self.embed(image), table], 1))


class TableFirst(WithATable):
    def forward(self, table, image):
        return super().forward(image, table)


class TimeConditioned(Segmenter):
    def __init__(self):
        super().__init__()
        self.time = nn.Embedding(10, 8)

    def forward(self, image, step):
        return self.head(self.body(image) + self.time(step)[..., None, None])


class AgainstPrototypes(Classifier):
    """Its second tensor is shared by the whole batch."""

    def forward(self, image, prototypes):
        return super().forward(image) @ prototypes.T


class WithATemperature(Classifier):
    def forward(self, image, temperature):
        return super().forward(image) / temperature


class ChoosesItsTask(Segmenter):
    def forward(self, image, task="classify"):
        return self.logits(image) if task == "segment" else self.logits(image).mean((2, 3))


class KeywordsOnly(Segmenter):
    def forward(self, *, image, valid, gain=1.0):
        return self.logits(image) * valid * gain


class TakesADict(TwoStreams):
    def forward(self, batch):
        return super().forward(batch["image"], batch["depth"]) * batch["weight"]


class TakesAList(ChangeDetector):
    def forward(self, pair):
        return super().forward(*pair)


def keywords(batch, size):
    return {"image": pictures(batch, size), "valid": masks(batch, size), "gain": 2.0}


def dict_of_inputs(batch, size):
    return {0: {"image": pictures(batch, size), "depth": depth_maps(batch, size), "weight": torch.rand(batch, 1) + 1}}


CASES = [
    Case(Siamese, inputs=images_and(pictures), turns=turning(0, 1), cut="pool"),
    Case(SiameseInOneBatch, "b", images_and(pictures), turning(0, 1), cut="pool"),
    Case(ChangeDetector, MAP, images_and(pictures), turning(0, 1)),
    Case(TwoStreams, inputs=images_and(depth_maps), turns=turning(0, 1), cut="pool"),
    Case(Inpainter, MAP, images_and(masks), turning(0, 1)),
    Case(PoolsUnderAMask, inputs=images_and(masks), turns=turning(0, 1), cut="pool"),
    Case(PriorLabels, MAP, images_and(lambda batch, size: torch.randint(4, (batch, *size))), turning(0, 1)),
    Case(OptionalMask, MAP, images_and(masks, "mask"), turning(0, "mask")),
    Case(WithATable, inputs=images_and(table), cut="pool"),
    Case(TableFirst, inputs=lambda *shape: {0: table(*shape), 1: pictures(*shape)}, turns=turning(1), cut="pool"),
    Case(TimeConditioned, MAP, images_and(lambda batch, size: torch.randint(10, (batch,)))),
    Case(AgainstPrototypes, inputs=images_and(lambda batch, size: torch.randn(7, 5)), cut="pool"),
    Case(WithATemperature, inputs=images_and(lambda batch, size: 0.5), cut="pool"),
    Case(ChoosesItsTask, MAP, images_and(lambda batch, size: "segment", "task")),
    Case(KeywordsOnly, MAP, keywords, turning("image", "valid")),
    Case(TakesADict, inputs=dict_of_inputs, turns=turning("0.image", "0.depth"), cut="pool"),
    Case(TakesAList, MAP, lambda *shape: {0: [pictures(*shape), pictures(*shape)]}, turning("0.0", "0.1")),
]
