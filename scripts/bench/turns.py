"""Time whole steps. The variants take turns in one process, since the host's speed drifts."""

import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

Forwards = dict[type, Callable[..., Any]]


def use(forwards: Forwards) -> None:
    """Switch between patched and stock layers without disturbing the freeze."""
    for layer, forward in forwards.items():
        layer.forward = forward


def take(runs: dict[str, tuple[Forwards, Callable[[], Any]]], seconds: float) -> dict[str, Any]:
    """Median milliseconds and peak bytes of each run. The order is shuffled in each round."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    peaks = {}
    order, deadline = random.Random(0), float("inf")
    while time.perf_counter() < deadline or len(next(iter(times.values()))) < 7:
        for name in order.sample(list(runs), len(runs)):
            use(runs[name][0])
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            began = time.perf_counter()
            runs[name][1]()
            torch.cuda.synchronize()
            times[name].append(time.perf_counter() - began)
            peaks[name] = torch.cuda.max_memory_allocated()
        deadline = min(deadline, time.perf_counter() + seconds)
    ms = {name: statistics.median(each[1:]) * 1000 for name, each in times.items()}
    return {"ms": ms, "peak_bytes": peaks, "rounds": len(next(iter(times.values()))) - 1}
