"""The static properties of a device. Nothing here changes with load or temperature."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from triton.backends.compiler import GPUTarget

from tuned_kernels.runtime import distributed_internals, triton_internals
from tuned_kernels.runtime.rows import row_starts

INTERPRETED = triton_internals.is_interpreted(row_starts)


@dataclass(frozen=True)
class Device:
    place: torch.device
    name: str
    multiprocessors: int
    shared_memory: int  # bytes that one multiprocessor has
    registers: int  # likewise
    target: Any  # Triton's GPUTarget; None in the interpreter

    @property
    def interpreted(self) -> bool:
        return self.target is None

    @property
    def nvidia(self) -> bool:
        return not self.interpreted and self.target.backend == "cuda"

    @property
    def warp_size(self) -> int:
        return 32 if self.interpreted else int(self.target.warp_size)

    @property
    def has_pdl(self) -> bool:
        """Whether it has programmatic dependent launch, which `dependent_launch` explains."""
        return self.nvidia and self.target.arch >= 90


def backend() -> str:
    """Name what runs the kernels in this process. Asking does not start CUDA, so the process may still fork."""
    if INTERPRETED:
        return "interpreter"
    return "cuda" if distributed_internals.has_gpu() else "torch"


def is_capturing() -> bool:
    """Say whether this thread's stream is being captured in a CUDA graph, where nothing may be timed."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def has_kernels(place: torch.device) -> bool:
    return place.type == "cuda" or (INTERPRETED and place.type == "cpu")


def current() -> Device | None:
    """Return the device on which this process would run kernels, if there is one. This starts CUDA."""
    if not (INTERPRETED or torch.cuda.is_available()):
        return None
    return describe(torch.device("cpu") if INTERPRETED else torch.device("cuda", torch.cuda.current_device()))


def current_name() -> str:
    """Name the current device, even an accelerator that runs only other libraries' Triton kernels."""
    if device := current():
        return device.name
    module = torch.get_device_module()
    return str(module.get_device_name() if hasattr(module, "get_device_name") else module.__name__)


@functools.cache
def describe(place: torch.device) -> Device:
    if INTERPRETED:
        return Device(place, "interpreter", multiprocessors=2, shared_memory=2**30, registers=2**16, target=None)
    properties = torch.cuda.get_device_properties(place)
    shared_memory = getattr(properties, "shared_memory_per_multiprocessor", 2**16)
    registers = getattr(properties, "regs_per_multiprocessor", 2**16)
    # Not asked of Triton's driver: that needs a C compiler, whose absence must show as a kernel that fails to build.
    if torch.version.hip:
        target = GPUTarget("hip", properties.gcnArchName.partition(":")[0], properties.warp_size)
    else:
        target = GPUTarget("cuda", 10 * properties.major + properties.minor, 32)
    return Device(place, properties.name, properties.multi_processor_count, shared_memory, registers, target)
