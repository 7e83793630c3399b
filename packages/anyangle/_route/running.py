"""Running a network on the views that were picked for each image, and bringing the outputs back."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_unflatten

from anyangle._ensemble.batches import by_shape
from anyangle._ensemble.directions import Directions, for_each_output
from anyangle._ensemble.grids import GridTracer, centred, size_of
from anyangle._ensemble.merge import Ensemble
from anyangle._ensemble.views import View
from anyangle._ensemble.warp import apply_view, reverse_view
from anyangle._tensors import at_least_float32, in_layout_of

TIE = 1e-3
"""Scores this close count as equal. It lies far above rounding, so a symmetric image's views always tie."""

_FILLER_WEIGHT = 1e-6

Network = Callable[..., Any]
"""Takes a batch of views, and as `rows` the image that each comes from."""


def near_best(scores: Tensor, margin: float) -> Tensor:
    """Which views to run (batch, views). An image with a NaN gets them all."""
    return ~(scores.amax(1, keepdim=True) - scores > margin)


class _Piece(NamedTuple):
    """One view's reversed outputs for some of the images."""

    view: View
    rows: Tensor
    outputs: list[Any]
    seen: list[Tensor | None]
    is_filler: bool = False

    def only(self, kept: Tensor) -> "_Piece":
        outputs = [leaf[kept] if isinstance(leaf, Tensor) else leaf for leaf in self.outputs]
        return self._replace(rows=self.rows[kept], outputs=outputs)


class Run:
    """One call of a routed network. `owner` holds its layers."""

    def __init__(self, ensemble: Ensemble, network: Network, images: Tensor, owner: nn.Module) -> None:
        self.ensemble, self.network, self.images, self.owner = ensemble, network, images, owner

    def on_views(self, chosen: Tensor) -> Any:
        """The mean of each image's outputs over its chosen views."""
        rows = {view: column.nonzero()[:, 0] for view, column in zip(self.ensemble.views, chosen.cpu().T, strict=True)}
        return self._mean(self._pieces({view: each for view, each in rows.items() if len(each)}))

    def on_surest_views(self) -> Any:
        pieces = self._all_views()
        chosen = near_best(_sureness(pieces), TIE).cpu()
        return self._mean([piece.only(kept) for piece, kept in zip(pieces, chosen.T, strict=True) if kept.any()])

    def sureness(self) -> Tensor:
        return _sureness(self._all_views())

    def _all_views(self) -> list[_Piece]:
        rows, views = torch.arange(len(self.images)), self.ensemble.views
        if self.ensemble.may_split(self.images, self.owner):
            return [piece for view in views for piece in self._pieces({view: rows})]
        return sorted(self._pieces(dict.fromkeys(views, rows)), key=lambda piece: views.index(piece.view))

    def _pieces(self, rows: dict[View, Tensor]) -> list[_Piece]:
        views = list(rows)
        turned = [apply_view(view, self.images[rows[view]]) for view in views]
        pieces = []
        for group in by_shape(turned):
            members = [views[index] for index in group]
            batch = torch.cat([turned[index] for index in group])
            # Going channels-last copies the weights, which one or two images do not repay.
            batch = self.ensemble.laid_out(batch, self.images) if len(batch) > 2 else in_layout_of(batch, self.images)
            network = functools.partial(self.network, rows=torch.cat([rows[view] for view in members]))
            outputs, self.structure, tracer = self.ensemble.trace(network, batch)
            directions = for_each_output(self.ensemble.directions, tree_unflatten(outputs, self.structure))
            start = 0
            for view in members:
                own = slice(start, start := start + len(rows[view]))
                pairs = [
                    self._reversed(view, leaf[own], tracer, meaning) if isinstance(leaf, Tensor) else (leaf, None)
                    for leaf, meaning in zip(outputs, directions, strict=True)
                ]
                pieces.append(_Piece(view, rows[view], [leaf for leaf, _ in pairs], [seen for _, seen in pairs]))
        return pieces

    def _reversed(
        self, view: View, output: Tensor, tracer: GridTracer, directions: Directions | None
    ) -> tuple[Tensor, Tensor | None]:
        if directions is not None:
            output = directions.reverse(view, output)
        if output.ndim != 4:
            return output, None
        grid = tracer.grid_of(size_of(output))
        rows, columns = centred(grid)
        return reverse_view(
            view, output, grid, (columns, rows) if view.turns % 2 else (rows, columns), size_of(self.images)
        )

    def _mean(self, pieces: list[_Piece]) -> Any:
        # A tilted view never saw the corners of its maps, so those come from the nearest quarter turn.
        for piece in [piece for piece in pieces if any(seen is not None for seen in piece.seen)]:
            (filler,) = self._pieces({View(piece.view.mirror, piece.view.turns): piece.rows})
            pieces.append(filler._replace(is_filler=True))
        leaves = [
            self._mean_of(pieces, place) if isinstance(leaf, Tensor) else leaf
            for place, leaf in enumerate(pieces[0].outputs)
        ]
        return tree_unflatten(leaves, self.structure)

    def _mean_of(self, pieces: list[_Piece], place: int) -> Tensor:
        is_map = pieces[0].outputs[place].ndim == 4
        pieces = [piece for piece in pieces if is_map or not piece.is_filler]
        values = torch.cat([piece.outputs[place] for piece in pieces])
        rows = torch.cat([piece.rows for piece in pieces]).to(values.device)
        if len(rows) == len(self.images):
            merged = values[rows.argsort()]
        else:
            wide = at_least_float32(values)
            shape = (1, *size_of(values)) if is_map else (1,) * (values.ndim - 1)
            weights = torch.ones(len(rows), *shape, dtype=wide.dtype, device=wide.device)
            for piece, own in zip(pieces, weights.split([len(piece.rows) for piece in pieces]), strict=True):
                own *= _FILLER_WEIGHT if piece.is_filler else 1 if (seen := piece.seen[place]) is None else seen
            total, weight = (
                torch.zeros(len(self.images), *each.shape[1:], dtype=wide.dtype, device=wide.device).index_add(
                    0, rows, each
                )
                for each in (wide * weights, weights)
            )
            merged = (total / weight).to(values.dtype)
        return in_layout_of(merged, self.images) if is_map else merged


def _sureness(pieces: list[_Piece]) -> Tensor:
    """Minus the log of each view's entropy (batch, views), from the first output. A map's is its cells' mean."""
    entropies = []
    for piece in pieces:
        logits = at_least_float32(next(leaf for leaf in piece.outputs if isinstance(leaf, Tensor)).detach())
        logits = logits.reshape(len(logits), logits.shape[1] if logits.ndim > 1 else 1, -1)
        if logits.shape[1] == 1:  # One logit stands for two classes.
            logits = F.pad(logits, (0, 0, 0, 1))
        # The top class is left out of the sums, where it would round a small entropy away.
        top, place = logits.max(1, keepdim=True)
        odds = (logits - top).exp().scatter(1, place, 0)
        rest = odds.sum(1)
        entropies.append((rest.log1p() + torch.special.entr(odds).sum(1) / (1 + rest)).mean(1))
    return -(torch.stack(entropies, 1) + 1e-30).log()
