"""Models with more than one head."""

from torch import nn

from zoo.case import MAP, ONE_SIZE, SCORES, Case
from zoo.parts import Classifier, Segmenter, backbone, block, conv, pooled_head, resized


class DecoderBesideHead(Classifier):
    def __init__(self):
        super().__init__()
        self.decoder = nn.ConvTranspose2d(8, 2, 2, stride=2)

    def forward(self, x):
        maps = self.body(x)
        return self.classify(maps), self.decoder(maps)


class DecoderBeforeHead(DecoderBesideHead):
    def forward(self, x):
        maps = self.body(x)
        return self.decoder(maps), self.classify(maps)


class DecoderOnlyInTraining(DecoderBesideHead):
    def forward(self, x):
        return super().forward(x) if self.training else self.classify(self.body(x))


class ScoresAndEmbedding(Classifier):
    def forward(self, x):
        embedding = self.embed(x)
        return self.fc(embedding), embedding


class ScoresAndFeatures(Classifier):
    def forward(self, x):
        maps = self.body(x)
        return self.classify(maps), maps


class ScoresAndLabel(Classifier):
    def forward(self, x):
        scores = super().forward(x)
        return {"scores": scores, "label": scores.argmax(1), "is_sure": scores.softmax(1).amax(1) > 0.4}


class SeveralTasks(Classifier):
    def __init__(self):
        super().__init__()
        self.age = nn.Linear(8, 1)

    def forward(self, x):
        embedding = self.embed(x)
        return {"kind": self.fc(embedding), "age": self.age(embedding)[:, 0]}


class AuxiliaryHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.early, self.late = block(3, 8), block(8, 8, 2)
        self.aux, self.head = pooled_head(), pooled_head()

    def forward(self, x):
        early = self.early(x)
        return self.head(self.late(early)), self.aux(early)


class AuxiliaryHeadInTraining(AuxiliaryHead):
    def forward(self, x):
        early = self.early(x)
        aux = self.aux(early) if self.training else None
        scores = self.head(self.late(early))
        return scores if aux is None else (scores, aux)


class DeepSupervision(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList([block(3, 8), block(8, 8, 2), block(8, 8, 2)])
        self.heads = nn.ModuleList(nn.Conv2d(8, 2, 1) for _ in self.stages)

    def forward(self, x):
        outputs = []
        for stage, head in zip(self.stages, self.heads, strict=True):
            x = stage(x)
            outputs.append(head(x))
        return outputs


class DeepSupervisionInTraining(DeepSupervision):
    def forward(self, x):
        sides = [resized(side, x) for side in super().forward(x)]
        return [sum(sides), *sides] if self.training else sum(sides)


class MaskAndLogits(Segmenter):
    def forward(self, x):
        logits = self.logits(x)
        return logits, logits.argmax(1), logits.amax(1) > 1


class MapAndItsCount(Segmenter):
    def forward(self, x):
        density = self.logits(x).sigmoid()
        return density, density.sum((1, 2, 3))


class VariationalAutoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(backbone(), nn.Flatten())
        self.mean, self.log_variance = nn.Linear(512, 4), nn.Linear(512, 4)
        self.decoder = nn.Sequential(nn.Linear(4, 256), nn.Unflatten(1, (1, 16, 16)), conv(1, 3))

    def forward(self, x):
        code = self.encoder(x)
        mean = self.mean(code)
        return self.decoder(mean), mean, self.log_variance(code)


CASES = [
    Case(DecoderBesideHead, {0: SCORES, 1: MAP}),
    Case(DecoderBeforeHead, {0: MAP, 1: SCORES}),
    Case(DecoderOnlyInTraining, cut="pool", training_outputs={0: SCORES, 1: MAP}),
    Case(ScoresAndEmbedding, cut="pool"),
    Case(ScoresAndFeatures, {0: SCORES, 1: MAP}, cut="body"),
    Case(ScoresAndLabel, {"scores": SCORES, "label": "b", "is_sure": "b"}, cut="pool"),
    Case(SeveralTasks, {"kind": SCORES, "age": "b"}, cut="pool"),
    Case(AuxiliaryHead, cut=("aux.0", "head.0")),
    Case(AuxiliaryHeadInTraining, cut="head.0", training_outputs=SCORES),
    Case(DeepSupervision, MAP),
    Case(DeepSupervisionInTraining, MAP, training_outputs=MAP),
    Case(MaskAndLogits, {0: MAP, 1: "b h w", 2: "b h w"}),
    Case(MapAndItsCount, {0: MAP, 1: "b"}),
    Case(VariationalAutoencoder, {0: MAP, 1: SCORES, 2: SCORES}, sizes=ONE_SIZE),
]
