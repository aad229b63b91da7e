"""Time whole steps. The variants take turns in one process, since the host's speed drifts."""

import operator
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
    """Median milliseconds and peak bytes of each run, in rounds of a shuffled order.

    A time counts as a share of its round's, which takes the drift out.
    """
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
    rounds = [statistics.geometric_mean(each) for each in zip(*times.values(), strict=True)][1:]
    shares = {name: statistics.median(map(operator.truediv, each[1:], rounds)) for name, each in times.items()}
    ms = {name: share * statistics.median(rounds) * 1000 for name, share in shares.items()}
    return {"ms": ms, "peak_bytes": peaks, "rounds": len(rounds)}
