"""The compiler's work that runs in threads. None of it calls CUDA's driver, so a graph capture is not disturbed.

A compile never outlives the call that asked for it, so the job's forks, timings and exit meet none. Only Triton's hash
of its own library runs beside the job.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from tuned_kernels.runtime import build, triton_internals
from tuned_kernels.runtime.build import Variant
from tuned_kernels.runtime.device import Device

_MOST_THREADS = 16  # the compiler's front end holds the GIL, so more would only wait
_LONGEST_HASH_S = 10


def compile_all(jobs: Sequence[tuple[Variant, Device]], stop: Callable[[], bool]) -> None:
    """Compile these in their order, and begin no more once `stop()`. An error is left for `build` to meet again."""
    if not jobs or stop():
        return
    make_launcher = triton_internals.launcher_class()
    _await_hash()

    def prepare(variant: Variant, device: Device) -> None:
        if not stop():
            compiled = build.compile_variant(variant, device)
            if make_launcher:  # Triton 3.6 runs a C compiler for each new signature, and caches the result
                make_launcher(compiled.src, compiled.metadata)

    threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
    with contextlib.suppress(RuntimeError), ThreadPoolExecutor(threads) as pool:  # there may be no thread to be had
        try:
            wait([pool.submit(prepare, *job) for job in jobs])
        finally:  # also when a signal's handler raises, or the exit would wait for every compile
            pool.shutdown(cancel_futures=True)


def begin_hash() -> None:
    """Have Triton hash its library of about 400 MB while the job builds its model. Even a cached kernel needs that."""
    with contextlib.suppress(RuntimeError):  # it has been started before, or there is no thread to be had
        _hashing().start()


@functools.cache
def _hashing() -> threading.Thread:
    # A child must not inherit a lock that the thread holds. Nor is it a daemon, which Python's exit could crash.
    os.register_at_fork(before=_await_hash)
    return threading.Thread(target=_hash, name="tuned-kernels-hash", daemon=False)


def _hash() -> None:
    with contextlib.suppress(Exception):  # the first compile tries again, and reports it
        triton_internals.hash_library()


def _await_hash() -> None:
    if _hashing().is_alive():
        _hashing().join(_LONGEST_HASH_S)
