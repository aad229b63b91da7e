"""A thread that keeps a rank's file current, since a process that is killed runs no exit handler."""

import queue
import threading
import time
from collections.abc import Callable

_LEAST_PAUSE_S, _MOST_PAUSE_S = 1, 30
_PAUSE_PER_AGE = 0.01
_WRITES_PER_S = 16  # of all ranks together, which may share one file server


class Writer:
    """It calls `write(is_asked)` after each pause, and when asked. No step waits for it, or for the file system."""

    def __init__(self, write: Callable[[bool], None], world_size: Callable[[], int]) -> None:
        self._write, self._world_size = write, world_size
        self._requests: queue.SimpleQueue[tuple[threading.Event, bool]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="tuned-kernels-report", daemon=True)
        self._thread.start()

    def write_now(self, patience_s: float, is_last: bool) -> bool:
        """Say whether the write has ended in time."""
        done = threading.Event()
        self._requests.put((done, is_last))
        return done.wait(patience_s)

    def _run(self) -> None:
        began, is_last = time.monotonic(), False
        while not is_last:
            pause_s = min(max((time.monotonic() - began) * _PAUSE_PER_AGE, _LEAST_PAUSE_S), _MOST_PAUSE_S)
            try:
                done, is_last = self._requests.get(timeout=max(pause_s, self._world_size() / _WRITES_PER_S))
            except queue.Empty:
                self._write(False)
            else:
                self._write(True)
                done.set()
