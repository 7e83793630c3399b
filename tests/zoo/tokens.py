"""Transformers and mixers, which lay their patches out in a row."""

import torch
from torch import nn

from zoo.case import MAP, MULTIPLES_OF_FOUR, ONE_SIZE, SCORES, Case
from zoo.parts import Unpooled, resized

TOKENS = "b (h w) c"
PATCH = 4


def encoder():
    return nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)


class PatchTokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.encoder = nn.Conv2d(3, 8, PATCH, PATCH), encoder()
        self.positions = nn.Parameter(torch.zeros(1, 8, 4, 4))

    def embed(self, x):
        maps = self.patches(x)
        return (maps + resized(self.positions, maps)).flatten(2).mT

    def forward(self, x):
        return self.encoder(self.embed(x))


class TokensAfterAClassToken(PatchTokens):
    def __init__(self):
        super().__init__()
        self.class_token = nn.Parameter(torch.zeros(1, 1, 8))

    def forward(self, x):
        return self.encoder(torch.cat([self.class_token.expand(len(x), -1, -1), self.embed(x)], 1))


class VisionTransformer(TokensAfterAClassToken):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        return self.head(super().forward(x)[:, 0])


class TokensBackToAMap(PatchTokens):
    def forward(self, x):
        return super().forward(x).mT.reshape(len(x), 8, x.shape[2] // PATCH, x.shape[3] // PATCH)


class MeanOfTokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.positions = nn.Conv2d(3, 8, PATCH, PATCH), nn.Parameter(torch.zeros(1, 16, 8))
        self.encoder, self.head = encoder(), nn.Linear(8, 5)

    def forward(self, x):
        return self.head(self.encoder(self.patches(x).flatten(2).mT + self.positions).mean(1))


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.unfold, self.embed = nn.Unfold(PATCH, stride=PATCH), nn.Linear(3 * PATCH**2, 8)
        self.across, self.head = nn.Linear(16, 16), nn.Linear(8, 5)

    def forward(self, x):
        tokens = self.embed(self.unfold(x).mT)
        return self.head((tokens + self.across(tokens.mT).relu().mT).mean(1))


class TransformerAfterConvolutions(Unpooled):
    """With no positions, its attention treats the cells as a set."""

    def __init__(self):
        super().__init__()
        self.encoder = encoder()

    def forward(self, x):
        return self.fc(self.encoder(self.body(x).flatten(2).mT).mean(1))


class SinusoidalPositions(TransformerAfterConvolutions):
    def forward(self, x):
        cells = self.body(x).flatten(2).mT
        places, rates = (torch.arange(count, device=x.device) for count in cells.shape[1:])
        return self.fc(self.encoder(cells + torch.sin(places[:, None] / 2**rates)).mean(1))


CASES = [
    Case(PatchTokens, TOKENS, sizes=MULTIPLES_OF_FOUR, patch=PATCH, help={"": TOKENS}),
    Case(TokensAfterAClassToken, TOKENS, sizes=MULTIPLES_OF_FOUR, patch=PATCH, help={"": TOKENS}),
    Case(VisionTransformer, SCORES),
    Case(TokensBackToAMap, MAP),
    Case(MeanOfTokens, SCORES, sizes=ONE_SIZE),
    Case(Mixer, SCORES, sizes=ONE_SIZE),
    Case(TransformerAfterConvolutions, SCORES, cut="body"),
    Case(SinusoidalPositions, SCORES),
]
