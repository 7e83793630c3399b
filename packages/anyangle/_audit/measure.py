"""`audit`, on batches that are read once."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from anyangle._audit.result import Audit
from anyangle._audit.sweep import Sweep
from anyangle._batches import checked_batches
from anyangle._surgery.converted import forward_signature
from anyangle._values.inputs import Inputs


@torch.no_grad()
def audit(
    model: nn.Module, batches: Iterable[Any], angles: int = 64, worst: int = 8, tilts: int | None = None
) -> Audit:
    """Measure a classifier's accuracy, or a segmenter's IoU, and their agreement at each angle.

    It runs in eval mode, and the model stays as it was. A turn blanks the image's corners, to zero, and blurs it.
    A control does the same to the upright image, so that this loss is told apart from that of turning. Pixels that
    a turn cuts off do not count. Memory does not grow with the number of images.

    Args:
        model: Maps images to logits (batch, classes) or (batch, classes, height, width), alone or in a nest.
        batches: Preprocessed upright images (batch, channels, height, width), `(images, labels)` pairs, or dicts of
            keywords and any `"labels"`, as from a `DataLoader`. They are read once. In a mask of labels, 255 and
            negative values are ignored.
        angles: How many, evenly spaced. A multiple of 4, so that the quarter turns are among them.
        worst: How many of the worst images to keep the curves of.
        tilts: Spread the angles over the images, to save time. Each then runs at the quarter turns, and at this many
            tilts from each of them. One is enough for a hundred images. By default each runs at every angle.

    >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))
    >>> found = audit(model, [torch.randn(4, 3, 9, 9)], angles=8)
    >>> found.is_invariant, found.first_inequivariant_layer
    (False, '0')
    """
    sweep, count = Sweep(model, angles, worst, tilts), 0
    kept: dict[int, tuple[Inputs, Any]] = {}
    for inputs, labels in checked_batches(batches, model, forward_signature(model)):
        sweep.add(inputs, labels, count)
        if sweep.totals is not None and not sweep.is_full:
            indices = [image.index for _, image in sweep.totals.drops]
            kept = {index: kept.get(index) or _one(inputs, labels, index - count) for index in indices}
        count += inputs.count
    found = sweep.result()
    whole = Sweep(model, angles, worst, has_controls=False)
    for index, (inputs, labels) in kept.items():
        whole.add(inputs, labels, index)
    return found if whole.totals is None else replace(found, worst=[image for _, image in whole.totals.drops])


def _one(inputs: Inputs, labels: Any, row: int) -> tuple[Inputs, Any]:
    return inputs.rows(torch.tensor([row])), None if labels is None else torch.as_tensor(labels)[[row]]
