"""Classifiers with ordinary heads, which differ in their backbones and in how they are written."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn

from zoo.case import ONE_SIZE, Case, images_of, pictures
from zoo.parts import Classifier, Residual, SqueezeExcite, backbone, block, conv, coordinate_grid, pooled_head


def flat_sequential():
    return nn.Sequential(*backbone(), *pooled_head())


def named_sequential():
    head = nn.Sequential(nn.Flatten(), nn.Dropout(0.3), nn.Linear(8, 5))
    return nn.Sequential(OrderedDict(features=backbone(), pool=nn.AdaptiveMaxPool2d(1), classifier=head))


def batch_normed():
    return nn.Sequential(conv(3, 8), nn.BatchNorm2d(8), nn.ReLU(True), conv(8, 8, 2), nn.BatchNorm2d(8), *pooled_head())


def group_and_instance_normed():
    norms = nn.InstanceNorm2d(8, affine=True), nn.GroupNorm(2, 8)
    return nn.Sequential(conv(3, 8), norms[0], nn.SiLU(), conv(8, 8, 2), norms[1], nn.GELU(), pooled_head())


def zero_initialised_resnet():
    return nn.Sequential(nn.Conv2d(3, 8, 1), Residual(), Residual(), pooled_head())


def squeeze_and_excite():
    return nn.Sequential(block(3, 8), SqueezeExcite(), block(8, 8, 2), SqueezeExcite(), pooled_head())


def depthwise_separable():
    return nn.Sequential(block(3, 8, 2), nn.Conv2d(8, 8, 5, padding=2, groups=8), nn.Conv2d(8, 8, 1), pooled_head())


def factorised_kernels():
    across, down = nn.Conv2d(3, 8, (1, 5), padding=(0, 2)), nn.Conv2d(8, 8, (5, 1), padding=(2, 0))
    return nn.Sequential(across, nn.ReLU(), down, nn.ReLU(), pooled_head())


def all_convolutional():
    return nn.Sequential(backbone(), nn.Conv2d(8, 5, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def greyscale():
    return Classifier(channels=1)


def four_bands():
    return Classifier(channels=4)


def perceptron():
    return nn.Sequential(nn.Flatten(), nn.Linear(256, 12), nn.ReLU(), nn.Linear(12, 5))


class LeNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 4, 3), nn.Conv2d(4, 8, 3)
        self.fc1, self.fc2 = nn.Linear(32, 12), nn.Linear(12, 5)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = F.max_pool2d(F.relu(self.conv2(x)), 2)
        return F.log_softmax(self.fc2(F.relu(self.fc1(x.view(-1, 32)))), dim=1)


class RegisteredBackwards(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.pool = nn.Linear(8, 5), nn.AdaptiveAvgPool2d(1)
        self.second, self.first = block(8, 8, 2), block(3, 8)

    def forward(self, x):
        return self.fc(self.pool(self.second(self.first(x))).flatten(1))


class StagesInAList(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList([block(3, 8), block(8, 8, 2), block(8, 8, 2)])
        self.head = pooled_head()

    def forward(self, x):
        for stage in self.stages:
            x = stage(x)
        return self.head(x)


class SharedBlock(Classifier):
    def __init__(self):
        super().__init__()
        self.refine = block(8, 8)

    def forward(self, x):
        return self.classify(self.refine(self.refine(self.body(x))))


class TwoScales(Classifier):
    def forward(self, x):
        return self.fc(self.embed(x) + self.embed(F.avg_pool2d(x, 2)))


class NormalisesInPlace(Classifier):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.5, 0.4, 0.3]).view(1, 3, 1, 1))

    def forward(self, x):
        return super().forward(x.sub_(self.mean).div_(0.5))


class TakesBytes(Classifier):
    def forward(self, x):
        return super().forward(x.float() / 64 - 2)


def as_bytes(batch, size):
    return {0: (pictures(batch, size) * 40 + 128).clamp(0, 255).to(torch.uint8)}


class ResizesItsInput(Classifier):
    def forward(self, x):
        return super().forward(F.interpolate(x, size=(12, 20), mode="bilinear"))


class CountsItsImages(Classifier):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.tensor(0))

    def forward(self, x):
        self.seen += len(x)
        return super().forward(x)


class KeepsItsLastMaps(Classifier):
    def forward(self, x):
        self.maps = self.body(x)
        return self.classify(self.maps)


class CoordinateChannels(Classifier):
    def __init__(self):
        super().__init__(channels=5)

    def forward(self, x):
        return super().forward(torch.cat([x, coordinate_grid(x)], 1))


class SpatialTransformer(Classifier):
    def __init__(self):
        super().__init__()
        self.locate = nn.Sequential(block(3, 8, 2), pooled_head(6))
        nn.init.zeros_(self.locate[1][2].weight)
        nn.init.zeros_(self.locate[1][2].bias)

    def forward(self, x):
        theta = torch.eye(2, 3, device=x.device) + self.locate(x).view(-1, 2, 3) / 10
        return super().forward(F.grid_sample(x, F.affine_grid(theta, x.shape, False), align_corners=False))


CASES = [
    Case(Classifier, cut="pool"),
    Case(flat_sequential, cut="4"),
    Case(named_sequential, cut="pool"),
    Case(batch_normed, cut="5"),
    Case(group_and_instance_normed, cut="6.0"),
    Case(zero_initialised_resnet, cut="3.0"),
    Case(squeeze_and_excite, cut="4.0"),
    Case(depthwise_separable, cut="3.0"),
    Case(factorised_kernels, cut="4.0"),
    Case(all_convolutional, cut="2"),
    Case(greyscale, inputs=images_of(1), cut="pool"),
    Case(four_bands, inputs=images_of(4), cut="pool"),
    Case(perceptron, inputs=images_of(1), sizes=ONE_SIZE, cut="1"),
    Case(LeNet, inputs=images_of(1), sizes=ONE_SIZE, cut="fc1"),
    Case(RegisteredBackwards, cut="pool"),
    Case(StagesInAList, cut="head.0"),
    Case(SharedBlock, cut="pool"),
    Case(TwoScales, cut="pool"),
    Case(NormalisesInPlace, cut="pool"),
    Case(TakesBytes, inputs=as_bytes, cut="pool", suits_router=False),
    Case(ResizesItsInput, suits_router=False),
    Case(CountsItsImages, cut="pool"),
    Case(KeepsItsLastMaps, cut="pool"),
    Case(CoordinateChannels, cut="pool"),
    Case(SpatialTransformer, cut="pool"),
]
