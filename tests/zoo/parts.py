"""Pieces that many of the models share."""

import torch
import torch.nn.functional as F
from torch import nn


def conv(inputs, outputs, stride=1):
    return nn.Conv2d(inputs, outputs, 3, stride, 1)


def block(inputs, outputs, stride=1):
    return nn.Sequential(conv(inputs, outputs, stride), nn.ReLU())


def backbone(channels=3, stride=2):
    return nn.Sequential(conv(channels, 8), nn.ReLU(), conv(8, 8, stride), nn.ReLU())


def pooled_head(outputs=5):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, outputs))


def resized(maps, like):
    return F.interpolate(maps, size=like.shape[-2:], mode="bilinear", align_corners=False)


def coordinate_grid(maps):
    """(batch, 2, height, width): x and y, from -1 to 1."""
    batch, _, height, width = maps.shape
    rows, columns = (torch.linspace(-1, 1, side, device=maps.device) for side in (height, width))
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy")).expand(batch, -1, -1, -1)


class Classifier(nn.Module):
    def __init__(self, channels=3, features=8, classes=5):
        super().__init__()
        self.body = backbone(channels)
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(features, classes)

    def embed(self, images):
        return self.pool(self.body(images)).flatten(1)

    def classify(self, maps):
        return self.fc(self.pool(maps).flatten(1))

    def forward(self, images):
        return self.fc(self.embed(images))


class Unpooled(nn.Module):
    """A backbone and a linear layer, for subclasses that pool in their own way."""

    def __init__(self, features=8):
        super().__init__()
        self.body = backbone()
        self.fc = nn.Linear(features, 5)


class Segmenter(nn.Module):
    def __init__(self, channels=3, classes=4):
        super().__init__()
        self.body = backbone(channels, stride=1)
        self.head = conv(8, classes)

    def logits(self, images):
        return self.head(self.body(images))

    def forward(self, images):
        return self.logits(images)


class Residual(nn.Module):
    """It starts as the identity, since its last norm starts at zero."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = conv(8, 8), nn.BatchNorm2d(8)
        nn.init.zeros_(self.norm.weight)

    def forward(self, maps):
        return F.relu(maps + self.norm(self.conv(maps)))


class SqueezeExcite(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.gate = nn.Sequential(nn.Linear(8, 4), nn.ReLU(), nn.Linear(4, 8), nn.Sigmoid())

    def forward(self, maps):
        return maps * self.gate(self.pool(maps).flatten(1))[..., None, None]


class GeM(nn.Module):
    def __init__(self):
        super().__init__()
        self.p = nn.Parameter(torch.tensor([3.0]))

    def forward(self, maps):
        return F.avg_pool2d(maps.clamp(min=1e-6).pow(self.p), maps.shape[-2:]).pow(1 / self.p)
