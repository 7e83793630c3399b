"""Running a network on views of its inputs, and bringing each output back to the image's own frame."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anyangle._engine import chunks
from anyangle._onednn import PackedFilters
from anyangle._tensors import in_fast_layout, in_layout_of, is_traced
from anyangle._values.directions import Directions, for_each_output
from anyangle._values.inputs import Inputs, Signature, carries_metadata, without_metadata
from anyangle._values.layouts import CHANNELS_FIRST, MAP, Layout, Layouts, look_up
from anyangle._values.nests import Turnable, key_in, leaves, replaced
from anyangle._values.padding import rolled
from anyangle._views.grids import Grid, GridTracer, Lattice, centred, size_of, spanning
from anyangle._views.sets import View
from anyangle._views.warp import reverse_view

ALIGNMENTS = ("auto", "none", "centre", "host")

MOST_STACKED_PIXELS = 8 * 224 * 224
"""Up to this many, one batch of all views is faster. Past it, one view at a time takes less memory."""

_FEW_PIXELS = 2 * 224 * 224

PLAIN_VALUES = (str, int, float, type(None), Enum, torch.dtype, torch.device)
"""Outputs that hold no tensor. They pass as they are."""

Choice = Sequence[tuple[View, Tensor | None]]
"""The views to run, each with the indices of its images, or None for all."""


@dataclass(frozen=True)
class Engine:
    """All that is settled before a call."""

    views: tuple[View, ...]
    reduce: str = "mean"
    align: str = "none"
    directions: tuple[Directions, ...] = ()
    signature: Signature = Signature()  # noqa: RUF009
    stated: Layouts = field(default_factory=dict)
    """The user's word on the outputs."""
    found: Layouts = field(default_factory=lambda: CHANNELS_FIRST)
    """What an adapter or a trial says about the others."""
    prefix_tokens: int | None = None
    expects_tokens: bool = False
    """Whether to watch the convolutions for the tokens' grid, which is surer than the image's proportions."""
    lattice: Lattice | None = None
    """The sizes that views are padded to, where the images may come padded at the bottom and right."""
    takes_any_layout: bool = False
    """Whether the network is known to run on channels-last tensors, which is much faster on a CPU."""
    trains_in_any_layout: bool = False

    def stated_for(self, outputs: Any) -> Layouts:
        return {key_in(outputs, name): layouts for name, layouts in self.stated.items()}


class Piece(NamedTuple):
    """One view's outputs by name, in the image's frame."""

    view: View
    rows: Tensor | None
    outputs: dict[str, Any]
    seen: dict[str, Tensor]
    """For outputs of which the view saw only some cells."""
    unreversed: dict[str, Tensor]


