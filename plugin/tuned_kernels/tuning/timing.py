"""Choose among candidates on a clock that is noisy and drifts."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

from tuned_kernels.runtime import torch_internals
from tuned_kernels.runtime.device import Device

_ROUNDS = 7
_MARGIN = 0.01  # by which a candidate must beat the default
_RUNS = 4
_HOLD_CYCLES = 2_000_000  # about a millisecond, in which the host queues the runs


def measure(run: Callable[[], None], device: Device) -> float:
    """Return the seconds that the device spends on one run."""
    if device.interpreted:
        began = time.perf_counter()
        run()
        return time.perf_counter() - began
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch_internals.hold_gpu(_HOLD_CYCLES)
    run()  # fills the cache with writes that the next run must flush, as in a step
    start.record()
    for _ in range(_RUNS):
        run()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000 / _RUNS


def fastest(runs: Sequence[Callable[[], None]], device: Device) -> int:
    """Return the index of the fastest run, or 0 unless another is clearly faster than the first.

    Each round times every run, and a time counts as a share of its round's: a card that slows as it warms
    then slows all alike. Within a round it still favours the early runs, so rounds go there and back, and the
    two directions weigh the same.
    """
    shares: list[list[float]] = [[] for _ in runs]
    for turn in range(1 if device.interpreted else _ROUNDS):
        order = range(len(runs))
        times = {index: measure(runs[index], device) for index in (reversed(order) if turn % 2 else order)}
        typical = statistics.median(times.values())
        for index, seconds in times.items():
            shares[index].append(seconds / typical)
    scores = [statistics.fmean(statistics.median(way) for way in (each[::2], each[1::2]) if way) for each in shares]
    best = scores.index(min(scores))
    return best if scores[best] < scores[0] * (1 - _MARGIN) else 0
