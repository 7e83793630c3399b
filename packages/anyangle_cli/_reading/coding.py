"""Which of a mask's values stands for which class."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyangle.extend import IGNORED, listing
from anyangle_cli._errors import CommandError
from anyangle_cli._reading.masks import COLOUR, VOID, Mask, value_name
from anyangle_cli._reading.scenes import windows

MOST_CLASSES = 255
_WHITE = 255
_LARGEST_INDEX = 200
"""Beside values that are all below this and close together, 255 marks ignored pixels."""


@dataclass(frozen=True)
class Coding:
    """A model saves this, and writes its masks in the same values."""

    values: Sequence[int]
    ignored: Sequence[int] = ()
    colours: Sequence[int] | None = None
    """Of each class, if the values are a palette's indices."""

    @staticmethod
    def of_indices(classes: int) -> "Coding":
        return Coding(range(classes), [_WHITE] * (classes <= _WHITE))

    def to_dict(self) -> dict[str, Any]:
        def written(values: Sequence[int]) -> list[int | str]:
            return [value_name(value) if value >= COLOUR else value for value in values]

        return {key: written(values) for key, values in vars(self).items() if values is not None}

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> "Coding":
        return Coding(**{key: [parse_value(str(value)) for value in values] for key, values in data.items()})

    def labels(self, mask: Mask, rows: slice, columns: slice) -> Tensor:
        values = mask.read(rows, columns)
        values = values if mask.palette is None or self.colours is not None else mask.palette[values]
        order = np.argsort(self.values)
        ordered = np.asarray(self.values)[order]
        places = np.searchsorted(ordered, values).clip(max=len(order) - 1)
        return torch.from_numpy(np.where(ordered[places] == values, order[places], IGNORED))

    def __str__(self) -> str:
        ignored = f", and {', '.join(map(value_name, self.ignored))} is ignored" if self.ignored else ""
        return f"The masks' classes are {listing(map(value_name, self.values)).replace("'", '')}{ignored}."


def parse_value(text: str) -> int:
    if re.fullmatch(r"#[0-9a-fA-F]{6}", text):
        return int(text[1:3], 16) if text[1:3] * 3 == text[1:] else COLOUR + int(text[1:], 16)
    if not re.fullmatch(r"-?\d+", text):
        raise CommandError(f"--ignore takes a number, a colour such as '#ff00ff', or none, not {text}.")
    return int(text)


