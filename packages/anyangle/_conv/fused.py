"""The DFT path, with each of its transforms compiled into one pass."""

import functools
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from anyangle._conv.dft import DftConv
from anyangle._conv.pooled import CROWDED
from anyangle._onednn import Geometry


class FusedForward(DftConv):
    """All terms are groups of channels in one map, so that one call mixes them."""

    forward_tile = CROWDED

    def bank(self, weight: Tensor) -> Tensor:
        return super().bank(weight).flatten(0, 1)[None]

    def term_geometry(self) -> Geometry:
        return super().term_geometry()._replace(groups=self.groups * len(self.symmetry.to_terms))

    def expand(self, pixels: Tensor) -> Iterator[Tensor]:
        yield _run(_expand_joined, self, pixels)

    def finish(self, products: Iterable[Tensor], find_winners: bool) -> list[Tensor]:
        (joined,) = products
        by_term = joined.unflatten(3, (len(self.symmetry.to_terms), -1))
        return _run(_finish_with_winners if find_winners else _finish, self, by_term)


class FusedBackward(DftConv):
    """The terms stay apart, since oneDNN takes twice as long for the gradient of grouped filters."""

    def expand(self, pixels: Tensor) -> Iterator[Tensor]:
        yield from _run(_expand, self, pixels)

    def unexpand(self, grad_terms: Sequence[Tensor]) -> list[Tensor]:
        return _run(_unexpand, self, *grad_terms)

    def unfinish(self, grad_best: Tensor, winners: Tensor) -> Iterator[Tensor]:
        yield from _run(_unfinish, self, grad_best, winners)


def _run(step: Callable[..., Any], conv: DftConv, *tensors: Tensor) -> Any:
    # One kernel serves all sizes, so nothing else may differ: neither a lone image's stride nor the dispatch keys.
    tensors = tuple(each.contiguous().view(-1).view(each.shape).detach() for each in tensors)
    for each in tensors:
        torch._dynamo.maybe_mark_dynamic(each, [0, 1, 2, each.ndim - 1])
    with torch.no_grad(), torch._C._AutoDispatchBelowADInplaceOrView():
        return _kernel(step, tensors[0].dtype, *vars(conv).values())(conv, *tensors)


@functools.cache
def _kernel(step: Callable[..., Any], *kind: object) -> Callable[..., Any]:
    """torch allows few compilations of one code object, so each kind of layer gets a copy."""
    return compiled(types.FunctionType(step.__code__.replace(), step.__globals__))


def compiled(step: Callable[..., Any]) -> Callable[..., Any]:
    """The user's own backend may need no C++ compiler. Without one, the step runs as it is."""
    chosen = torch.compile(step)

    def run(*arguments: Any) -> Any:
        nonlocal chosen
        try:
            return chosen(*arguments)
        except torch._dynamo.exc.BackendCompilerFailed:
            chosen = step
            return step(*arguments)

    return run


def _copies(terms: Iterable[Tensor]) -> list[Tensor]:
    """The transforms overwrite their arguments. The compiler never makes these."""
    return [term.clone() for term in terms]


def _expand(conv: DftConv, pixels: Tensor) -> list[Tensor]:
    return [term.to(pixels.dtype) for term in DftConv.expand(conv, pixels)]


def _expand_joined(conv: DftConv, pixels: Tensor) -> Tensor:
    return torch.stack(_expand(conv, pixels), 3).flatten(3)


def _unexpand(conv: DftConv, *grad_terms: Tensor) -> list[Tensor]:
    return DftConv.unexpand(conv, _copies(grad_terms))


def _finish(conv: DftConv, products: Tensor) -> list[Tensor]:
    return [DftConv.finish(conv, _copies(products.unbind(3)), False)[0].to(products.dtype)]


def _finish_with_winners(conv: DftConv, products: Tensor) -> list[Tensor]:
    best, winners = DftConv.finish(conv, _copies(products.unbind(3)), True)
    return [best.to(products.dtype), winners.to(torch.uint8)]


def _unfinish(conv: DftConv, grad_best: Tensor, winners: Tensor) -> list[Tensor]:
    return [grad.to(grad_best.dtype) for grad in DftConv.unfinish(conv, grad_best, winners)]
