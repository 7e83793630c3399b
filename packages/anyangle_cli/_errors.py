"""Errors that end the command with one line and no traceback, and notes that let it go on."""

import contextlib
import re
import sys
import textwrap
from collections.abc import Iterator

_LONGEST_CAUSE = 600
# Of torch's allocators, onnxruntime's and the system's, most raise no type of their own.
_NO_MEMORY = re.compile(r"out of memory|not enough memory|(can't|cannot|failed to) allocate|bad_alloc", re.IGNORECASE)


class CommandError(Exception):
    """Its message names the cause."""


def printable(text: object) -> str:
    """Text that a terminal or a figure shows as it is: a file's name may hold control characters."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in str(text))


def note(*lines: object) -> None:
    """On standard error, each on one line."""
    for line in lines:
        print(f"anyangle: {printable(line)}", file=sys.stderr)


@contextlib.contextmanager
def explained(problem: str) -> Iterator[None]:
    """Report whatever a library raises about the user's model or file as the cause of `problem`."""
    try:
        yield
    except CommandError:
        raise
    except Exception as error:
        raise CommandError(f"{problem}: {_cause(error)}") from error


@contextlib.contextmanager
def needing(extra: str) -> Iterator[None]:
    """Around the import of a library that only this extra installs."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise CommandError(f'{error}. This needs the {extra} extra: pip install ".[{extra}]"') from error


def failed_allocation(error: BaseException | None) -> BaseException | None:
    """The error of a failed allocation, if this is one or came from one."""
    if error is None or isinstance(error, MemoryError):
        return error
    if not isinstance(error, CommandError) and _NO_MEMORY.search(getattr(error, "strerror", None) or str(error)):
        return error
    return failed_allocation(error.__cause__)


def one_line(error: Exception) -> str | None:
    """What to tell the user, or None if the error is a bug, which keeps its traceback."""
    if allocation := failed_allocation(error):
        cause = str(error) if isinstance(error, CommandError) else _cause(allocation)
        return f"Out of memory. Try a smaller --batch-size, --size or model, or fewer --workers. {cause}"
    return str(error) if isinstance(error, CommandError | OSError) else None


def _cause(error: BaseException) -> str:
    return textwrap.shorten(str(error), _LONGEST_CAUSE) or type(error).__name__
