"""Volumes and clips, which turn in the plane of their slices."""

import torch
import torch.nn.functional as F
from torch import nn

from zoo.case import LAST_TWO, MAP, MULTIPLES_OF_FOUR, SCORES, Case, images_of, masks, pictures
from zoo.parts import Classifier, Segmenter

VOLUME, CLIP = "b c d h w", "b t c h w"


def block_3d(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv3d(inputs, outputs, 3, stride, 1), nn.ReLU())


class UNet3d(nn.Module):
    def __init__(self):
        super().__init__()
        self.top, self.bottom = block_3d(1, 2), block_3d(2, 4)
        self.up, self.out = nn.ConvTranspose3d(4, 2, 2, 2), nn.Conv3d(4, 2, 1)

    def forward(self, volume):
        skip = self.top(volume)
        return self.out(torch.cat([skip, self.up(self.bottom(F.max_pool3d(skip, 2)))], 1))


class MaskedVolume(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv3d(1, 2, 3, padding=1)

    def forward(self, volume, organ):
        return self.conv(volume) * organ


class Projection(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = block_3d(1, 3)

    def forward(self, volume):
        return self.body(volume).amax(2)


def volume_classifier():
    return nn.Sequential(block_3d(1, 4, 2), nn.BatchNorm3d(4), nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(4, 5))


def strided_in_the_plane():
    return nn.Sequential(block_3d(1, 2, (1, 2, 2)), nn.Conv3d(2, 3, (1, 3, 3), padding=(0, 1, 1)), nn.Softmax(1))


class MeanOverFrames(Classifier):
    def forward(self, clip):
        batch, frames, channels, height, width = clip.shape
        return super().forward(clip.view(batch * frames, channels, height, width)).view(batch, frames, -1).mean(1)


class RecurrentOverFrames(Classifier):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(8, 8, batch_first=True)

    def forward(self, clip):
        return self.fc(self.gru(torch.stack([self.embed(frame) for frame in clip.unbind(1)], 1))[1][0])


class MaskForEachFrame(Segmenter):
    def forward(self, clip):
        return self.logits(clip.flatten(0, 1)).unflatten(0, clip.shape[:2])


class NextFrame(Segmenter):
    def __init__(self):
        super().__init__(channels=6, classes=3)

    def forward(self, clip):
        return self.logits(clip.flatten(1, 2))


def volume_and_organ(batch, size):
    return {0: pictures(batch, size, (1, 4)), 1: masks(batch, size, (1, 4))}


CASES = [
    Case(UNet3d, VOLUME, images_of(1, 4), sizes=MULTIPLES_OF_FOUR),
    Case(MaskedVolume, VOLUME, volume_and_organ, {0: LAST_TWO, 1: LAST_TWO}),
    Case(Projection, MAP, images_of(1, 4)),
    Case(volume_classifier, SCORES, images_of(1, 5), cut="2"),
    Case(strided_in_the_plane, VOLUME, images_of(1, 5)),
    Case(MeanOverFrames, SCORES, images_of(2, 3), cut="pool"),
    Case(RecurrentOverFrames, SCORES, images_of(2, 3), cut="pool"),
    Case(MaskForEachFrame, CLIP, images_of(2, 3)),
    Case(NextFrame, MAP, images_of(2, 3)),
]
