"""The containers and tensor types that inputs and outputs come in."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

import torch

from zoo.case import LAST_TWO, MAP, SCORES, Case, masks, pictures
from zoo.parts import Classifier, Segmenter


class Tagged(torch.Tensor):
    """Carries `meta`, with one entry for each image, from the first tagged argument of an operation to its results.

    As with medical libraries' tensors, only indexing the batch picks entries. Joining batches does not join them.
    """

    meta = None

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        operands = [part for arg in args for part in (arg if isinstance(arg, list | tuple) else [arg])]
        meta = next((part.meta for part in operands if isinstance(part, cls) and part.meta is not None), None)
        if meta is not None and function is torch.Tensor.__getitem__ and isinstance(args[1], slice):
            meta = meta[args[1]]
        for part in result if isinstance(result, list | tuple) else [result]:
            if isinstance(part, cls) and meta is not None:
                part.meta = list(meta)
        return result


def tagged(batch, size):
    images = pictures(batch, size).as_subclass(Tagged)
    images.meta = [{"file": f"scan-{number}.nii"} for number in range(batch)]
    return {0: images}


@dataclass
class Prediction:
    logits: torch.Tensor
    mask: torch.Tensor
    attentions: torch.Tensor | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Frozen:
    depth: torch.Tensor
    levels: tuple[torch.Tensor, ...]


@dataclass
class Sample:
    image: torch.Tensor
    valid: torch.Tensor


class Pair(NamedTuple):
    logits: torch.Tensor
    mask: torch.Tensor | None


class ReturnsADataclass(Segmenter):
    def forward(self, x):
        mask = self.logits(x)
        return Prediction(mask.amax((2, 3)), mask)


class ReturnsAFrozenDataclass(Segmenter):
    def forward(self, x):
        maps = self.logits(x)
        return Frozen(depth=maps[:, 0], levels=(maps, maps[..., ::2, ::2]))


class ReturnsANamedTuple(Segmenter):
    def forward(self, x):
        mask = self.logits(x)
        return Pair(mask.mean((2, 3)), mask)


class ReturnsANamedTupleWithAGap(Classifier):
    def forward(self, x):
        return Pair(super().forward(x), None)


class ReturnsAnOrderedDict(Segmenter):
    def forward(self, x):
        maps = self.body(x)
        return OrderedDict(out=self.head(maps), aux=maps[:, :2])


class ReturnsATupleOfOne(Classifier):
    def forward(self, x):
        return (super().forward(x),)


class ReturnsNoneFirst(Segmenter):
    def forward(self, x):
        return None, self.logits(x)


class ReturnsANest(Segmenter):
    def forward(self, x):
        maps = self.logits(x)
        scores = maps.mean((2, 3))
        return {"scores": scores, "extras": {"pairs": [Pair(scores, maps), None], "empty": ()}, "loss": None}


class ReturnsOneTensorTwice(Segmenter):
    def forward(self, x):
        maps = self.logits(x)
        return {"last": maps, "all": [maps]}


class TakesADataclass(Segmenter):
    def forward(self, sample):
        return self.logits(sample.image) * sample.valid


class TaggedSegmenter(Segmenter):
    pass


class TaggedClassifier(Classifier):
    pass


class TaggedInADataclass(ReturnsADataclass):
    pass


def sample(batch, size):
    return {0: Sample(pictures(batch, size), masks(batch, size))}


PREDICTION = {"logits": SCORES, "mask": MAP}

CASES = [
    Case(ReturnsADataclass, PREDICTION),
    Case(ReturnsAFrozenDataclass, {"depth": "b h w", "levels.0": MAP, "levels.1": MAP}),
    Case(ReturnsANamedTuple, PREDICTION),
    Case(ReturnsANamedTupleWithAGap, cut="pool"),
    Case(ReturnsAnOrderedDict, MAP),
    Case(ReturnsATupleOfOne, cut="pool"),
    Case(ReturnsNoneFirst, MAP),
    Case(ReturnsANest, {"scores": SCORES, "extras.pairs.0.logits": SCORES, "extras.pairs.0.mask": MAP}),
    Case(ReturnsOneTensorTwice, MAP),
    Case(TakesADataclass, MAP, sample, {"0.image": LAST_TWO, "0.valid": LAST_TWO}),
    Case(TaggedSegmenter, MAP, tagged),
    Case(TaggedClassifier, SCORES, tagged, cut="pool"),
    Case(TaggedInADataclass, PREDICTION, tagged),
]
