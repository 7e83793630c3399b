"""The ways of choosing views. Each runs its choice and reduces it to the network's own nest of outputs."""

import functools
import math
import warnings
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyangle._engine import run as running
from anyangle._engine.reduction import Reduction, reduction_for
from anyangle._engine.run import Piece, Run, output_name
from anyangle._onednn import PackedFilters
from anyangle._tensors import at_least_float32, even_step, is_traced
from anyangle._values.inputs import Inputs
from anyangle._values.layouts import MAP
from anyangle._values.nests import replaced, tensors_in
from anyangle._views.sets import View

TIE = 1e-3
"""Scores this close count as equal. It lies far above rounding, so a symmetric image's views always tie."""


def every_view(run: Run) -> Any:
    """On a CPU it takes a few images at a time, since large maps leave the cache and fault in fresh pages."""
    inputs = run.inputs
    is_cut_up = not (is_traced() or torch.is_grad_enabled() or inputs.tables or inputs.is_whole)
    if not (is_cut_up and inputs.images.is_cpu and run.may_split()):
        return reduced(run, run.pieces())
    step = even_step(inputs.count, max(1, running.MOST_STACKED_PIXELS // math.prod(inputs.size)))
    if inputs.count <= step:
        return reduced(run, run.pieces())
    merged: dict[str, Tensor] = {}
    filters = PackedFilters() if run.engine.takes_any_layout else None
    for start in range(0, inputs.count, step):
        part = Run(run.engine, run.network, inputs.rows(slice(start, start + step)), run.owner, filters)
        nest = reduced(part, part.pieces())
        for key, output in tensors_in(nest).items():
            if part.layouts[key].has_batch:
                if key not in merged:
                    is_last = part.layouts[key] == MAP and not output.is_contiguous()
                    order = torch.channels_last if is_last else torch.contiguous_format
                    merged[key] = torch.empty(inputs.count, *output.shape[1:], dtype=output.dtype, memory_format=order)
                merged[key][start : start + step] = output
    return replaced(nest, merged)


def pieces_for(run: Run, chosen: Tensor) -> list[Piece]:
    """Run only the views that `chosen` (batch, views) marks."""
    if torch.compiler.is_exporting():
        return _traced_pieces(run, chosen)
    columns = {view: each for view, each in zip(run.engine.views, chosen.cpu().T, strict=True) if each.any()}
    if run.inputs.is_whole:
        return [_only(piece, columns[piece.view]) for piece in run.pieces([(view, None) for view in columns])]
    return list(run.pieces([(view, each.nonzero()[:, 0]) for view, each in columns.items()]))


def _traced_pieces(run: Run, chosen: Tensor) -> list[Piece]:
    """A graph has a piece of every view. Where they form one batch, the host still runs only the chosen rows."""
    network, (height, width) = run.network, run.inputs.size

    def on_chosen_rows(*args: Any, **kwargs: Any) -> Any:
        is_due = chosen.T.flatten()
        is_first = torch.arange(is_due.shape[0], device=is_due.device) == 0
        rows = (is_due | (is_first & ~is_due.any())).nonzero()[:, 0]  # Not every runtime takes an empty batch.
        torch._check(rows.shape[0] >= 1)
        try:
            nest = Inputs(args, kwargs, run.engine.signature).rows(rows).call(network)
        except torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode:
            warnings.warn(
                "The model needs to know its batch's size, as for len(x), so the export runs every view.", stacklevel=2
            )
            return network(*args, **kwargs)
        places = (is_due.cumsum(0) - 1).clamp(min=0)
        return replaced(nest, {key: output.index_select(0, places) for key, output in tensors_in(nest).items()})

    run.network = on_chosen_rows if height == width and not run.inputs.is_whole else network
    pieces, run.network = in_order(run), network
    return pieces


def mean_of_chosen(run: Run, pieces: list[Piece], chosen: Tensor) -> Any:
    """Each image's mean over the views that `chosen` marks, which the pieces must hold."""
    views = run.engine.views
    if torch.compiler.is_exporting():
        return _reduced_rows(run, pieces, [chosen[:, views.index(piece.view)] for piece in pieces])
    chosen = chosen.cpu()
    kept = [chosen[slice(None) if piece.rows is None else piece.rows, views.index(piece.view)] for piece in pieces]
    return _reduced_rows(run, [_only(piece, rows) for piece, rows in zip(pieces, kept, strict=True) if rows.any()])


def near_best(scores: Tensor, margin: float) -> Tensor:
    """Which views to run (batch, views). An image with a NaN gets them all."""
    return ~(scores.amax(1, keepdim=True) - scores > margin)


def reduced(run: Run, pieces: Iterable[Piece]) -> Any:
    """Each piece has all the images."""
    reductions: dict[str, Reduction] = {}
    shapes = {}
    for piece in pieces:
        for key, layout in run.layouts.items():
            output = piece.outputs[key]
            if not (layout.has_batch or layout.is_map):
                continue
            if key not in reductions:
                vectors = run.directions[key].vectors if key in run.directions else ()
                reductions[key] = reduction_for(
                    output, run.engine.reduce, vectors, layout.axes.index("c") if vectors else 1
                )
                shapes[key] = output.shape
            if output.shape != shapes[key]:
                raise ValueError(
                    f"{output_name(key)} is read as '{layout}', and its reversed views differ in shape: "
                    f"{tuple(output.shape)} and {tuple(shapes[key])}."
                )
            reductions[key].add(output, piece.seen.get(key))
        del piece
    return run.rebuilt({key: reduction.result() for key, reduction in reductions.items()})


def in_order(run: Run) -> list[Piece]:
    return sorted(run.pieces(), key=lambda piece: run.engine.views.index(piece.view))


def _only(piece: Piece, kept: Tensor) -> Piece:
    """The piece for some of its images."""
    rows = kept.nonzero()[:, 0] if piece.rows is None else piece.rows[kept]
    keys = [] if kept.all() else [key for key in piece.unreversed if piece.outputs[key].shape[:1] == kept.shape]
    return piece._replace(rows=rows, outputs=piece.outputs | {key: piece.outputs[key][kept] for key in keys})


def _reduced_rows(run: Run, pieces: list[Piece], marks: list[Tensor] | None = None) -> Any:
    """Each piece has some of the images, or has all and `marks` says which count."""
    count, keys = run.inputs.count, [key for key, layout in run.layouts.items() if layout.has_batch]
    if marks is None:
        rows = torch.cat([piece.rows for piece in pieces])  # type: ignore[misc]
        if len(rows) == count and not any(piece.seen for piece in pieces):
            order = rows.argsort()
            return run.rebuilt({key: torch.cat([piece.outputs[key] for piece in pieces])[order] for key in keys})
        marks = [torch.zeros(count, dtype=torch.bool).index_fill(0, piece.rows, True) for piece in pieces]  # type: ignore[arg-type]

    def for_all_images(piece: Piece, mark: Tensor) -> Piece:
        outputs, seen = dict(piece.outputs), {}
        for key in keys:
            output, cells = outputs[key], piece.seen.get(key)
            if piece.rows is not None:
                outputs[key] = output.new_zeros(count, *output.shape[1:]).index_copy(
                    0, piece.rows.to(output.device), output
                )
            has_row = mark.to(output.device).reshape(-1, *[1] * (output.ndim - 1))
            seen[key] = has_row if cells is None else has_row & cells
        return piece._replace(outputs=outputs, seen=seen)

    whole = list(map(for_all_images, pieces, marks))
    # A tilted view never saw the corners of its maps, so those come from the nearest quarter turn.
    if tilted := [(piece, mark) for piece, mark in zip(pieces, marks, strict=True) if piece.seen]:
        unseen = {key: ~functools.reduce(torch.logical_or, [piece.seen[key] for piece in whole]) for key in keys}
        for piece, mark in tilted:
            (filler,) = run.pieces([(View(piece.view.mirror, piece.view.turns), piece.rows)])
            filler = for_all_images(filler, mark)
            whole.append(filler._replace(seen={key: filler.seen[key] & unseen[key] for key in keys}))
    return reduced(run, whole)


def sureness(run: Run, pieces: list[Piece]) -> Tensor:
    """Minus the log of each view's entropy (batch, views), from the first output. A map's is its cells' mean."""
    keys = [key for key, layout in run.layouts.items() if layout.has_batch]
    key = min(keys, key=lambda key: not pieces[0].unreversed[key].is_floating_point())
    axes, entropies = run.layouts[key].axes, []
    for piece in pieces:
        logits = at_least_float32(piece.unreversed[key].detach())
        logits = logits.movedim(axes.index("c"), 1) if "c" in axes else logits[:, None]
        logits = logits.reshape(*logits.shape[:2], -1)
        if logits.shape[1] == 1:  # One logit stands for two classes.
            logits = F.pad(logits, (0, 0, 0, 1))
        # The top class is left out of the sums, where it would round a small entropy away.
        top, place = logits.max(1, keepdim=True)
        odds = (logits - top).exp().scatter(1, place, 0)
        rest = odds.sum(1)
        entropies.append((rest.log1p() + torch.special.entr(odds).sum(1) / (1 + rest)).mean(1))
    return -(torch.stack(entropies, 1) + 1e-30).log()
