"""Progress bars, on standard error and only in a terminal."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tqdm import tqdm

from anyangle_cli._errors import printable

_AT_ONCE = 64
_MOST_THREADS = 8


def shown[Item](items: Iterable[Item], title: str, total: int | None = None, done: int = 0) -> Iterable[Item]:
    return tqdm(items, title, total, leave=False, initial=done, disable=None)


def counting(title: str, total: int, unit: str) -> Any:
    """A bar to `update`. It shows only if the work takes a while."""
    return tqdm(None, printable(title), total, leave=False, unit=unit, unit_scale=unit == "px", disable=None, delay=1)


def threads() -> ThreadPoolExecutor:
    """For reading files, which lets go of the interpreter."""
    return ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))


def mapped[Item, Result](function: Callable[[Item], Result], items: Sequence[Item], title: str) -> Iterator[Result]:
    """In order, on several threads. An error stops it soon."""
    with threads() as pool:
        for group in shown(list(itertools.batched(items, _AT_ONCE)), title):
            yield from pool.map(function, group)
