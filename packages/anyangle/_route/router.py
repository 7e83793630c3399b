"""The router: one linear function of a small view's pooled features, the same for every view."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

import torch
from torch import Tensor, nn

from anyangle._engine.choosing import TIE, near_best
from anyangle._route.reader import Reader
from anyangle._tensors import from_bytes, to_bytes
from anyangle._values.inputs import Inputs, without_metadata
from anyangle._views.grids import size_of
from anyangle._views.sets import View, parse_views
from anyangle._views.warp import resized

_SETTINGS, _WEIGHT, _NETWORK = "settings", "weight", "network."
_SETTINGS_LENGTH = 1024
"""Fixed, since some loaders drop a key whose shape differs."""


@dataclass(frozen=True)
class Settings:
    views: str
    cost: float
    side: int
    """Views are shrunk to a square of this side."""
    margin: float
    """Views whose scores lie this close to the best one run too."""
    held_out_accuracy: float
    held_out_cost: float
    """In arithmetic, against the plain model."""
    arguments: Sequence[str] = ()
    """Those that it was calibrated with, if there were more than the images."""
    borrowed: str | None = None
    """The name of the network that reads the views, unless that is the host's copy."""
    most_views: int | None = None
    """That run for one image, ties aside. It bounds the cost on harder images than the router has met."""


class Router(nn.Module):
    weight: Tensor

    def __init__(self, reader: Reader, weight: Tensor, settings: Settings) -> None:
        super().__init__()
        self.reader, self.settings, self.views = reader, settings, parse_views(settings.views)
        self.register_buffer(_WEIGHT, weight)

    @torch.no_grad()
    def forward(self, inputs: Inputs) -> Tensor:
        """Scores (batch, views), whose softmax is the probability that a view is upright."""
        if self.settings.borrowed:
            inputs = Inputs([inputs.images], {})
        inputs = inputs.only(self.settings.arguments or [inputs.key.partition(".")[0]])
        return (view_features(self.reader, inputs, self.views, self.settings.side) * self.weight).sum(2)

    def chosen(self, inputs: Inputs) -> Tensor:
        return within_reach(self(inputs), self.settings.margin, self.settings.most_views)

    def to_tensors(self) -> dict[str, Tensor]:
        network = {_NETWORK + key: tensor for key, tensor in self.reader.tensors().items()}
        text = json.dumps({**asdict(self.settings), "taps": self.reader.taps, "tensors": len(network)})
        return {_SETTINGS: to_bytes(text.ljust(_SETTINGS_LENGTH), self.weight.device), _WEIGHT: self.weight, **network}

    @staticmethod
    def from_tensors(tensors: Mapping[str, Tensor], network: nn.Module, device: torch.device) -> "Router":
        """`network` is a copy to take over, of which only the structure counts."""
        weights = {key.removeprefix(_NETWORK): tensor for key, tensor in tensors.items() if key.startswith(_NETWORK)}
        try:
            saved = json.loads(from_bytes(tensors[_SETTINGS]))
            reader = Reader(network, saved.pop("taps"))
            if saved.pop("tensors") != len(weights):
                raise ValueError("some of its tensors are missing")
            router = Router(reader, tensors[_WEIGHT].to(device, torch.float32, copy=True), Settings(**saved))
        except (KeyError, ValueError, TypeError, AttributeError) as error:
            raise RuntimeError(f"The checkpoint's router is damaged, or from another network: {error!r}.") from error
        reader.keep_only(weights, device)
        return router


def within_reach(scores: Tensor, margin: float, most_views: int | None) -> Tensor:
    """Which views to run (batch, views)."""
    if most_views is None or most_views >= scores.shape[1]:
        return near_best(scores, margin)
    return near_best(scores, margin) & ~(scores.topk(most_views).values[:, -1:] - scores > TIE)


def view_features(reader: Reader, inputs: Inputs, views: Sequence[View], side: int) -> Tensor:
    """(batch, views, features), less each image's mean over its views, which says nothing of its turn."""
    with torch.autocast(inputs.images.device.type, enabled=False):
        inputs = in_float32(inputs)
        if any(view.tilt for view in views):
            inputs = inputs.with_planes(_inscribed_disc)
        # Shrinking once would round differently at each turn, and flip a view that lies on the margin.
        small = [shrunk(inputs.turned(view), side) for view in views]
        features = reader(small).unflatten(0, (len(views), -1)).transpose(0, 1)
    return features - features.sort(1).values.mean(1, keepdim=True)  # Sorted, so that it rounds alike too.


def in_float32(inputs: Inputs) -> Inputs:
    """Half precision would round differently at each turn, and change some picks."""
    return inputs.with_tensors(lambda each: without_metadata(each).float() if each.is_floating_point() else each)


def shrunk(inputs: Inputs, side: int) -> Inputs:
    """To a square, whatever their shape: the router then meets the cells that it was fitted on."""
    return inputs.with_planes(lambda planes: resized(planes, (side, side), planes.is_floating_point()))


def _inscribed_disc(images: Tensor) -> Tensor:
    """Blank corners would give a tilted view away, whichever way its content is turned."""
    diameter = min(size_of(images))
    top, left = ((length - diameter) // 2 for length in size_of(images))
    images = images[..., top : images.shape[2] - top, left : images.shape[3] - left]
    rows, columns = (torch.arange(length, device=images.device) - (length - 1) / 2 for length in size_of(images))
    return images * (torch.hypot(rows[:, None], columns) <= diameter / 2 - 1)


def turn_probabilities(scores: Tensor, views: Sequence[View]) -> tuple[Tensor, Tensor]:
    """The angles by which an image may be turned anticlockwise from upright, and their probabilities (batch, angles).

    The mirror image of an upright one is upright too, so two views can stand for one angle.
    """
    angles = [round((90 * view.turns + view.tilt) * (1 if view.mirror else -1), 6) % 360 for view in views]
    degrees, places = torch.tensor(angles, device=scores.device).unique(return_inverse=True)
    return degrees, scores.new_zeros(len(scores), len(degrees)).index_add(1, places, scores.softmax(1))
