"""What an adapter says about its host's detectors. The answers here are for a function from an image to a dict."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from anyangle._objects.merge import Limits
from anyangle._objects.values import MAIN, Objects
from anyangle._tensors import Pair
from anyangle._values.nests import Turnable
from anyangle._views.grids import size_of
from anyangle._views.sets import View
from anyangle._views.warp import size_in_view

type Parts = Mapping[str, Any]
"""As in `Found`."""


@dataclass(frozen=True)
class Request(Turnable):
    """What goes with an image: the size at which its objects are wanted, which a scaled view does not change."""

    size: Pair

    def in_view(self, view: View) -> "Request":
        return Request(size_in_view(view, self.size))


class Shot(NamedTuple):
    image: Tensor
    """(channels, height, width), without any padding."""
    request: Any


def shot_of(image: object) -> Shot:
    if not isinstance(image, Tensor) or image.ndim != 3:
        got = f"shape {tuple(image.shape)}" if isinstance(image, Tensor) else f"a {type(image).__name__}"
        raise TypeError(f"Expected an image as a tensor of shape (channels, height, width), not {got}.")
    return Shot(image, Request(size_of(image)))


class Detectors:
    def shots(self, image: Any) -> list[Shot]:
        """The images of a call, from the host's own arguments."""
        return [shot_of(image)]

    def alone(self, image: Tensor) -> Shot:
        return shot_of(image)

    def detect(self, model: Any, plain: Callable[..., Any], shot: Shot) -> Parts:
        return {MAIN: Objects.from_dict(plain(shot.image), size_of(shot.image)).resized(shot.request.size)}

    def output(self, model: Any, found: Sequence[Parts], shots: Sequence[Shot]) -> Any:
        """What the host would return for the call."""
        return dict(found[0][MAIN].fields)

    def completed(self, model: Any, merged: Parts) -> Parts:
        """With whatever the host derives from its other outputs."""
        return merged

    def limits(self, model: Any) -> Limits:
        return Limits()

    def batch_shots(self, batch: Any) -> list[Shot]:
        """From an image, several of them, or a pair of several and their targets, as a data loader gives."""
        if isinstance(batch, Tensor):
            return [shot_of(image) for image in (batch if batch.ndim == 4 else [batch])]
        is_pair = isinstance(batch, list | tuple) and len(batch) == 2 and not isinstance(batch[1], Tensor)
        return self.batch_shots(batch[0]) if is_pair else [shot_of(image) for image in batch]

    def backbone(self, model: Any) -> nn.Module | None:
        """A part that takes a batch of normalised images, for a router to copy."""
        return None

    def normalised(self, model: Any, image: Tensor) -> Tensor:
        return image.float()

    def has_keypoints(self, model: Any) -> bool:
        return False
