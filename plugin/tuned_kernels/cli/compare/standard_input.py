"""Give both runs of a job the same standard input."""

import contextlib
import itertools
import os
import threading
from collections.abc import Iterator

_CHUNK_BYTES = 2**16


class StandardInput:
    """Keeps what it has read. It reads only as fast as a job does, since the input may never end."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self._reading = threading.Lock()

    @contextlib.contextmanager
    def from_the_start(self) -> Iterator[int]:
        """Yield a descriptor for one run. A terminal is handed on as it is, so a person answers each run."""
        if os.isatty(0):
            yield 0
            return
        reader, writer = os.pipe()
        threading.Thread(target=self._feed, args=(writer,), daemon=True).start()
        try:
            yield reader
        finally:
            os.close(reader)

    def _feed(self, writer: int) -> None:
        with contextlib.suppress(OSError), open(writer, "wb") as pipe:  # the run has ended, or there is no input
            for chunk in itertools.takewhile(bool, map(self._chunk, itertools.count())):
                pipe.write(chunk)
                pipe.flush()

    def _chunk(self, index: int) -> bytes:
        # The first run's thread may hold the lock for ever, so what has been read must not wait for it.
        if index == len(self._chunks):
            with self._reading:
                if index == len(self._chunks):
                    self._chunks.append(os.read(0, _CHUNK_BYTES))
        return self._chunks[index]
