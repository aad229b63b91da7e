"""Lets a command see the plugin as a job would have it."""

import contextlib
from collections.abc import Iterator

from tuned_kernels import settings, startup


@contextlib.contextmanager
def plugin_on() -> Iterator[None]:
    """Apply the patches that the environment asks for, and leave the job's table and reports alone."""
    startup.disable()  # TUNED_KERNELS=1 has turned it on already
    startup.enable(table=settings.NO_FILE, report=settings.NO_FILE, strict=False)
    try:
        yield
    finally:
        startup.disable()
