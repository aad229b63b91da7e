"""Keep a script's signal handlers working inside code that survives errors."""

import ctypes
import functools
import signal
import threading
from collections.abc import Callable
from typing import Any

# A terminal or a scheduler sends these to ask a job to save its work and end.
_STOPPING = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


class Signals:
    """Inside this context the script's handlers run as ever, and `arrived` says that the job has been asked to stop.

    A freeze and a kernel's build survive most errors. What a handler raises is not one of those, so it is raised again
    on the way out.
    """

    def __init__(self) -> None:
        self.arrived = False
        self.raised: BaseException | None = None
        self._wrappers: dict[int, functools.partial[None]] = {}

    def __enter__(self) -> "Signals":
        for number in signal.valid_signals() if in_main_thread() else ():
            handler = signal.getsignal(number)
            if callable(handler) and handler is not signal.default_int_handler:  # nothing catches a KeyboardInterrupt
                self._wrappers[number] = functools.partial(self._handle, handler)
                _set_handler(number, self._wrappers[number])
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for number, wrapper in self._wrappers.items():
            (handler,) = wrapper.args
            if signal.getsignal(number) is wrapper:  # a handler may have set another
                _set_handler(number, handler)
        if self.raised is not None and self.raised is not error:
            raise self.raised

    def _handle(self, handler: Callable[..., Any], number: int, frame: Any) -> None:
        self.arrived |= any(number == getattr(signal, name) for name in _STOPPING)
        try:
            handler(number, frame)
        except BaseException as error:
            self.arrived, self.raised = True, error
            raise


def _set_handler(number: int, handler: Callable[..., Any]) -> None:
    """Change only Python's handler. `signal.signal` would drop one that C code has chained, like faulthandler's."""
    sigaction, installed = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(512)  # room for a struct sigaction
    sigaction(number, None, installed)
    signal.signal(number, handler)
    sigaction(number, installed, None)


def in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
