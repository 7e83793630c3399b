"""The feature map ensemble itself: run the views, reverse their maps, and reduce them."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten

from anyangle._checks import check_images
from anyangle._ensemble.batches import by_shape, call_on_views, check_one_map, in_chunks
from anyangle._ensemble.directions import Directions, for_each_output
from anyangle._ensemble.grids import Grid, GridTracer, Lattice, centred, size_of, spanning
from anyangle._ensemble.layouts import CHANNELS_FIRST, Layout
from anyangle._ensemble.reduction import Maximum, Mean
from anyangle._ensemble.views import View
from anyangle._ensemble.warp import apply_view, padding_for, reverse_view
from anyangle._onednn import PackedFilters
from anyangle._tensors import in_fast_layout, in_layout_of, is_traced, reuse_freed_memory

REDUCTIONS = ("max", "mean")
ALIGNMENTS = ("auto", "none", "centre", "host")

# Up to this many pixels, one batch of all views is faster. Past it, one view at a time takes less memory.
_MOST_STACKED_PIXELS = 8 * 224 * 224


@dataclass(frozen=True)
class Ensemble:
    views: tuple[View, ...]
    reduce: str
    align: str
    takes_any_layout: bool = False
    """Whether the network is known to run on channels-last tensors, which is much faster on a CPU."""
    trains_in_any_layout: bool = False
    lattice: Lattice | None = None
    """The sizes that views are padded to, where the images may come padded at the bottom and right."""
    directions: tuple[Directions, ...] = ()
    layout: Layout = CHANNELS_FIRST
    later_layout: Layout | None = None
    """If given, `layout` holds only for the first item of a tuple, and this one for all other outputs."""

    def __call__(
        self, network: Callable[[Tensor], Any], images: Tensor, owner: nn.Module, filters: PackedFilters | None = None
    ) -> Any:
        """Merge what `network` gives for each view: maps or vectors, in any nest of lists and dicts.

        The first batch that `network` gets starts with the images themselves. `owner` holds its layers.
        """
        check_images(images)
        merges: list[Any] = []
        is_split = not is_traced() and self.may_split(images, owner)
        if is_split:  # Each layer runs several times, so it pays to pack its filters.
            filters = filters or PackedFilters()
            reuse_freed_memory()
        for views, batch in self._batches(images, is_split):
            with filters.in_use(batch) if filters and self.takes_any_layout else contextlib.nullcontext():
                outputs, structure, tracer = self.trace(network, batch)
            if not merges:
                merges = self._merges(images, outputs, structure)
            for merge, output in zip(merges, outputs, strict=True):
                if isinstance(merge, _Merge):
                    merge.add(views, output, tracer)
            del outputs, batch  # Or they would stay alive through the next view.
        return tree_unflatten([leaf.result() if isinstance(leaf, _Merge) else leaf for leaf in merges], structure)

    def _merges(self, images: Tensor, outputs: list[Any], structure: TreeSpec) -> list[Any]:
        nest = tree_unflatten(outputs, structure)
        layouts = [self.layout] * len(outputs)
        if self.later_layout is not None:
            first = len(tree_leaves(nest[0])) if isinstance(nest, tuple) else 0
            layouts[first:] = [self.later_layout] * (len(outputs) - first)
        return [
            _Merge(self, images, layout, directions) if isinstance(leaf, Tensor) else leaf
            for leaf, layout, directions in zip(outputs, layouts, for_each_output(self.directions, nest), strict=True)
        ]

    def trace(self, network: Callable[[Tensor], Any], batch: Tensor) -> tuple[list[Any], TreeSpec, GridTracer]:
        """The network's outputs as a flat list, their nesting, and the grids of their maps."""
        tracer = GridTracer(size_of(batch))
        with tracer if self.align != "none" or self.layout.expects_tokens else contextlib.nullcontext():
            outputs, structure = tree_flatten(network(batch))
        tracer.padded = []
        for output in outputs:
            if isinstance(output, Tensor):
                _check_output(output, batch, self.later_layout or self.layout)
        return outputs, structure, tracer

    def around(self, method: Callable[..., Any], owner: nn.Module, images: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Call `method(images, *args, **kwargs)` in the ensemble."""
        check_one_map(owner, args, kwargs)
        check_images(images)

        def run(images: Tensor, args: Any, kwargs: Any, filters: PackedFilters | None = None) -> Any:
            return self(lambda batch: call_on_views(method, batch, images, args, kwargs), images, owner, filters)

        if is_traced() or torch.is_grad_enabled() or not images.is_cpu or not self.may_split(images, owner):
            return run(images, args, kwargs)
        most = max(1, _MOST_STACKED_PIXELS // math.prod(size_of(images)))
        return in_chunks(functools.partial(run, filters=PackedFilters()), most, images, args, kwargs)

    def _batches(self, images: Tensor, is_split: bool) -> Iterator[tuple[list[View], Tensor]]:
        if is_split:
            for view in self.views:
                # A copy: hosts may work in place.
                yield [view], self.laid_out(torch.cat([self._apply(view, images)]), images)
            return
        turned = [self._apply(view, images) for view in self.views]
        for group in by_shape(turned):
            batch = torch.cat([turned[index] for index in group])
            yield [self.views[index] for index in group], self.laid_out(batch, images)

    def laid_out(self, batch: Tensor, images: Tensor) -> Tensor:
        is_free = self.trains_in_any_layout if torch.is_grad_enabled() else self.takes_any_layout
        return in_fast_layout(batch) if is_free and batch.is_cpu else in_layout_of(batch, images)

    def _apply(self, view: View, images: Tensor) -> Tensor:
        return apply_view(view, images, padding_for(view, size_of(images), self.lattice))

    def may_split(self, images: Tensor, owner: nn.Module) -> bool:
        if len(self.views) * images.shape[0] * math.prod(size_of(images)) <= _MOST_STACKED_PIXELS:
            return False
        # Views of one shape share a BatchNorm batch wherever batch statistics are in use.
        return not any(
            module.training or (isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is None)
            for module in owner.modules()
        )


def _check_output(output: Tensor, batch: Tensor, layout: Layout) -> None:
    is_tokens = output.ndim == 3 and layout.prefix_tokens is not None
    if not (output.ndim in (1, 2, 4) or is_tokens) or output.shape[0] != batch.shape[0]:
        raise ValueError(
            f"The ensemble got an output of shape {tuple(output.shape)} for a batch of {batch.shape[0]} views. "
            "It merges spatial maps (batch, channels, height, width) and vectors (batch, features). "
            "End it at a module that gives a map, with FME(through=...)."
        )


class _Merge:
    """One output, over the views."""

    def __init__(self, ensemble: Ensemble, images: Tensor, layout: Layout, directions: Directions | None) -> None:
        self.ensemble, self.images, self.layout, self.directions = ensemble, images, layout, directions
        self.parts: list[Maximum | Mean] = []
        self.target: Grid | None = None

    def add(self, views: list[View], stacked: Tensor, tracer: GridTracer) -> None:
        # The gradient of a slice would be as large as all the views together.
        for view, output in zip(views, stacked.unflatten(0, (len(views), self.images.shape[0])).unbind(), strict=True):
            self._add(view, output, tracer)

    def _add(self, view: View, output: Tensor, tracer: GridTracer) -> None:
        parts = self.layout.split(output, tracer)
        if not self.parts:  # The first view is the identity.
            vectors = self.directions.vectors if self.directions else ()
            self.parts = [Maximum(vectors) if self.ensemble.reduce == "max" else Mean() for _ in parts]
            self.shape, self.part_shapes = output.shape, [part.shape for part in parts]
        for reduction, part, shape in zip(self.parts, parts, self.part_shapes, strict=True):
            part, seen = self._reversed(view, part, tracer) if part.ndim == 4 else (part, None)
            if part.shape != shape:
                raise ValueError(f"The reversed views differ in shape: {tuple(part.shape)} and {tuple(shape)}.")
            reduction.add(self.directions.reverse(view, part) if self.directions else part, seen)

    def _reversed(self, view: View, maps: Tensor, tracer: GridTracer) -> tuple[Tensor, Tensor | None]:
        align, size = self.ensemble.align, size_of(self.images)
        grid = spanning(size_of(maps), tracer.image_size) if align == "none" else tracer.grid_of(size_of(maps))
        if self.target is None:
            self.target = grid if align == "host" else centred(grid)
        return reverse_view(view, maps, grid, self.target, size, padding_for(view, size, self.ensemble.lattice))

    def result(self) -> Tensor:
        merged = self.layout.join([reduction.result() for reduction in self.parts], self.shape)
        return in_layout_of(merged, self.images) if merged.ndim == 4 and not self.layout.is_channels_last else merged