@dataclass
class Census:
    """What a set of masks holds."""

    pixels: Counter[int] = field(default_factory=Counter)
    """By value, with a palette read by its colours."""
    sets: dict[frozenset[int], str] = field(default_factory=dict)
    """A file for each set of values that occur together."""
    entries: set[tuple[int | None, int]] = field(default_factory=set)
    """Each palette's index and its colour. Other masks have no index."""
    nodata: set[int] = field(default_factory=set)

    @staticmethod
    def of(mask: Mask) -> "Census":
        census = Census()
        for window in windows(mask.size):
            values, counts = np.unique(mask.read(*window), return_counts=True)
            colours = values if mask.palette is None else mask.palette[values]
            for value, colour, count in zip(values.tolist(), colours.tolist(), counts.tolist(), strict=True):
                if value != VOID:
                    census.pixels[colour] += count
                    census.entries.add((None if mask.palette is None else value, colour))
                    census.nodata |= {colour} if value == mask.nodata else set()
            _check_count(len(census.pixels), str(mask.path))
        census.sets[frozenset(census.pixels)] = str(mask.path)
        return census

    def add(self, other: "Census") -> None:
        if len(self.sets) < MOST_CLASSES or other.pixels.keys() - self.pixels.keys():
            self.sets = other.sets | self.sets
        self.pixels += other.pixels
        self.entries |= other.entries
        self.nodata |= other.nodata

    def _file_with(self, value: int) -> str:
        return next(file for values, file in self.sets.items() if value in values)

    def _indices(self) -> dict[int, int] | None:
        """Each colour's index, if all masks have one palette that is more than grey."""
        indices = {colour: index for index, colour in self.entries if index is not None}
        is_one = len(indices) == len(self.entries) == len(set(indices.values()))
        return indices if is_one and max(indices, default=0) >= COLOUR else None

    def _ignored(self, values: Sequence[int], given: str | None, indices: Mapping[int, int] | None) -> set[int]:
        if given is not None:
            named = set() if given.lower() == "none" else {parse_value(given)}
            return {(indices or {}).get(value, value) if value >= COLOUR else value for value in named}
        if self.nodata:
            return {(indices or {}).get(value, value) for value in self.nodata}
        others = [value for value in values if value != _WHITE]
        if others == [0, 1] and _WHITE in values and not indices and not any({1, _WHITE} <= each for each in self.sets):
            raise CommandError(
                f"{self._file_with(1)} holds 1, and {self._file_with(_WHITE)} holds 255. Save one class with one "
                "value. If 255 marks ignored pixels, pass --ignore 255, and if it is a third class, --ignore none."
            )
        are_indices = len(others) > 1 and max(others) < min(_LARGEST_INDEX, 8 * len(others))
        return {value for value in values if value < 0 or (value == _WHITE and are_indices)}

    def coding(self, ignore: str | None) -> Coding:
        """For a new model."""
        indices = self._indices()
        values = sorted(indices.values() if indices else self.pixels)
        _check_count(len(values), "The set of masks")
        ends = self.pixels[0] + self.pixels[_WHITE]
        if len(values) > 32 and not indices and self.pixels[_WHITE] and ends > 0.9 * self.pixels.total():
            raise CommandError(
                f"The masks are black and white with smoothed edges, such as {self._file_with(values[1])}. Each grey "
                "would be a class. Threshold them, and resize masks by their nearest pixel."
            )
        ignored = self._ignored(values, ignore, indices)
        coding = Coding([value for value in values if value not in ignored], sorted(ignored))
        if len(coding.values) < 2:
            hint = " To make that a class, pass --ignore none." if ignored & {*values} else ""
            raise CommandError(f"Training needs two classes or more. {coding}{hint}")
        colours = {index: colour for colour, index in (indices or {}).items()}
        return replace(coding, colours=[colours[value] for value in coding.values]) if indices else coding

    def coding_like(self, saved: Coding, ignore: str | None, model: str) -> Coding:
        """For a model that has its classes. Two classes may be 0 and 1 in one set, and 0 and 255 in another."""
        indices = self._indices() if max(saved.values) < COLOUR else None
        if saved.colours is not None and indices is None and {*self.pixels} & {*saved.colours} - {0}:
            saved = Coding(saved.colours, saved.ignored)
        values = sorted(indices.values() if indices else self.pixels)
        if {*saved.values} in ({0, 1}, {0, _WHITE}) and values in ([0, 1], [0, _WHITE], [1], [_WHITE]) and not ignore:
            return Coding([0, values[-1]], (), () if indices else None)
        ignored = {*saved.ignored, *self.nodata, *(value for value in values if value < 0)}
        ignored = ignored if ignore is None else self._ignored(values, ignore, indices)
        if unknown := [value for value in values if value not in {*saved.values, *ignored}]:
            colour = next((colour for colour, index in (indices or {}).items() if index == unknown[0]), unknown[0])
            raise CommandError(
                f"{self._file_with(colour)} holds {value_name(unknown[0])}, which is none of {model}'s classes. "
                f"{str(saved).replace("The masks' classes", 'Those')} To pass over a value, give it to --ignore."
            )
        # No mask holds what stands in for an ignored class.
        kept = [VOID - 1 - place if value in ignored else value for place, value in enumerate(saved.values)]
        return Coding(kept if ignore else saved.values, sorted(ignored), () if indices else None)


def _check_count(count: int, holder: str) -> None:
    if count > MOST_CLASSES + 1:
        raise CommandError(f"{holder} has {count} values or more, and a mask may have {MOST_CLASSES} classes.")
