"""Fitting a router to unlabelled upright images: of their views, the first is the one to pick."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from anyangle._copies import plain_copy
from anyangle._engine.choosing import TIE
from anyangle._operations import count_operations
from anyangle._recipes import Route
from anyangle._route.borrowed import Borrowed
from anyangle._route.reader import Reader, choose_taps
from anyangle._route.router import Router, Settings, in_float32, shrunk, turn_probabilities, view_features, within_reach
from anyangle._values.inputs import Inputs
from anyangle._views.sets import View, parse_views, turned

FEWEST_IMAGES = 40
MOST_IMAGES = 2000
FOLDS = 5

_ROUTERS_SHARE = 0.7
"""Of the cost above one pass. The rest pays for further views of the images that it is unsure of."""
_LARGEST_SIDE = 256
_WIDEST_MARGIN = 1.5
"""Less likely views would only dilute the best one."""
_CHUNK = 8
_BATCHES_FOR_SCALE = 8


@torch.no_grad()
def fit_router(network: nn.Module, batches: Iterable[Inputs], recipe: Route, whole: int | None = None) -> Router:
    """`batches` must not be empty. `whole` counts the plain model's operations, if `network` is only a part of it."""
    views_name, cost, batches = str(recipe.views), recipe.cost or 0, iter(batches)
    views, generator = parse_views(views_name), torch.Generator().manual_seed(0)
    # Enough to see how the images are scaled.
    first = list(itertools.islice(batches, _BATCHES_FOR_SCALE))
    image, batches = in_float32(first[0].rows(slice(1))), itertools.chain(first, batches)
    if whole is None or recipe.router is None:
        network = plain_copy(network)
        whole = count_operations(image.with_tensors(torch.clone).call, network)
    if recipe.router is not None:
        network = Borrowed.fitted_to(recipe.router, [batch.images for batch in first])
        image, batches = Inputs([image.images], {}), (Inputs([batch.images], {}) for batch in batches)
    reader, side, own_cost = _reader_within(network, image, whole, len(views), cost - 1)
    features: list[Tensor] = []
    labels: list[list[int]] = []
    for images in (batch.rows(slice(row, row + _CHUNK)) for batch in batches for row in range(0, batch.count, _CHUNK)):
        versions = list(_versions(images, views, 3 if side <= 128 else 2, generator))
        features.append(torch.stack([view_features(reader, each, views, side) for each, _ in versions], 1).cpu())
        labels += [[label for _, label in versions]] * images.count
    if len(labels) < FEWEST_IMAGES:
        raise ValueError(
            f"calibrate got {len(labels)} images. A router needs {FEWEST_IMAGES}, and a few hundred to be good."
        )
    samples, upright = torch.cat(features).float(), torch.tensor(labels)
    if not samples.isfinite().all():
        raise ValueError("The model's activations on these images are NaN or overflow. Check their preprocessing.")

    weight, held_out = _regress(samples, upright)
    temperature = _best_temperature(held_out, upright)
    scores, truth = held_out[:, 0] * temperature, upright[:, 0]
    most_views = math.ceil(cost - own_cost)
    # The crops count too: they are harder, as new images may be.
    ranked = (held_out.flatten(0, 1) * temperature).topk(min(most_views, len(views))).values
    gaps = ranked[:, :1] - ranked
    affordable = min(int(len(gaps) * (cost - own_cost)), gaps.numel())
    margin = gaps.flatten().kthvalue(max(affordable, 1)).values.clamp(TIE, _WIDEST_MARGIN).item()
    runs = within_reach(scores, margin, most_views).sum().item() / len(scores)
    arguments = tuple(images.arguments) if len(images.arguments) > 1 else ()
    accuracy = _turn_accuracy(scores, truth, views)
    settings = Settings(views_name, cost, side, margin, accuracy, own_cost + runs, arguments, recipe.router, most_views)
    return Router(reader, (weight * temperature).to(images.images.device), settings)


