"""Time whole steps. The variants take turns in one process, since the host's speed drifts."""

import fnmatch
import gc
import math
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from tuned_kernels import session
from tuned_kernels.patching.places import INHERITED

Swaps = list[tuple[Any, str, Any]]  # what a variant has in each attribute of a class, module or closure cell

_FEWEST_ROUNDS = 5


def patched(*exclude: str) -> Swaps:
    """The plugin's patches as they are now, less those that match a glob. With "*" that is the stock code."""
    return [
        (owner, name, stock if any(fnmatch.fnmatch(patch.name, glob) for glob in exclude) else patch.replacement)
        for patch in session.patches.applied()
        for owner, name, stock in patch.changed
    ]


def use(swaps: Swaps) -> None:
    """Switch between patched and stock code without disturbing the freeze."""
    for owner, name, value in swaps:
        if value is not INHERITED:
            setattr(owner, name, value)
        elif name in vars(owner):
            delattr(owner, name)


def take(runs: dict[str, tuple[Swaps, Callable[[], Any]]], seconds: float) -> dict[str, Any]:
    """Milliseconds and peak bytes of each run, in rounds of a shuffled order.

    A time counts against the first run's in its round, which takes the drift out, and `error` is the standard error
    of that ratio. After a few rounds, a run that is clearly apart from the first drops out. The close ones go on for
    `seconds`. `results` has what each returned, if that is a scalar. The code is left as the first run has it.
    """
    times: dict[str, list[float]] = {name: [] for name in runs}
    first, *others = runs
    peaks, results = {}, {}
    gc.freeze()  # or a full collection, over all that torch.compile has made, would stall some variant's turn
    order, deadline = random.Random(0), float("inf")
    while len(times[first]) < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        for name in order.sample([first, *others], 1 + len(others)):
            use(runs[name][0])
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            began = time.perf_counter()
            results[name] = runs[name][1]()
            torch.cuda.synchronize()
            times[name].append(time.perf_counter() - began)
            peaks[name] = torch.cuda.max_memory_allocated()
        if len(times[first]) >= _FEWEST_ROUNDS:
            deadline = min(deadline, time.perf_counter() + seconds)
            close = [name for name in others if not _is_settled(*_log_ratio(times[name], times[first]))]
            others = close or others
    gc.unfreeze()
    use(runs[first][0])
    ratios = {name: _log_ratio(each, times[first]) for name, each in times.items()}
    typical_ms = statistics.median(times[first][1:]) * 1000
    return {
        "ms": {name: typical_ms * math.exp(ratio) for name, (ratio, _) in ratios.items()},
        "error": {name: error for name, (_, error) in ratios.items() if name != first},
        "peak_bytes": peaks,
        "results": {name: float(each) for name, each in results.items() if each is not None},
        "rounds": {name: len(each) - 1 for name, each in times.items()},
    }


def _log_ratio(times: list[float], base: list[float]) -> tuple[float, float]:
    """Its mean and standard error, less the first round, which warms up. The outer fifths are clipped."""
    logs = sorted(math.log(each / other) for each, other in zip(times[1:], base[1:], strict=False))
    outer = len(logs) // 5
    clipped = [min(max(each, logs[outer]), logs[-1 - outer]) for each in logs]
    return statistics.fmean(clipped), statistics.stdev(clipped) * math.sqrt(len(logs)) / (len(logs) - 2 * outer)


def _is_settled(log_ratio: float, error: float) -> bool:
    return error < 0.025 and abs(log_ratio) > 0.04 + 5 * error
