"""Errors that end the command with one line and no traceback."""


class CommandError(Exception):
    """Its message names the cause."""


def printable(text: object) -> str:
    """Text that a terminal or a figure shows as it is: a file's name may hold control characters."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in str(text))
