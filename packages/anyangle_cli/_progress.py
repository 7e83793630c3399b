"""Progress bars, on standard error and only in a terminal."""

from collections.abc import Iterable

from tqdm import tqdm


def shown[Item](items: Iterable[Item], title: str, total: int | None = None, done: int = 0) -> Iterable[Item]:
    return tqdm(items, title, total, leave=False, initial=done, disable=None)
