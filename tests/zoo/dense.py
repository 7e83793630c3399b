"""Models that return one map."""

import torch
import torch.nn.functional as F
from torch import nn

from zoo.case import MAP, MULTIPLES_OF_FOUR, ONE_SIZE, Case, images_of
from zoo.parts import Residual, Segmenter, SqueezeExcite, backbone, block, conv, resized


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down1, self.down2, self.bottom = block(1, 4), block(4, 8), block(8, 8)
        self.pool = nn.MaxPool2d(2)
        self.up2, self.up1 = nn.ConvTranspose2d(8, 8, 2, 2), nn.ConvTranspose2d(8, 4, 2, 2)
        self.merge2, self.out = block(16, 8), nn.Conv2d(8, 2, 1)

    def forward(self, x):
        first = self.down1(x)
        second = self.down2(self.pool(first))
        x = self.merge2(torch.cat([self.up2(self.bottom(self.pool(second))), second], 1))
        return self.out(torch.cat([self.up1(x), first], 1))


class PaddedUNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.top, self.bottom, self.out = block(3, 8), block(8, 8), conv(16, 3)

    def forward(self, x):
        skip = self.top(x)
        up = F.interpolate(self.bottom(F.max_pool2d(skip, 2)), scale_factor=2)
        up = F.pad(up, (0, skip.shape[3] - up.shape[3], 0, skip.shape[2] - up.shape[2]))
        return self.out(torch.cat([skip, up], 1))


class ImagePooling(Segmenter):
    """DeepLab's global pool, which is context for a map and no head."""

    def __init__(self):
        super().__init__()
        self.context = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1))
        self.dilated = nn.Conv2d(8, 8, 3, padding=2, dilation=2)

    def forward(self, x):
        maps = self.body(x)
        return self.head(self.context(maps) + self.dilated(maps))


def one_convolution():
    return conv(3, 2)


def without_padding():
    return nn.Sequential(nn.Conv2d(3, 8, 5), nn.ReLU(), nn.Conv2d(8, 2, 2))


def heat_maps():
    return nn.Sequential(block(3, 8, 2), block(8, 8, 2), nn.Conv2d(8, 6, 1), nn.Sigmoid())


def depth():
    return nn.Sequential(backbone(), nn.Upsample(scale_factor=2), conv(8, 1), nn.Softplus())


def super_resolution():
    return nn.Sequential(block(3, 8), conv(8, 12), nn.PixelShuffle(2))


def excited_decoder():
    return nn.Sequential(backbone(), SqueezeExcite(), nn.ConvTranspose2d(8, 2, 4, 2, 1))


def zero_initialised_refiner():
    return nn.Sequential(nn.Conv2d(3, 8, 1), Residual(), nn.Conv2d(8, 3, 1))


def map_of_a_fixed_size():
    return nn.Sequential(backbone(), nn.AdaptiveAvgPool2d(4), conv(8, 2))


def autoencoder_with_a_bottleneck():
    encoder = nn.Sequential(backbone(), nn.Flatten(), nn.Linear(512, 6))
    return nn.Sequential(encoder, nn.Linear(6, 128), nn.Unflatten(1, (2, 8, 8)), nn.ConvTranspose2d(2, 3, 2, 2))


class Denoiser(Segmenter):
    def __init__(self):
        super().__init__(classes=3)

    def forward(self, x):
        x -= self.logits(x.clone())
        return x


class ClassProbabilities(Segmenter):
    def forward(self, x):
        return self.logits(x).softmax(1)


class SqueezedDepth(Segmenter):
    def __init__(self):
        super().__init__(classes=1)

    def forward(self, x):
        return self.logits(x).squeeze(1)


class ChannelsLast(Segmenter):
    def forward(self, x):
        return self.logits(x).permute(0, 2, 3, 1)


class LinearOnEachPixel(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm, self.classify = backbone(), nn.LayerNorm(8), nn.Linear(8, 4)

    def forward(self, x):
        return resized(self.classify(self.norm(self.body(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2), x)


class SpatialSoftmax(Segmenter):
    def forward(self, x):
        maps = self.logits(x)
        return maps.view(*maps.shape[:2], -1).softmax(2).view_as(maps)


class ArgmaxMask(Segmenter):
    def forward(self, x):
        return self.logits(x).argmax(1)


class ByteMask(Segmenter):
    def forward(self, x):
        return (self.logits(x).argmax(1, keepdim=True) * 80).to(torch.uint8)


class BooleanMask(Segmenter):
    def forward(self, x):
        return self.logits(x) > 0


class FixedChannelsLast(Segmenter):
    def forward(self, x):
        return F.adaptive_avg_pool2d(self.logits(x), 6).permute(0, 2, 3, 1)


class FixedSaliency(Segmenter):
    def forward(self, x):
        return F.interpolate(self.logits(x), size=(8, 8), mode="bilinear").mean(1)


CASES = [
    Case(Segmenter, MAP),
    Case(UNet, MAP, images_of(1), sizes=MULTIPLES_OF_FOUR),
    Case(PaddedUNet, MAP),
    Case(ImagePooling, MAP),
    Case(one_convolution, MAP),
    Case(without_padding, MAP),
    Case(heat_maps, MAP),
    Case(depth, MAP),
    Case(super_resolution, MAP),
    Case(excited_decoder, MAP),
    Case(zero_initialised_refiner, MAP),
    Case(map_of_a_fixed_size, MAP),
    Case(autoencoder_with_a_bottleneck, MAP, sizes=ONE_SIZE),
    Case(Denoiser, MAP),
    Case(ClassProbabilities, MAP),
    Case(SqueezedDepth, "b h w"),
    Case(ChannelsLast, "b h w c"),
    Case(LinearOnEachPixel, MAP),
    Case(SpatialSoftmax, MAP),
    Case(ArgmaxMask, "b h w"),
    Case(ByteMask, MAP),
    Case(BooleanMask, MAP),
    Case(FixedChannelsLast, "b h w c", help={"": "b h w c"}),
    Case(FixedSaliency, "b h w", help={"": "b h w"}),
]
