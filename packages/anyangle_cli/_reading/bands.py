"""Which bands reach a model, and the range of each."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from anyangle_cli._errors import CommandError
from anyangle_cli._images import MOST_PIXELS
from anyangle_cli._reading.scenes import EIGHT_BITS, Scene, Stack, counted_bands, whole, windows

_LUMA = (0.299, 0.587, 0.114)
_DARKEST_WHITE = 0.25
"""Of the format's range. 14 bits in 16 stay below it."""
_FARTHEST = 8.0
"""Ranges beyond its own, at which a value is clipped. A stray one would swamp its whole tile."""


@dataclass(frozen=True)
class Bands:
    """A model saves this. Without `ranges`, a file is scaled by the range of its format."""

    ranges: Sequence[Sequence[float]] | None = None
    """The values that become 0 and 1: a pair for each band that is used, or one for all."""
    kind: str | None = None
    count: int | None = None
    """These two are of the files that the ranges were measured on."""
    chosen: Sequence[int] | None = None
    """The bands to use, from 1. By default, all."""
    stack: Stack | None = None

    def overridden(self, given: "Bands") -> "Bands":
        """By the user's options, which also lift the checks that they answer."""
        changes: dict[str, Any] = {"stack": given.stack or self.stack}
        changes |= {"ranges": given.ranges, "kind": None} if given.ranges else {}
        changes |= {"chosen": given.chosen, "count": None} if given.chosen else {}
        return replace(self, **changes)

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}

    @property
    def suits_photos(self) -> bool:
        return not (self.ranges or self.chosen)


