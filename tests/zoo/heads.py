"""Ways from a last map to scores. Some forget where things are, and some only seem to."""

import torch
import torch.nn.functional as F
from torch import nn

from zoo.case import MAP, ONE_SIZE, Case
from zoo.parts import Classifier, GeM, Residual, Unpooled, backbone, conv, coordinate_grid, pooled_head


class MeanOverAxes(Unpooled):
    def forward(self, x):
        return self.fc(self.body(x).mean((2, 3)))


class FunctionalPool(Unpooled):
    def forward(self, x):
        return self.fc(F.adaptive_avg_pool2d(self.body(x), 1).view(x.size(0), -1))


class ViewThenMax(Unpooled):
    def forward(self, x):
        maps = self.body(x)
        return self.fc(maps.view(len(maps), 8, -1).max(2).values)


class MeanAndSpread(Unpooled):
    def __init__(self):
        super().__init__(features=16)

    def forward(self, x):
        return self.fc(torch.cat(torch.std_mean(self.body(x), (2, 3)), 1))


class BilinearPool(Unpooled):
    def __init__(self):
        super().__init__(features=64)

    def forward(self, x):
        cells = self.body(x).flatten(2)
        return self.fc(F.normalize((cells @ cells.mT).flatten(1)))


class AverageAndMax(Unpooled):
    def __init__(self):
        super().__init__(features=16)
        self.average = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.largest = nn.AdaptiveMaxPool2d(1)

    def forward(self, x):
        maps = self.body(x)
        return self.fc(torch.cat([self.average(maps), self.largest(maps).flatten(1)], 1))


class GeMRetrieval(Classifier):
    def __init__(self):
        super().__init__()
        self.pool = GeM()

    def forward(self, x):
        return F.normalize(super().forward(x))


class AttentionPool(Unpooled):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(8, 1)

    def forward(self, x):
        cells = self.body(x).flatten(2).mT
        return self.fc((self.score(cells).softmax(1) * cells).sum(1))


class ConvolutionalAttention(Classifier):
    def __init__(self):
        super().__init__()
        self.attend = conv(8, 1)

    def forward(self, x):
        maps = self.body(x)
        return self.classify(maps * self.attend(maps).sigmoid())


class QueryWithPositions(Unpooled):
    def __init__(self):
        super().__init__()
        self.positions, self.query = nn.Parameter(torch.zeros(64, 8)), nn.Parameter(torch.randn(1, 1, 8))
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        cells = self.body(x).flatten(2).mT + self.positions
        return self.fc(self.attention(self.query.expand(len(x), -1, -1), cells, cells)[0][:, 0])


def flatten_head():
    return nn.Sequential(backbone(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(128, 12), nn.ReLU(), nn.Linear(12, 5))


def flatten_into_scores():
    return nn.Sequential(backbone(), nn.Flatten(), nn.Linear(512, 5))


def pool_to_a_grid():
    head = nn.Sequential(nn.Flatten(), nn.Linear(72, 12), nn.ReLU(), nn.Dropout(), nn.Linear(12, 5))
    return nn.Sequential(backbone(), nn.AdaptiveAvgPool2d(3), head)


def two_stripes():
    return nn.Sequential(backbone(), nn.AdaptiveAvgPool2d((2, 1)), nn.Flatten(), nn.Linear(16, 5))


def pool_of_a_fixed_window():
    return nn.Sequential(backbone(), nn.AvgPool2d(8), nn.Flatten(), nn.Linear(8, 5))


def unflattened_scores():
    return nn.Sequential(backbone(), nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 5, 1))


def probabilities():
    return nn.Sequential(backbone(), *pooled_head(), nn.Softmax(1))


def normed_neck():
    return nn.Sequential(backbone(), *pooled_head(6), nn.BatchNorm1d(6), nn.PReLU(), nn.Linear(6, 5))


