"""Loss and accuracy, summed over batches and processes."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anyangle_cli._training.batches import Batch


def no_totals(device: torch.device) -> Tensor:
    return torch.zeros(4, device=device)


def totals_of(logits: Tensor, labels: Tensor) -> Tensor:
    """The count of images, their loss, and how many are right at top-1 and at top-5."""
    hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
    loss = F.cross_entropy(logits.float(), labels, reduction="sum")
    return torch.stack([torch.ones_like(labels).sum(), loss, hits[:, 0].sum(), hits.sum()])


def means(totals: Iterable[float]) -> dict[str, float]:
    count, loss, top1, top5 = totals
    return {"loss": loss / count, "top1": top1 / count, "top5": top5 / count}


@torch.no_grad()
def evaluate(model: nn.Module, batches: Iterable[Batch]) -> Tensor:
    """The model's totals in eval mode."""
    device = next(model.parameters()).device
    model.eval()
    return sum((totals_of(model(x.to(device)), labels.to(device)) for x, labels in batches), no_totals(device))
