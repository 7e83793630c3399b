"""Outputs whose numbers change when the image turns: points, boxes, vectors and headings."""

import torch
from torch import nn

from zoo.case import MAP, ONE_SIZE, SCORES, Case
from zoo.parts import Classifier, Segmenter, backbone, coordinate_grid

LIST = "b k c"


def corners(raw):
    """Boxes (x0, y0, x1, y1) within the unit square, from four free numbers each."""
    start, extent = raw.sigmoid().chunk(2, -1)
    return torch.cat([start, start + (1 - start) * extent], -1)


def in_pixels(fractions, images):
    height, width = images.shape[-2:]
    return fractions * fractions.new_tensor([width, height] * (fractions.shape[-1] // 2))


def landmarks():
    return nn.Sequential(backbone(), nn.Flatten(), nn.Linear(512, 6), nn.Sigmoid())


class CentreInPixels(Classifier):
    def __init__(self):
        super().__init__(classes=2)

    def forward(self, x):
        return in_pixels(super().forward(x).sigmoid(), x)


class BoxAsFractions(Classifier):
    def __init__(self):
        super().__init__(classes=4)

    def forward(self, x):
        return corners(super().forward(x))


class ScoreThenBox(Classifier):
    def forward(self, x):
        score, raw = super().forward(x).split([1, 4], 1)
        return torch.cat([score, in_pixels(corners(raw), x)], 1)


class ClassAndBox(Classifier):
    def __init__(self):
        super().__init__(classes=4)
        self.box = nn.Linear(8, 4)

    def forward(self, x):
        embedding = self.embed(x)
        return {"logits": self.fc(embedding), "box": in_pixels(corners(self.box(embedding)), x)}


class SoftArgmax(Segmenter):
    def forward(self, x):
        heat = self.logits(x)
        fractions = heat.flatten(2).softmax(2) @ (coordinate_grid(heat).flatten(2).mT + 1) / 2
        return heat, in_pixels(fractions, x)


class BoxForEachOrgan(Classifier):
    def __init__(self):
        super().__init__(classes=8)

    def forward(self, x):
        return corners(super().forward(x).view(-1, 2, 4))


def flow():
    return Segmenter(classes=2)


class CellsAndTheirFlow(Segmenter):
    def forward(self, x):
        cells, offsets = self.logits(x).chunk(2, 1)
        return cells, offsets.permute(0, 2, 3, 1)


def arrows():
    return Classifier(classes=5)


def points(*pairs, unit, **output):
    return ({"points": list(pairs), "unit": unit, **output},)


def boxes(channels, unit, **output):
    return ({"boxes": [channels], "unit": unit, **output},)


CASES = [
    Case(landmarks, sizes=ONE_SIZE, directions=points((0, 1), (2, 3), (4, 5), unit="fraction")),
    Case(CentreInPixels, directions=points((0, 1), unit="pixels")),
    Case(BoxAsFractions, directions=boxes((0, 1, 2, 3), "fraction")),
    Case(ScoreThenBox, directions=boxes((1, 2, 3, 4), "pixels")),
    Case(ClassAndBox, SCORES, directions=boxes((0, 1, 2, 3), "pixels", output="box")),
    Case(SoftArgmax, {0: MAP, 1: LIST}, directions=points((0, 1), unit="pixels", output=1), help={1: LIST}),
    Case(BoxForEachOrgan, LIST, directions=boxes((0, 1, 2, 3), "fraction"), help={"": LIST}),
    Case(flow, MAP, directions=({"vectors": [(0, 1)]},)),
    Case(CellsAndTheirFlow, {0: MAP, 1: "b h w c"}, directions=({"vectors": [(0, 1)], "output": 1},)),
    Case(arrows, directions=({"quarter_turn": [(0, 1, 2, 3)]},)),
]
