"""Waits that have a limit, and that a signal ends."""

import ctypes
import functools
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

# A terminal or a scheduler sends these to ask a job to save its work and end.
_STOPPING = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_POLL_S = 0.1
_GRACE_S = 2  # for a request that is under way when a signal comes


class Signals:
    """Inside this context the script's handlers run as ever, and `arrived` says that the job has been asked to stop.

    The freeze survives most errors. What a handler raises is not one of those, so it is raised again on the way out.
    """

    def __init__(self) -> None:
        self.arrived = False
        self._raised: BaseException | None = None
        self._wrappers: dict[int, functools.partial[None]] = {}

    def __enter__(self) -> "Signals":
        for number in signal.valid_signals() if _in_main_thread() else ():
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
        if self._raised is not None and self._raised is not error:
            raise self._raised

    def _handle(self, handler: Callable[..., Any], number: int, frame: Any) -> None:
        self.arrived |= any(number == getattr(signal, name) for name in _STOPPING)
        try:
            handler(number, frame)
        except BaseException as error:
            self.arrived, self._raised = True, error
            raise


def _set_handler(number: int, handler: Callable[..., Any]) -> None:
    """Change only Python's handler. `signal.signal` would drop one that C code has chained, like faulthandler's."""
    sigaction, installed = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(512)  # room for a struct sigaction
    sigaction(number, None, installed)
    signal.signal(number, handler)
    sigaction(number, installed, None)


def within(
    timeout_s: float,
    request: Callable[[], Any],
    signals: Signals | None = None,
    wake: Callable[[], Any] = lambda: None,
) -> Any:
    """Make a request of a store, and raise TimeoutError if it takes too long: a lost store blocks for half an hour.

    After a signal, `wake` must make a waiting request return. A thread that comes back from torch's C++ while Python
    shuts down aborts the process, so none is left waiting.
    """
    deadline, future = time.monotonic() + timeout_s, _start(request)
    try:
        while not (future.done() or (signals and signals.arrived)) and time.monotonic() < deadline:
            wait([future], _POLL_S if _in_main_thread() else timeout_s)  # handlers run only in the main thread
    finally:
        if not future.done() and time.monotonic() < deadline:
            wait([future, _start(wake)], _GRACE_S)
    return future.result(0)


def _start(function: Callable[[], Any]) -> Future[Any]:
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="tuned-kernels-store", daemon=True).start()
    return future


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
