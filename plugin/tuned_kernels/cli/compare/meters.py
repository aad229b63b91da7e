"""Time steps and watch memory. Nothing waits for the GPU until the steps are over, so the host still runs ahead."""

import itertools
import resource
import time

import torch


class HostMeter:
    """The peak is that of the process's resident memory since its start."""

    device_name: str | None = None

    def __init__(self) -> None:
        self._marks: list[float] = []

    def mark(self) -> None:
        """Call this at the end of the warm-up, and of each step after it."""
        self._marks.append(time.perf_counter())

    def step_ms(self) -> list[float]:
        return [1000 * (end - start) for start, end in itertools.pairwise(self._marks)]

    def peak_bytes(self) -> int:
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class GpuMeter:
    """A mark is an event in the stream, so a step lasts until the GPU has done its work, and includes its idle time."""

    def __init__(self, device: torch.device) -> None:
        self.device_name: str | None = torch.cuda.get_device_name(device)
        self._device = device
        self._marks: list[torch.cuda.Event] = []
        self._peak = 0

    def mark(self) -> None:
        if self._marks:
            # At every step, since the job may reset the peak too. `max_memory_allocated` would sort all the statistics.
            statistics = torch.cuda.memory_stats_as_nested_dict(self._device)
            self._peak = max(self._peak, statistics["allocated_bytes"]["all"]["peak"])
        else:
            torch.cuda.reset_peak_memory_stats(self._device)  # which leaves out the scratch memory of tuning
        self._marks.append(torch.cuda.Event(enable_timing=True))
        self._marks[-1].record(torch.cuda.current_stream(self._device))

    def step_ms(self) -> list[float]:
        for event in self._marks:
            event.synchronize()
        return [start.elapsed_time(end) for start, end in itertools.pairwise(self._marks)]

    def peak_bytes(self) -> int:
        return self._peak
