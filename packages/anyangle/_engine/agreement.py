"""Running each image's views in the order of their content scores, until more could hardly change its answer."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anyangle._engine.choosing import TIE, in_order, mean_of_chosen, pieces_for
from anyangle._engine.content import content_scores
from anyangle._engine.run import Piece, Run

_SMALLEST_CPU_BATCH = 4
"""Fewer images take almost as long. On an accelerator, that holds up to the whole batch."""
_WANTED_MATCH = 0.99


class Order(NamedTuple):
    views: Tensor
    """Each image's views (batch, views), best first."""
    may_stop: Tensor
    """Whether the view in that place ties with no later one. Any order among ties would depend on the turn."""

    @staticmethod
    def of(scores: Tensor) -> "Order":
        ordered, views = scores.sort(1, descending=True)
        return Order(views, F.pad((ordered[:, :-1] - ordered[:, 1:] > TIE).int(), (0, 1), value=1) > 0)

    def counts(self) -> Tensor:
        return torch.arange(1, self.views.shape[1] + 1, device=self.views.device)

    def first(self, is_met: Tensor) -> Tensor:
        """The fewest views (batch) after which a stop is allowed and the condition holds, or else all."""
        return self.counts().where(is_met & self.may_stop, self.views.shape[1]).amin(1)

    def marked(self, counts: Tensor) -> Tensor:
        """So many of each image's first views (batch, views), in the engine's order."""
        return self.views.argsort(1) < counts[:, None]

    def means(self, logits: Tensor) -> Tensor:
        """Of the class scores (batch, views, classes), over the first view, the first two, and so on."""
        return logits.gather(1, self.views[..., None].expand_as(logits)).cumsum(1) / self.counts()[:, None]


def is_settled(order: Order, logits: Tensor, threshold: float | None) -> Tensor:
    """For each number of views (batch, views): whether the rest are unlikely to overturn the best class's lead."""
    means, counts, total = order.means(logits), order.counts(), logits.shape[1]
    has_spread = logits.shape[2] > 2  # Of two classes, the spread would be the lead itself.
    if threshold is None and not has_spread:
        return (counts >= 2).expand_as(order.views)
    best, second = means.topk(2).values.unbind(2)
    # The standard error of a mean, for a sample without replacement.
    doubt = ((total - counts) / ((total - 1) * counts)).sqrt() * (1 if threshold is None else threshold)
    return best - second > (doubt * means.std(2) if has_spread else doubt)


def class_scores(run: Run, piece: Piece) -> Tensor:
    """(rows, classes), from the first output."""
    key = next((key for key, layout in run.layouts.items() if layout.has_batch), "")
    scores: Any = piece.outputs.get(key)
    if key not in run.layouts or str(run.layouts[key]) not in ("b", "b c") or not scores.is_floating_point():
        raise ValueError("Route(by='agreement') needs class scores as the first output. Use by='content', or FME.")
    scores = (scores if scores.ndim == 2 else scores[:, None]).detach().float()
    return F.pad(scores, (0, 1)) if scores.shape[1] == 1 else scores  # One logit stands for two classes.


def agreeing_views(run: Run, threshold: float | None) -> tuple[list[Piece], Tensor]:
    """The pieces that ran, and which views (batch, views) enter the mean. Those that only filled a batch do not."""
    views, count = run.engine.views, run.inputs.count
    order = Order.of(content_scores(run.inputs, views).cpu())
    smallest = _SMALLEST_CPU_BATCH if run.inputs.images.is_cpu else max(count, _SMALLEST_CPU_BATCH)
    pieces: list[Piece] = []
    done, due, logits = torch.zeros(count, dtype=torch.long), order.first(order.may_stop), None
    while (due > done).any():
        for piece in pieces_for(run, order.marked(due) & ~order.marked(done)):
            scores = class_scores(run, piece).cpu()
            logits = scores.new_zeros(count, len(views), scores.shape[1]) if logits is None else logits
            logits[piece.rows, views.index(piece.view)] = scores
            pieces.append(piece)
        assert logits is not None
        done, taken = due, order.first(is_settled(order, logits, threshold) & (order.counts() <= due[:, None]))
        ahead = max(1, smallest // max(1, int((taken > done).sum())))
        due = order.first(order.counts() >= (done + ahead)[:, None]).where(taken > done, done)
    return pieces, order.marked(taken)


def traced_agreement(run: Run, threshold: float | None) -> Any:
    """For an export, which needs a fixed number of rounds: the first views, and then all others where they are due."""
    order = Order.of(content_scores(run.inputs, run.engine.views))
    due = order.first(order.may_stop)

    def taken(pieces: list[Piece], done: Any) -> Tensor:
        logits = torch.stack([class_scores(run, piece) for piece in pieces], 1)
        return order.first(is_settled(order, logits, threshold) & (order.counts() <= done))

    early = pieces_for(run, has_run := order.marked(due))
    late = pieces_for(run, ~has_run & (taken(early, due[:, None]) > due)[:, None])
    for place, (first, second) in enumerate(zip(early, late, strict=True)):
        for key in (key for key, layout in run.layouts.items() if layout.has_batch):
            rows = has_run[:, place].reshape(-1, *[1] * (first.outputs[key].ndim - 1))
            first.outputs[key] = first.outputs[key].where(rows, second.outputs[key])
    return mean_of_chosen(run, early, order.marked(taken(early, len(early))))


def all_class_scores(run: Run) -> Tensor:
    return torch.stack([class_scores(run, piece) for piece in in_order(run)], 1)


def tuned_threshold(content: Tensor, logits: Tensor, cost: float | None) -> tuple[float, float, float]:
    """The least that matches the full mean's answer often enough, or else the largest within the cost.

    Returns:
        It, the mean number of passes, and the share of images that get the full mean's answer.
    """
    order = Order.of(content)
    answers = order.means(logits).argmax(2)
    unit = 1.0 if logits.shape[2] > 2 else logits.diff(dim=2).abs().mean().item()
    trials = []
    for threshold in [0.0, *(unit * torch.logspace(-2, 2, 81)).tolist()]:
        taken = order.first(is_settled(order, logits, threshold))
        matches = answers.gather(1, taken[:, None] - 1)[:, 0] == answers[:, -1]
        trials.append((threshold, taken.float().mean().item(), matches.sum().item() / len(matches)))
    if cost is None:
        return next((trial for trial in trials if trial[2] >= _WANTED_MATCH), trials[-1])
    return next((trial for trial in reversed(trials) if trial[1] <= cost), trials[0])