def _reader_within(
    network: nn.Module, image: Inputs, whole: int, views: int, budget: float
) -> tuple[Reader, int, float]:
    """The reader, the side of its views, and its cost against the `whole` of the plain model's operations."""
    full_side = math.sqrt(math.prod(image.size))
    reader = Reader(network, choose_taps(network, image))
    share = _ROUTERS_SHARE * budget / views * whole / count_operations(reader, [image])
    wanted = min(full_side * math.sqrt(share), full_side, _LARGEST_SIDE)
    step = 16 if wanted >= 56 else 4  # Cells come in whole numbers, so sizes between cost as much as the next.
    for side in range(max(round(wanted / step), 2) * step, 7, -step):
        try:
            own_cost = views * count_operations(reader, [shrunk(image, side)]) / whole
        except (AssertionError, RuntimeError) as error:
            raise ValueError(
                f"The router runs the network on views of about {side}×{side} pixels, which failed: {error}. "
                "Raise Route's cost, or borrow a router with Route(router='resnet18')."
            ) from error
        if own_cost <= budget:
            reader.drop_unused(shrunk(image, side))
            return reader, side, own_cost
    raise ValueError(
        f"On images this small, the least router costs {1 + own_cost:.2f}×. Raise Route's cost above that."
    )


def _versions(
    images: Inputs, views: Sequence[View], count: int, generator: torch.Generator
) -> Iterator[tuple[Inputs, int]]:
    """The images and then crops of them, each with the index of its upright view."""
    unmirrored = [index for index, view in enumerate(views) if not view.mirror]
    for number in range(count):
        version, label = images, 0
        tall, wide, down, across, choice = torch.rand(5, generator=generator).tolist()
        if number:
            # Of any shape, since images will come in others than these.
            version = version.with_planes(functools.partial(_cropped, (tall, wide), (down, across)))
        if number % 2 and len(unmirrored) == len(views):
            version = version.turned(View(mirror=True))
        if any(view.tilt for view in views):  # Or the sharpest view would always be the right one.
            label = unmirrored[int(choice * len(unmirrored))]
            back = turned(View(), False, -(90 * views[label].turns + views[label].tilt) % 360)
            version = version.turned(back)
        yield version, label


def _cropped(sides: Sequence[float], corner: Sequence[float], planes: Tensor) -> Tensor:
    for axis in (0, 1):
        whole = planes.shape[2 + axis]
        length = math.ceil(whole * (0.6 + 0.4 * sides[axis]))
        planes = planes.narrow(2 + axis, int(corner[axis] * (whole - length)), length)
    return planes


def _regress(samples: Tensor, upright: Tensor) -> tuple[Tensor, Tensor]:
    """Ridge regression on "this view is upright".

    Args:
        samples: (images, versions, views, features).
        upright: (images, versions).

    Returns:
        The weights, and each image's scores from a fit that never saw it.
    """
    spread = samples.std((0, 1, 2))
    scale = 1 / ((spread + 0.1 * spread.mean()).clamp(min=1e-12) * math.sqrt(samples.shape[3]))
    samples = samples * scale
    targets = nn.functional.one_hot(upright, samples.shape[2]).float()
    # Neighbours may be near copies, as frames of a video are, so they stay in one fold.
    folds = [
        (x.flatten(0, 2), y.flatten())
        for x, y in zip(samples.tensor_split(FOLDS), targets.tensor_split(FOLDS), strict=True)
    ]
    grams, sums = [x.T @ x for x, _ in folds], [x.T @ y for x, y in folds]
    # The versions and views of an image are not independent, so the penalty grows with their number.
    gram = sum(grams) + torch.eye(len(scale)) * targets[0].numel()
    total = sum(sums[1:], sums[0])

    def solve(matrix: Tensor, vector: Tensor) -> Tensor:
        return torch.cholesky_solve(vector[:, None], torch.linalg.cholesky(matrix))[:, 0]

    held_out = [x @ solve(gram - own, total - part) for (x, _), own, part in zip(folds, grams, sums, strict=True)]
    return solve(gram, total) * scale, torch.cat(held_out).view_as(targets)


def _best_temperature(scores: Tensor, upright: Tensor) -> float:
    def loss(factor: float) -> float:
        return nn.functional.cross_entropy(scores.flatten(0, 1) * factor, upright.flatten()).item()

    return min(torch.logspace(-0.5, 1.5, 41).tolist(), key=loss)


def _turn_accuracy(scores: Tensor, upright: Tensor, views: Sequence[View]) -> float:
    """A tie counts as a guess."""
    found = turn_probabilities(scores, views)[1]
    truth = turn_probabilities(nn.functional.one_hot(upright, len(views)).float().log(), views)[1]
    is_best = found >= found.amax(1, keepdim=True) - TIE
    return ((is_best * truth).sum(1) / is_best.sum(1)).mean().item()
