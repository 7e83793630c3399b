"""Measuring the bands of a training set."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from anyangle_cli._errors import CommandError
from anyangle_cli._progress import mapped
from anyangle_cli._reading.bands import Bands, is_mask
from anyangle_cli._reading.scenes import EIGHT_BITS, opened, windows

_SAMPLED_VALUES = 2**23
_PERCENTILES = (0.1, 99.9)


class _Form(NamedTuple):
    bands: int
    kind: str
    has_mask: bool
    words: str


def fitted_bands(root: Path, files: Sequence[str], saved: Bands, given: Bands, channels: int) -> tuple[Bands, int]:
    """The bands for a model that is to train on these files, and its number of channels.

    Photos need no ranges, and a model keeps those that it has for files of the same form.
    """
    stack = given.stack or saved.stack

    def form(file: str) -> _Form:
        with opened(root, file, stack) as scene:
            has_mask = scene.has_alpha and all(
                is_mask(scene.read(*window, [scene.count - 1]), scene) for window in windows(scene.size)
            )
            return _Form(scene.count, scene.kind, has_mask, f"{scene.path} {'is' if scene.is_photo else 'has'} {scene}")

    forms = list(mapped(form, files, "reading bands"))
    with_data = {each.bands for each in forms if not each.has_mask}  # A band is a mask only if it is in every file.
    counts = [each.bands - (each.bands not in with_data) for each in forms]
    shapes = {(count, each.kind): each for count, each in zip(counts, forms, strict=True)}
    if not (given.chosen or given.ranges) and all(count in (1, 3) for count, _ in shapes):
        kinds = {kind for _, kind in shapes}
        if EIGHT_BITS in kinds:  # Deeper photos may lie among them.
            return Bands(stack=stack), channels if channels in (1, 3) else 3
    if len(shapes) > 1:
        first, second, *_ = shapes.values()
        raise CommandError(f"The images differ in their bands: {first.words}, and {second.words}.")
    ((count, kind),) = shapes
    if (saved.count, saved.kind) == (count, kind) and not (given.chosen or given.ranges):
        return replace(saved, stack=stack), channels
    if given.chosen and max(given.chosen) > count:
        raise CommandError(f"--bands picks band {max(given.chosen)}, and {forms[0].words}.")
    bands = Bands(given.ranges, kind, count, given.chosen, stack)
    used = [band - 1 for band in given.chosen] if given.chosen else list(range(count))
    return bands if given.ranges else replace(bands, ranges=_measured(root, files, bands, used)), len(used)


def _measured(root: Path, files: Sequence[str], bands: Bands, used: Sequence[int]) -> list[tuple[float, float]]:
    """From a fixed sample of each file, without nodata. A few stray values at either end stay out too."""
    share = max(16, _SAMPLED_VALUES // (len(files) * len(used)))

    def sample(file: str) -> np.ndarray:
        generator, parts = np.random.default_rng(0), []
        with opened(root, file, bands.stack) as scene:
            alpha = [scene.count - 1] * (scene.count != bands.count)
            for window in windows(scene.size):
                values = scene.read(*window, [*used, *alpha]).reshape(len(used) + len(alpha), -1)
                due = math.ceil(share * values.shape[1] / math.prod(scene.size))
                values = values[:-1, values[-1] > 0] if alpha else values
                values = values[:, ~np.isnan(values).all(0)]
                parts.append(values[:, generator.choice(values.shape[1], min(due, values.shape[1]), replace=False)])
        return np.concatenate(parts, 1)

    ranges = []
    for band, values in zip(used, np.concatenate(list(mapped(sample, files, "measuring bands")), 1), strict=True):
        if not len(values := values[~np.isnan(values)]):
            raise CommandError(f"Band {band + 1} is nodata in every training image. Leave it out with --bands.")
        low, high = np.percentile(values, _PERCENTILES).tolist()
        low, high = (low, high) if low < high else (float(values.min()), float(values.max()))
        ranges.append((low, high if low < high else low + max(1.0, abs(low))))
    return ranges
