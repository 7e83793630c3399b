"""The filters that neither turn nor flip."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from anyangle._conv.pooled import PooledConv


class PlainConv(PooledConv):
    """One variant always wins, so its winners take no memory."""

    def bank(self, weight: Tensor) -> Tensor:
        return weight[None]

    def unbank(self, grad_bank: Tensor) -> Tensor:
        return grad_bank[0]

    def expand(self, pixels: Tensor) -> Sequence[Tensor]:
        return [pixels]

    def add_unexpanded(self, grad_pixels: Tensor, grad_terms: Sequence[Tensor]) -> None:
        grad_pixels.add_(grad_terms[0])

    def finish(self, products: Iterable[Tensor], find_winners: bool) -> list[Tensor]:
        (product,) = products
        return [product, product[..., :0]][: 1 + find_winners]

    def unfinish(self, grad_best: Tensor, winners: Tensor) -> Sequence[Tensor]:
        return [grad_best]
