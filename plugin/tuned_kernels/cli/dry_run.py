"""The plugin as a job would have it, in a command that is not the job."""

import contextlib
from collections.abc import Iterator

from tuned_kernels import settings, startup


@contextlib.contextmanager
def plugin_on() -> Iterator[None]:
    """With the environment's patches, but away from the job's table and reports."""
    startup.disable()  # TUNED_KERNELS=1 has turned it on already
    startup.enable(table=settings.NO_FILE, report=settings.NO_FILE, strict=False)
    try:
        yield
    finally:
        startup.disable()
