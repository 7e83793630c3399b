"""Reading each output's layout from how its shape follows the input's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyangle._engine.run import PLAIN_VALUES, UnreadOutput, opaque_output, output_name
from anyangle._tensors import Pair
from anyangle._values.layouts import MAP, Layout, Layouts, look_up
from anyangle._values.nests import key_in, leaves


class Sample(NamedTuple):
    """What one call gave. A trial makes three: the second is transposed, and the third has another area and batch."""

    rows: int
    size: Pair
    outputs: Any


class Reading(NamedTuple):
    layouts: dict[str, Layout]
    constants: frozenset[str]
    """The outputs that no input changes."""
    maps: frozenset[str]
    """Those whose size follows the image's."""
    unmergeable: str | None
    """Why no ensemble can go around the call, though one may sit inside it."""


def read_layouts(samples: Sequence[Sample], stated: Layouts, hosts_word: Layouts) -> Reading:
    """Raises if an output shows nothing, and nobody has said where its axes are."""
    runs = [leaves(sample.outputs) for sample in samples]
    stated = {key_in(samples[0].outputs, name): layouts for name, layouts in stated.items()}
    layouts, constants, maps, unmergeable = {}, set(), set(), None
    if is_ragged := any(list(run) != list(runs[0]) for run in runs):
        unmergeable = "The number of outputs changes with the images, as in a list with an item for each"
    for key, first in runs[0].items():
        if not isinstance(first, (Tensor, *PLAIN_VALUES)):
            raise TypeError(opaque_output(key, first))
        values: list[Any] = [run.get(key) for run in runs]
        has_rows = not is_ragged and all(
            isinstance(value, Tensor) and value.shape[:1] == (sample.rows,)
            for value, sample in zip(values, samples, strict=True)
        )
        if has_rows:
            layout = _layout_of(key, [value.shape for value in values], samples, stated, hosts_word)
            layouts[key] = layout
            maps |= {key} if values[0].shape[1:] != values[2].shape[1:] else set()
            continue
        if isinstance(first, Tensor):
            layouts[key] = Layout(tuple(f"d{axis}" for axis in range(first.ndim)))
        if all(_equal(first, value) for value in values):
            constants.add(key)
        elif unmergeable is None:
            unmergeable = f"{output_name(key)} changes with the images and has no row for each, as a loss has none"
    return Reading(layouts, frozenset(constants), frozenset(maps), unmergeable)


def _equal(first: Any, other: Any) -> bool:
    if isinstance(first, Tensor):
        return isinstance(other, Tensor) and torch.equal(first, other)
    return not isinstance(other, Tensor) and first == other


def _layout_of(
    key: str, shapes: list[torch.Size], samples: Sequence[Sample], stated: Layouts, hosts_word: Layouts
) -> Layout:
    first, transposed, _ = shapes
    rank = len(first)
    if layout := look_up(stated, key, rank):
        return layout
    if any(len(shape) != rank for shape in shapes):
        raise UnreadOutput(key, "changes its number of axes")
    changing = [axis for axis in range(1, rank) if len({shape[axis] for shape in shapes}) > 1]
    height, width = samples[0].size
    sides = [first[axis] for axis in changing]
    if len(changing) == 2 and first != transposed and sides[::-1] == [transposed[axis] for axis in changing]:
        rows, columns = sorted(changing, key=lambda axis: first[axis], reverse=height > width)
        others = iter(["c", "d", *(f"d{axis}" for axis in range(rank))])
        return Layout(tuple({0: "b", rows: "h", columns: "w"}.get(axis) or next(others) for axis in range(rank)))
    if rank <= 2 and not changing:
        return Layout(("b", "c")[:rank])
    if rank > 2 and (layout := look_up(hosts_word, key, rank)):
        return layout
    if rank == 4 and not changing and first[2] == first[3]:
        return MAP
    raise UnreadOutput(key, f"has shape {(*first,)} for {samples[0].rows} images of {height}×{width}")