class Scaled:
    """A scene as a model's channels, from about 0 to 1, with NaN for nodata."""

    def __init__(self, scene: Scene, bands: Bands, channels: int) -> None:
        self.scene, self.channels, self.size = scene, channels, scene.size
        self.bands, self.alpha = _used_bands(scene, bands, channels)
        if bands.ranges and len(bands.ranges) not in (1, len(self.bands)):
            raise CommandError(f"--range gives {len(bands.ranges)} ranges, and {len(self.bands)} bands are used.")
        ranges = np.array(bands.ranges or [(0, self._white())], np.float32)
        self.low, self.span = ranges[:, :1, None], np.diff(ranges)[:, :, None]
        self.is_bounded = not bands.ranges and scene.kind == "floating-point"

    def _white(self) -> float:
        scene, brightest = self.scene, -math.inf
        if scene.top is not None and scene.kind == EIGHT_BITS:
            return scene.top
        for window in windows(self.size):
            brightest = max(brightest, np.fmax.reduce(self._values(*window), None, initial=-np.inf))
            if scene.top is not None and brightest > _DARKEST_WHITE * scene.top:
                return scene.top
        if brightest == -math.inf:  # It is all nodata.
            return 1
        fate = "which have no fixed range" if scene.top is None else f"of {scene.top:g}, so it would be nearly black"
        raise self._lacks_range(f"up to {brightest:g}, {fate}")

    def _lacks_range(self, values: str) -> CommandError:
        return CommandError(
            f"{self.scene.path} has {self.scene.kind} values {values}, and the model saved no range. "
            "Pass the values for black and white, as in --range 0,4095."
        )

    def _values(self, rows: slice, columns: slice) -> np.ndarray:
        if self.alpha is None:
            return self.scene.read(rows, columns, self.bands)
        values = self.scene.read(rows, columns, [*self.bands, self.alpha])
        if not is_mask(values[-1], self.scene):
            others = ",".join(str(band + 1) for band in self.bands)
            raise CommandError(
                f"{self.scene.path} has {self.scene}, and the model takes {len(self.bands)}. The last is tagged as "
                f"transparency, but holds data. To leave it out, pass --bands {others}."
            )
        return np.where(values[-1] > 0, values[:-1], np.float32("nan"))

    def __call__(self, rows: slice, columns: slice) -> Tensor:
        """(channels, height, width)."""
        values = torch.from_numpy((self._values(rows, columns) - self.low) / self.span)
        if self.is_bounded and (outside := values[(values < -0.5) | (values > 1.5)]).numel():
            raise self._lacks_range(f"such as {outside[0].item():g}")
        values.clamp_(-_FARTHEST, 1 + _FARTHEST)
        if len(values) == 3 and self.channels == 1:
            return sum(band * share for band, share in zip(values, _LUMA, strict=True))[None]  # type: ignore[index]
        return values.expand(self.channels, -1, -1)

    def whole(self) -> Tensor:
        if math.prod(self.size) * self.channels > 3 * MOST_PIXELS:
            raise CommandError(
                f"{self.scene.path} has {self.size[1]}×{self.size[0]} pixels in {self.channels} bands. An image that "
                f"is read whole may hold {3 * MOST_PIXELS:,} values."
            )
        return self(*whole(self.size))

    def thumbnail(self, side: int) -> Image.Image:
        """Of the first three channels, or the first. Nodata is black."""
        step = max(1, max(self.size) // (2 * side))
        small = torch.zeros(min(self.channels, 3), *(math.ceil(length / step) for length in self.size))
        for window in windows(self.size):
            part = self(*window)[: len(small), -window[0].start % step :: step, -window[1].start % step :: step]
            top, left = (math.ceil(each.start / step) for each in window)
            small[:, top : top + part.shape[1], left : left + part.shape[2]] = part
        pixels = (small if len(small) == 3 else small[:1].expand(3, -1, -1)).nan_to_num().clamp(0, 1) * 255
        picture = Image.fromarray(pixels.round().byte().permute(1, 2, 0).numpy())
        picture.thumbnail((side, side))
        return picture


def is_mask(alpha: np.ndarray, scene: Scene) -> bool:
    """Whether a band is either fully transparent or fully opaque everywhere."""
    return bool(((alpha == 0) | (alpha == scene.top) | np.isnan(alpha)).all())


def _used_bands(scene: Scene, bands: Bands, channels: int) -> tuple[list[int], int | None]:
    """Their indices, and that of an alpha band that marks nodata."""
    fits_any = not bands.count and channels in (1, 3)
    counts = (1, 3) if fits_any else (bands.count or channels,)
    has_spare_alpha = scene.has_alpha and scene.count not in counts and (scene.count - 1 in counts)
    count = scene.count - has_spare_alpha
    is_like = bands.kind in (None, scene.kind)
    if not (is_like and (count in counts or (bands.chosen and not bands.count))):
        remedy = "Pick them with --bands, as in --bands 1,2,3" if count > channels else "Train a model on such files"
        raise CommandError(
            f"{scene.path} {'is' if scene.is_photo else 'has'} {scene}, and the model takes "
            f"{counted_bands(bands.count or channels, bands.kind)}. "
            f"{'Pass its black and white with --range' if count in counts else remedy}."
        )
    if not bands.chosen:
        is_tagged = fits_any and count == 3 and scene.rgb and not bands.ranges
        return list(scene.rgb if is_tagged and scene.rgb else range(count)), count if has_spare_alpha else None
    if max(bands.chosen) > scene.count or len(bands.chosen) not in ((1, 3) if fits_any else (channels,)):
        raise CommandError(
            f"--bands picks {','.join(map(str, bands.chosen))}, but {scene.path} has {scene.count} and the model "
            f"takes {channels}."
        )
    return [band - 1 for band in bands.chosen], count if has_spare_alpha and bands.count else None


def normalised(values: Tensor, config: Mapping[str, Any]) -> Tensor:
    """Nodata becomes the mean colour, as a turn's blank corners do."""
    mean, spread = (values.new_tensor(config[key])[:, None, None] for key in ("mean", "std"))
    return ((values - mean) / spread).nan_to_num_(0.0)
