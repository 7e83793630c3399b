"""BatchNorm over a batch that is held in parts."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def joint_batch_norm(
    parts: Sequence[Tensor],
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> list[Tensor]:
    """`F.batch_norm` of the joined maps, in the same parts."""
    if not training:
        return [F.batch_norm(part, running_mean, running_var, weight, bias, eps=eps) for part in parts]
    with torch.no_grad():
        moments = [torch.batch_norm_update_stats(part, None, None, 0.0) for part in parts]
        means, variances = map(torch.stack, zip(*moments, strict=True))
        count = _count(parts)
        shares = means.new_tensor([_count([part]) / count for part in parts])
        mean = shares @ means
        variance = shares @ (variances + (means - mean).square())
        if running_mean is not None and running_var is not None:
            # As in torch's own kernel, this does not count as a change of tensors that an earlier call has saved.
            running_mean.data.lerp_(mean, momentum)
            running_var.data.lerp_(variance * count / (count - 1), momentum)
    weight = torch.ones_like(mean) if weight is None else weight
    return list(_Normalise.apply(weight, torch.zeros_like(mean) if bias is None else bias, mean, variance, eps, *parts))


def _count(parts: Sequence[Tensor]) -> int:
    return sum(part.numel() // part.shape[1] for part in parts)


class _Normalise(torch.autograd.Function):
    """By the parts' own statistics, which its gradient takes into account."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float, *parts: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(weight, mean, variance, *parts)
        ctx.eps = eps
        return tuple(F.batch_norm(part, mean, variance, weight, bias, eps=eps) for part in parts)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        weight, mean, variance, *parts = ctx.saved_tensors
        inverse, pairs = (variance + ctx.eps).rsqrt(), list(zip(grads, parts, strict=True))

        def native(grad: Tensor, maps: Tensor, for_maps: bool) -> Any:
            statistics = None, None, mean, inverse, True, ctx.eps
            return torch.ops.aten.native_batch_norm_backward(grad, maps, weight, *statistics, [for_maps, True, True])

        if torch.is_grad_enabled():  # A second derivative needs torch's own formula.
            for_maps, for_weight, for_bias = native(torch.cat(grads), torch.cat(parts), True)
            return for_weight, for_bias, None, None, None, *for_maps.split([len(part) for part in parts])
        sums = [native(grad, part, False) for grad, part in pairs]
        for_weight, for_bias = (torch.stack([each[index] for each in sums]).sum(0) for index in (1, 2))
        scale = weight * inverse
        # What flows back through the statistics is itself a scale and a shift of the normalised map.
        through = mean, variance, -scale * for_weight / _count(parts), -scale * for_bias / _count(parts)
        for_parts = (
            F.batch_norm(part, *through, eps=ctx.eps).addcmul_(grad, scale[:, None, None]) for grad, part in pairs
        )
        return for_weight, for_bias, None, None, None, *for_parts
