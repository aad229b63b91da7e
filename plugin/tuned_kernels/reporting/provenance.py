"""Where a report comes from: the run, the process, the time, the versions and the settings."""

import functools
import os
import platform
import socket
import sys
import uuid
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any, TypedDict

import msgspec

from tuned_kernels.settings import Settings

# Each with the module that shows that a process uses it.
PACKAGES = {
    "tuned-kernels": "tuned_kernels",
    "torch": "torch",
    "triton": "triton",
    "transformers": "transformers",
    "accelerate": "accelerate",
    "peft": "peft",
    "trl": "trl",
    "diffusers": "diffusers",
    "megatron-core": "megatron.core",
    "fla-core": "fla",
    "liger-kernel": "liger_kernel",
    "unsloth": "unsloth",
}


class Process(TypedDict):
    host: str
    pid: int
    start: int | None  # in the system's clock ticks; it tells apart two processes that have had one pid


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def new_run() -> str:
    """Return a name that no other run has. It does not draw from `random`, which every job may have seeded alike."""
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:8]}"


def this_process() -> Process:
    return _process(os.getpid())


def is_running(process: Process) -> bool:
    """Say whether the process is known to be running. Of one on another host nothing is known."""
    return process["start"] is not None and process == _process(process["pid"])


def _process(pid: int) -> Process:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        start = None if fields[0] == b"Z" else int(fields[19])
    except OSError:
        start = None
    return {"host": socket.gethostname(), "pid": pid, "start": start}


@functools.cache
def version(package: str) -> str | None:
    return next((each.version for each in metadata.distributions(name=package)), None)


def versions() -> dict[str, str]:
    """Return the versions of Python and of the packages that this process has imported."""
    found = {"python": platform.python_version()}
    for package, name in PACKAGES.items():
        # A module knows its build, as in "2.11.0+cu128", and Triton is installed under several names.
        if (module := sys.modules.get(name)) and (known := vars(module).get("__version__") or version(package)):
            found[package] = f"{known}"
    return found


def settings_as_data(settings: Settings) -> dict[str, Any]:
    """Return the settings as JSON would give them back."""
    values = msgspec.structs.asdict(settings)
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}
