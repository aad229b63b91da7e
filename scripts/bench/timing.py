"""How the benchmarks time the GPU, and what they write."""

import json
import statistics
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from tuned_kernels.runtime.torch_internals import hold_gpu

Call = Callable[[], Any]

_ROTATED_BYTES = 250e6  # several L2 caches
_PACKAGES = ("torch", "triton", "transformers", "liger-kernel", "fla-core", "nvidia-cudnn-frontend", "megatron-core")


def sets_for(moved_bytes: float) -> int:
    """How many sets of inputs take turns, so that no call finds its own in the cache."""
    return min(max(int(_ROTATED_BYTES / moved_bytes) + 1, 2), 24)


def gpu_us(calls: Sequence[Call], rounds: int = 5) -> float:
    """The median microseconds of GPU time for one call, with the host's time left out.

    A spin kernel holds the GPU until all calls are queued; a round in which it ended too soon is repeated with a
    longer one. Each call's result lives until its next turn, so that the outputs rotate as the inputs do.
    """
    turns = [index % len(calls) for index in range(max(len(calls), 12))]
    results = [call() for call in calls]
    samples: list[float] = []
    hold = 4_000_000
    while len(samples) < rounds:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        hold_gpu(hold)
        start.record()
        for turn in turns:
            results[turn] = None
            results[turn] = calls[turn]()
        end.record()
        queued_in_time = not start.query()
        end.synchronize()
        if queued_in_time or hold > 100_000_000:  # a call that waits for the GPU can never be queued in time
            samples.append(start.elapsed_time(end) * 1000 / len(turns))
        else:
            hold *= 3
    return statistics.median(samples)


def copy_us(moved_bytes: int) -> float:
    """A device copy that reads and writes this many bytes in all: the limit for a kernel that must move them."""
    sources = [
        torch.randint(255, (moved_bytes // 2,), dtype=torch.uint8, device="cuda") for _ in range(sets_for(moved_bytes))
    ]
    return gpu_us([source.clone for source in sources])


def check(name: str, result: torch.Tensor, exact: torch.Tensor, tolerance: float) -> None:
    error = ((result.double() - exact).norm() / exact.norm()).item()
    if not error <= tolerance:
        raise ArithmeticError(f"{name} is {error:.1e} from float64")


class Results:
    """Rows of figures, rewritten to a JSON file as each arrives."""

    def __init__(self, path: Path) -> None:
        if not torch.cuda.is_available():
            sys.exit("the benchmarks need a GPU")
        installed = {each.name.replace("_", "-"): each.version for each in metadata.distributions()}
        versions = {name: installed[name] for name in _PACKAGES if name in installed}
        self._path = path
        self._header = {"device": torch.cuda.get_device_name(), "versions": versions}
        self._rows: list[str] = []
        print(self._header)

    def add(self, **row: Any) -> None:
        self._rows.append(json.dumps(json.loads(json.dumps(row), parse_float=lambda text: float(f"{float(text):.5g}"))))
        print(self._rows[-1], flush=True)
        self._path.write_text(f'{json.dumps(self._header)[:-1]}, "rows": [\n' + ",\n".join(self._rows) + "\n]}\n")
