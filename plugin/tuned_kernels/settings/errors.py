"""The error for a setting that cannot be used, and how it ends a process."""

import contextlib
from collections.abc import Iterator


class SettingsError(ValueError):
    """A setting, or a file of them, cannot be used."""


@contextlib.contextmanager
def exiting_on_error() -> Iterator[None]:
    """End the process with one message. Torch would bury an exception under advice to switch its autoload off."""
    try:
        yield
    except SettingsError as error:
        raise SystemExit(f"tuned-kernels: {error}") from None
