"""A model's answer, and how far its views disagree."""

from torch import Tensor

from anyangle import view_outputs
from anyangle.extend import first_logits, is_mean_of_views, logits_in, size_of
from anyangle_cli._models.base import Model
from anyangle_cli._recipes import has_views


def logits_and_disagreement(model: Model, images: Tensor) -> tuple[Tensor, Tensor]:
    """The second is from 0 to 1: the share of a view's probability that lies elsewhere than in the views' mean."""
    network = model.network
    first = first_logits(view_outputs(network, images))
    views = logits_in(first.flatten(0, 1), size_of(images)).float().unflatten(0, first.shape[:2])
    probabilities = views.softmax(2)
    disagreement = (probabilities - probabilities.nanmean(0)).abs().sum(2).nanmean(0) / 2
    if not has_views(network):
        return views[0], disagreement
    return views.nanmean(0) if is_mean_of_views(network) else model.logits(images).float(), disagreement
