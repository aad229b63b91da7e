"""The private names of torch that a job's ranks need. `tests/tuning/test_job_safety.py` fails when one moves."""

import contextlib
import os

import torch
import torch.distributed as dist

from tuned_kernels.runtime import torch_internals

_GPU_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's and WSL's


def has_gpu() -> bool:
    """Answer without starting CUDA's driver, after which a forked child could not use it.

    `torch.cuda.is_available` starts it. So does `device_count` where the vendor's management library cannot answer,
    as for a MIG slice.
    """
    if torch.cuda.is_initialized() or not torch.backends.cuda.is_built():
        return bool(torch.cuda.is_initialized())
    count = torch.cuda._device_count_amdsmi() if torch.version.hip else torch.cuda._device_count_nvml()
    return count > 0 if count >= 0 else any(map(os.path.exists, _GPU_DRIVER_FILES))


def least_timeout_s() -> float:
    """Return the shortest timeout that any of this rank's groups has now, or the store's if no backend states one."""
    timeouts = []
    for group in list(dist.distributed_c10d._world.pg_map):
        for device in group._device_types:
            with contextlib.suppress(AttributeError, RuntimeError):  # a backend need not have options
                timeouts.append(group._get_backend(device).options._timeout)
    return float(min(timeouts, default=torch_internals.default_store().timeout).total_seconds())
