"""The loss, and the scores that are summed over batches and processes. Labels are of images, or of pixels."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anyangle.extend import IGNORED, logits_in, mean_ratio, overlaps, size_of
from anyangle_cli._training.batches import Batch


def loss_of(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """Cross entropy. For masks it adds the Dice loss, or a rare class would count for next to nothing."""
    if labels.ndim == 1:
        return F.cross_entropy(logits, labels, label_smoothing=smoothing)
    counts = (labels != IGNORED)[:, None]
    entropy = F.cross_entropy(logits, labels, reduction="sum") / counts.sum().clamp(min=1)
    wanted = labels[:, None] == torch.arange(logits.shape[1], device=labels.device)[:, None, None]
    probabilities = logits.float().softmax(1) * counts
    shared, both = (probabilities * wanted).sum((0, 2, 3)), (probabilities + wanted).sum((0, 2, 3))
    occurs = wanted.sum((0, 2, 3)) > 0
    return entropy + ((1 - 2 * shared / both.clamp(min=1e-6)) * occurs).sum() / occurs.sum().clamp(min=1)


def totals_of(logits: Tensor, labels: Tensor) -> Tensor:
    """The count of labels, their loss, and how many are right at top-1 and at top-5.

    For masks, each class's intersection and then each one's union stand in place of top-5.
    """
    loss = F.cross_entropy(logits.float(), labels, reduction="sum")
    if labels.ndim > 1:
        counts = overlaps(logits.argmax(1), labels, logits.shape[1]).sum(0)
        return torch.cat([torch.stack([(labels != IGNORED).sum(), loss, counts[0].sum()]), counts.flatten()])
    hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
    return torch.stack([torch.ones_like(labels).sum(), loss, hits[:, 0].sum(), hits.sum()])


def means(totals: Iterable[float]) -> dict[str, float]:
    count, loss, top1, *rest = totals
    count = max(count, 1)
    last = {"iou": mean_ratio(torch.tensor(rest).view(2, -1)).item()} if rest[1:] else {"top5": rest[0] / count}
    return {"loss": loss / count, "top1": top1 / count, **last}


@torch.no_grad()
def evaluate(model: nn.Module, batches: Iterable[Batch]) -> Tensor:
    """The model's totals in eval mode. Without a batch, that is one zero."""
    device = next(model.parameters()).device
    model.eval()
    each = (totals_of(logits_in(model(x.to(device)), size_of(x)), labels.to(device)) for x, labels in batches)
    return sum(each, torch.zeros(1, device=device))
