"""Argument checks whose errors name the cause and the choices."""

import difflib
from collections.abc import Iterable, Sequence
from numbers import Real

from torch import Tensor

_LONGEST_LISTING = 24


def listing(names: Iterable[str]) -> str:
    """Quote names for an error message, eliding the middle of a long list."""
    quoted = [repr(name) for name in names]
    if len(quoted) > _LONGEST_LISTING:
        half = _LONGEST_LISTING // 2
        quoted[half:-half] = [f"... ({len(quoted) - _LONGEST_LISTING} more)"]
    return ", ".join(quoted) or "none"


def suggestion(name: object, choices: Sequence[str]) -> str:
    """The sentences that follow the report of an unknown name."""
    close = difflib.get_close_matches(str(name), choices, n=1)
    guess = f"Did you mean {close[0]!r}? " if close else ""
    return f"{guess}The choices are: {listing(choices)}."


def check_choice(option: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"Unknown {option} {value!r}. {suggestion(value, choices)}")


def check_fraction(option: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{option} must be a number from 0 to 1, not {value!r}.")


def check_images(images: object) -> None:
    if not isinstance(images, Tensor):
        raise TypeError(
            f"Expected images as one tensor of shape (batch, channels, height, width), not a {type(images).__name__}."
        )
    if images.ndim != 4:
        hint = " For a single image, add the batch with image[None]." if images.ndim == 3 else ""
        raise ValueError(
            f"Expected images with 4 dimensions (batch, channels, height, width), "
            f"not shape {tuple(images.shape)}.{hint}"
        )
