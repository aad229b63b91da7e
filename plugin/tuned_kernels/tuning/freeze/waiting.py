"""Waits that have a limit, and that a signal ends."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from tuned_kernels.tuning.signals import Signals, in_main_thread

_POLL_S = 0.1
_GRACE_S = 2  # for a request that is under way when a signal comes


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
            wait([future], _POLL_S if in_main_thread() else timeout_s)  # handlers run only in the main thread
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