class HalvesBeforeItsMean(Unpooled):
    """The pool drops a last row or column, but only of a map with an odd side."""

    def forward(self, x):
        return self.fc(F.max_pool2d(self.body(x), 2).mean((2, 3)))


class SubsamplesBeforeItsMean(Unpooled):
    """Every second cell lies alike from both ends, but only on a map with odd sides."""

    def forward(self, x):
        return self.fc(self.body(x)[..., ::2, ::2].mean((2, 3)))


class CentreCrop(Unpooled):
    """The window is centred only on a map with even sides."""

    def forward(self, x):
        maps = self.body(x)
        top, left = maps.shape[2] // 2 - 1, maps.shape[3] // 2 - 1
        return self.fc(maps[..., top : top + 2, left : left + 2].mean((2, 3)))


class UpperHalf(Classifier):
    def forward(self, x):
        maps = self.body(x)
        return self.classify(maps[:, :, : maps.shape[2] // 2])


class RowsThenColumns(Unpooled):
    def forward(self, x):
        return self.fc(self.body(x).amax(2).mean(2))


class RecurrentHead(Classifier):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 8, batch_first=True)

    def forward(self, x):
        maps = self.body(x)
        return self.fc(self.pool(maps).flatten(1) + self.lstm(maps.mean(2).mT)[0][:, -1])


class GatedPositions(Classifier):
    """A gate that starts at zero hides that the head reads positions."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        maps = self.body(x)
        by_position = (maps * coordinate_grid(maps)[:, 1:]).mean((2, 3))
        return self.fc(self.pool(maps).flatten(1) + self.gate * by_position)


class ZeroedBranchBesideThePool(Classifier):
    def __init__(self):
        super().__init__()
        self.branch = Residual()

    def forward(self, x):
        maps = self.body(x)
        return self.fc(self.pool(maps).flatten(1) + self.branch(maps).amax((2, 3)))


class ZeroedClassifier(Unpooled):
    """Until it trains, it gives every image the same scores."""

    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.fc.weight)

    def forward(self, x):
        return self.fc(self.body(x)[:, :, 0].mean(2))


class OneNumber(Classifier):
    def __init__(self):
        super().__init__(classes=1)

    def forward(self, x):
        return super().forward(x).squeeze(1)


class Labels(Unpooled):
    def forward(self, x):
        return self.body(x)[:, :, 0, 0].argmax(1)


CASES = [
    Case(MeanOverAxes, cut="body"),
    Case(FunctionalPool, cut="body"),
    Case(ViewThenMax, cut="body"),
    Case(MeanAndSpread, cut="body"),
    Case(BilinearPool, cut="body", other_cut="fc"),
    Case(AverageAndMax, cut="body", other_cut=("average", "largest")),
    Case(GeMRetrieval, cut="body"),
    Case(AttentionPool, cut="body"),
    Case(ConvolutionalAttention, cut="pool"),
    Case(QueryWithPositions, sizes=ONE_SIZE),
    Case(flatten_head, sizes=ONE_SIZE, cut="3"),
    Case(flatten_into_scores, sizes=ONE_SIZE, cut="2"),
    Case(pool_to_a_grid, cut="2.1"),
    Case(two_stripes, cut="3"),
    Case(pool_of_a_fixed_window, sizes=ONE_SIZE, cut="0", other_cut="3"),
    Case(unflattened_scores, MAP, cut="1"),
    Case(probabilities, cut="1"),
    Case(normed_neck, cut="1"),
    Case(HalvesBeforeItsMean),
    Case(SubsamplesBeforeItsMean),
    Case(CentreCrop),
    Case(UpperHalf),
    Case(RowsThenColumns),
    Case(RecurrentHead),
    Case(GatedPositions),
    Case(ZeroedBranchBesideThePool),
    Case(ZeroedClassifier),
    Case(OneNumber, "b", cut="pool"),
    Case(Labels, "b"),
]
