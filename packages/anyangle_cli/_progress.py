"""Progress bars, on standard error and only in a terminal."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


def shown(items: Iterable[Item], title: str, total: int | None = None, done: int = 0) -> Iterable[Item]:
    return tqdm(items, title, total, leave=False, initial=done, disable=None)
