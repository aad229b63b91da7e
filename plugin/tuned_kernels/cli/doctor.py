"""`tuned-kernels doctor` shows what is installed, which patches would apply, and whether the kernels are right."""

import platform
import sys

import torch

from tuned_kernels import ops  # noqa: F401  (it registers the families)
from tuned_kernels.cli import patch_survey
from tuned_kernels.reporting import provenance
from tuned_kernels.reporting.journal import summarize
from tuned_kernels.runtime import build
from tuned_kernels.runtime import device as devices
from tuned_kernels.tuning import families
from tuned_kernels.tuning.families import Key


def run() -> None:
    """Exit with 1 if a kernel fails."""
    _show("python", platform.python_version())
    for name in provenance.PACKAGES:
        _show(name, provenance.version(name) or "not installed")
    device = devices.current()
    if device is None:
        _show("device", "no GPU, so PyTorch runs every layer; TRITON_INTERPRET=1 runs the kernels on the CPU")
    else:
        _show("device", device.name)
        _show("launch", build.launch_route(device))
    print()
    for name, outlook in patch_survey.outlooks():
        _show(name, outlook)
    sys.exit(0 if device is None or _check_kernels(device) else 1)


def _check_kernels(device: devices.Device) -> bool:
    print()
    examples = {
        name: key for family in families.registered() for each in family.tunables for name, key in each.examples.items()
    }
    families.compile_together((key, families.candidates(key, device)[0], device) for key in examples.values())
    verdicts = {name: _verdict(key, device) for name, key in examples.items()}
    for name, verdict in verdicts.items():
        _show(name, verdict)
    return set(verdicts.values()) == {"right"}


def _verdict(key: Key, device: devices.Device) -> str:
    try:
        launcher = families.make_launcher(key, families.candidates(key, device)[0], device)
        with torch.no_grad():
            return "right" if families.make_trial(key, device)[1](launcher.run) else "WRONG"
    except Exception as error:
        return f"FAILED: {summarize(error)}"


def _show(name: str, value: str) -> None:
    print(f"{name:34}  {value}", flush=True)