class Run:
    """One call of a network, whose layers `owner` holds."""

    nest: Any
    layouts: dict[str, Layout]
    directions: dict[str, Directions]
    may_pack = True
    """Not if a compiler gets the network's calls."""

    def __init__(
        self,
        engine: Engine,
        network: Callable[..., Any],
        inputs: Inputs,
        owner: nn.Module,
        filters: PackedFilters | None = None,
    ) -> None:
        self.engine, self.network, self.inputs, self.owner = engine, network, inputs, owner
        self.filters = filters
        self.first: dict[str, Any] | None = None
        self.targets: dict[str, Grid] = {}

    def pieces(self, choice: Choice | None = None) -> Iterator[Piece]:
        """By default, of every view. The first batch that the network gets starts with the first view."""
        choice = [(view, None) for view in self.engine.views] if choice is None else choice
        is_split = len(choice) > 1 and choice[0][1] is None and self.may_split()
        if is_split and self.engine.takes_any_layout:  # Each layer runs several times, so packing its filters pays.
            self.filters = self.filters or PackedFilters()
        for together in [[each] for each in choice] if is_split or self.inputs.is_whole else [choice]:
            parts = [self.inputs if rows is None else self.inputs.rows(rows) for _, rows in together]
            turned = [part.in_view(view, self.engine.lattice) for part, (view, _) in zip(parts, together, strict=True)]
            for group in by_shape([changes[self.inputs.key] for changes in turned]):
                counts = [parts[index].count for index in group]
                outputs, tracer = self._call([turned[index] for index in group], counts, together[0][1] is not None)
                for place, index in enumerate(group):
                    yield self._piece(*together[index], parts[index], outputs[place], tracer)
                del outputs  # Or they would stay alive through the next view.

    def may_split(self) -> bool:
        """A table that only seems to have a row for each image stays right if no views are stacked."""
        if is_traced():
            return False
        pixels = len(self.engine.views) * self.inputs.count * math.prod(self.inputs.size)
        if pixels <= MOST_STACKED_PIXELS and not self.inputs.tables:
            return False
        # Views of one shape share a BatchNorm batch wherever batch statistics are in use.
        return not any(
            module.training or (isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is None)
            for module in self.owner.modules()
        )

    def rebuilt(self, outputs: Mapping[str, Tensor]) -> Any:
        """The network's own nest around these tensors, each in the memory format and the class that is due."""
        assert self.first is not None
        dressed = {}
        for key, output in outputs.items():
            is_like_images = self.layouts[key] == MAP and self.inputs.maps[self.inputs.key] == MAP
            output = in_layout_of(output, self.inputs.images) if is_like_images else output.contiguous()
            if carries_metadata(self.first[key]):
                output = output.as_subclass(type(self.first[key]))
                vars(output).update(vars(self.first[key]))
            dressed[key] = output
        return replaced(self.nest, dressed)

    def _call(
        self, turned: list[dict[str, Any]], counts: list[int], is_routed: bool
    ) -> tuple[list[dict[str, Any]], GridTracer]:
        """Run on views of one shape, and give each its own outputs."""
        engine, key = self.engine, self.inputs.key
        batch = joined(turned)
        # Turning leaves odd strides, and hosts `view` their inputs.
        batch |= {
            name: batch[name].contiguous() for name, each in self.inputs.maps.items() if (name, each) != (key, MAP)
        }
        if self.inputs.maps[key] == MAP:
            is_free = engine.trains_in_any_layout if torch.is_grad_enabled() else engine.takes_any_layout
            # Going channels-last copies the weights, which a few routed images do not repay.
            is_small = is_routed and not is_traced() and sum(counts) * math.prod(self.inputs.size) <= _FEW_PIXELS
            is_fast = is_free and batch[key].is_cpu and not is_small
            batch[key] = in_fast_layout(batch[key]) if is_fast else in_layout_of(batch[key], self.inputs.images)
            if is_fast and torch.is_grad_enabled() and not is_routed and not is_traced():
                rows = max(1, MOST_STACKED_PIXELS // math.prod(batch[key].shape[2:]))
                if rows < sum(counts) and len(counts) > 1 and chunks.suit(self.owner, batch[key]):
                    batch[key] = chunks.in_chunks(batch[key], rows)
        tracer = GridTracer(size_of(self.inputs.maps[key].to_planes(batch[key])))
        packing = self.filters.in_use(batch[key]) if self.filters and self.may_pack else contextlib.nullcontext()
        with packing, tracer if engine.align != "none" or engine.expects_tokens else contextlib.nullcontext():
            nest = self.inputs.call(self.network, batch)
        tracer.padded = []
        outputs = leaves(nest)
        for output in outputs.values():
            chunks.join(output)
        if self.first is None:
            self._read(nest, outputs, sum(counts))
        assert self.first is not None
        if list(outputs) != list(self.first):
            raise ValueError(f"The views gave different outputs: {list(self.first)} and {list(outputs)}.")
        columns = {name: self._per_view(name, output, counts) for name, output in outputs.items()}
        return [{name: column[place] for name, column in columns.items()} for place in range(len(counts))], tracer

    def _read(self, nest: Any, outputs: dict[str, Any], count: int) -> None:
        """Find each output's layout and directions."""
        self.nest, self.first, self.layouts = nest, outputs, {}
        stated = self.engine.stated_for(nest)

        def layout_of(key: str, rank: int) -> Layout | None:
            return look_up(stated, key, rank) or look_up(self.engine.found, key, rank)

        for key, output in outputs.items():
            if not isinstance(output, (Tensor, Turnable, *PLAIN_VALUES)):
                raise TypeError(opaque_output(key, output))
            if isinstance(output, Tensor):
                # A host may squeeze a lone image's batch away.
                layout = layout_of(key, output.ndim) or (layout_of(key, output.ndim + 1) if count == 1 else None)
                if layout is None:
                    raise UnreadOutput(key, f"has shape {tuple(output.shape)}")
                self.layouts[key] = layout
        self.directions = for_each_output(self.engine.directions, nest, list(self.layouts))

    def _per_view(self, key: str, output: Any, counts: list[int]) -> Sequence[Any]:
        assert self.first is not None
        if key not in self.layouts or not self.layouts[key].has_batch:
            if isinstance(output, PLAIN_VALUES) and output != self.first[key]:
                raise ValueError(f"{output_name(key)} differs between the views, and is no tensor. Return a tensor.")
            return [output] * len(counts)
        output = without_metadata(output)
        output = output[None] if output.ndim < len(self.layouts[key].axes) else output
        if output.shape[0] != sum(counts):
            raise ValueError(
                f"{output_name(key)} has shape {tuple(output.shape)} for a batch of {sum(counts)} views, "
                "so it has no row for each of them."
            )
        # The gradient of a slice would be as large as all the views together.
        return output.split(counts) if len(counts) > 1 else [output]

    def _piece(
        self, view: View, rows: Tensor | None, inputs: Inputs, outputs: dict[str, Any], tracer: GridTracer
    ) -> Piece:
        piece = Piece(view, rows, {}, {}, {key: outputs[key] for key in self.layouts})
        corners = inputs.corners(view)
        for key, output in outputs.items():
            if key in self.layouts:
                if key in self.directions:
                    output = self.directions[key].reverse(view, output, self.layouts[key], inputs.size, corners)
                output, seen = self.layouts[key].reversed(
                    output,
                    lambda maps, key=key: self._reversed(key, view, maps, tracer, corners),  # type: ignore[misc]
                    tracer,
                    self.engine.prefix_tokens,
                )
                if seen is not None:
                    piece.seen[key] = seen
            piece.outputs[key] = output.reversed(view) if isinstance(output, Turnable) else output
        return piece

    def _reversed(
        self, key: str, view: View, maps: Tensor, tracer: GridTracer, corners: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        align, cells = self.engine.align, size_of(maps)
        grid = spanning(cells, tracer.image_size) if align == "none" else tracer.grid_of(cells)
        if key not in self.targets:
            rows, columns = grid if align == "host" else centred(grid)
            self.targets[key] = (columns, rows) if view.turns % 2 else (rows, columns)
        if corners is not None:
            maps = rolled(maps, -corners, tracer.image_size)
        return reverse_view(view, maps, grid, self.targets[key], self.inputs.size, self.engine.lattice)


def joined(turned: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Views of one shape as one batch. It is a copy, since hosts may work in place."""
    batch = dict(turned[0])
    for key, value in turned[0].items():
        if len(turned) > 1:
            batch[key] = torch.cat([changes[key] for changes in turned])
        elif isinstance(value, Tensor):
            batch[key] = value.clone()
    return batch


def by_shape(batches: Sequence[Tensor]) -> list[list[int]]:
    """The indices of batches that can be stacked. Traced sizes can be compared but not hashed."""
    groups: list[list[int]] = []
    for index, batch in enumerate(batches):
        for group in groups:
            if batches[group[0]].shape[1:] == batch.shape[1:]:
                group.append(index)
                break
        else:
            groups.append([index])
    return groups


def output_name(key: str) -> str:
    return f"The output {key!r}" if key else "The output"


def opaque_output(key: str, output: object) -> str:
    return (
        f"{output_name(key)} is a {type(output).__name__}, which may hold maps that would not be turned back. "
        "Return tensors in tuples, lists, dicts or dataclasses."
    )


class UnreadOutput(ValueError):
    def __str__(self) -> str:
        key, why = self.args
        return (
            f"{output_name(key)} {why}, which does not show how it turns. Say where its axes are in the recipe, as in "
            f"layouts={{{key!r}: 'b h w c'}}. Tokens are 'b (h w) c', and a list in a fixed order is 'b k c'."
        )
