"""The error for a setting that cannot be used, and how it ends a process."""

import contextlib
import reprlib
import sys
from collections.abc import Iterator

_LONGEST_MESSAGE = 800


class SettingsError(ValueError):
    """A setting, or a file of them, cannot be used. The message is one short line, whatever the input was."""

    def __init__(self, message: str) -> None:
        half = _LONGEST_MESSAGE // 2
        message = message if len(message) <= _LONGEST_MESSAGE else f"{message[:half]} ... {message[-half:]}"
        super().__init__(printable(" ".join(message.split())))


def shown(value: object) -> str:
    """Return a short `repr`, without visiting all of a value that is huge or deeply nested."""
    short = reprlib.Repr()
    short.maxlevel, short.maxstring = 2, 100
    try:
        return short.repr(value)
    except ValueError:  # Python refuses to write thousands of digits
        return "too long to show"


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


@contextlib.contextmanager
def exiting_on_error() -> Iterator[None]:
    """End the process with one message and status 2. Torch would bury an exception under advice about its autoload."""
    try:
        yield
    except SettingsError as error:
        print(f"tuned-kernels: {error}", file=sys.stderr)
        stop = SystemExit(str(error))  # a caller that catches it can still read the message
        stop.code = 2
        raise stop from None
