"""Errors that end the command with one line and no traceback."""

import contextlib
import textwrap
from collections.abc import Iterator

_LONGEST_CAUSE = 600


class CommandError(Exception):
    """Its message names the cause."""


def printable(text: object) -> str:
    """Text that a terminal or a figure shows as it is: a file's name may hold control characters."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in str(text))


@contextlib.contextmanager
def explained(problem: str) -> Iterator[None]:
    """Report whatever a library raises about the user's model or file as the cause of `problem`."""
    try:
        yield
    except CommandError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        raise CommandError(f"{problem}: {textwrap.shorten(cause, _LONGEST_CAUSE)}") from error
