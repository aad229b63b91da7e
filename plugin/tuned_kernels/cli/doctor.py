"""`tuned-kernels doctor`: what is installed, how kernels are launched, and whether they give the right results."""

import platform
import sys
from importlib import metadata

import torch

from tuned_kernels.journal import summarize
from tuned_kernels.launchers import build
from tuned_kernels.launchers import device as devices
from tuned_kernels.launchers.keys import EmbeddingKey, Key, Norm, NormBackwardKey, NormForwardKey
from tuned_kernels.tuning import families
from tuned_kernels.tuning.trials import make_trial

_PACKAGES = ("tuned-kernels", "torch", "triton", "transformers", "accelerate", "megatron-core")
_RMS = Norm("rms", 1024, "bfloat16", "bfloat16", "bfloat16")
_LAYER = Norm("layer", 768, "float32", "float32", "float32", "float32")
_CHECKS: dict[str, Key] = {
    "RMSNorm forward": NormForwardKey(_RMS),
    "RMSNorm backward": NormBackwardKey(_RMS, weight_grad=True, bias_grad=False),
    "LayerNorm forward": NormForwardKey(_LAYER),
    "LayerNorm backward": NormBackwardKey(_LAYER, weight_grad=True, bias_grad=True),
    "embedding backward": EmbeddingKey(1024, "int64", "bfloat16", "float32", table_vector=4, accumulate=True),
}


def run() -> None:
    """Exits with 1 if a kernel fails."""
    _show("python", platform.python_version())
    for name in _PACKAGES:
        _show(name, next((each.version for each in metadata.distributions(name=name)), "not installed"))
    device = devices.current()
    if device is None:
        _show("device", "no GPU, so PyTorch runs every layer; TRITON_INTERPRET=1 runs the kernels on the CPU")
        return
    _show("device", device.name)
    verdicts = {name: _verdict(key, device) for name, key in _CHECKS.items()}
    for name, verdict in verdicts.items():
        _show(name, verdict)
    _show("launch", build.launch_route(device))
    sys.exit(set(verdicts.values()) != {"right"})


def _verdict(key: Key, device: devices.Device) -> str:
    try:
        launcher = families.make_launcher(key, families.candidates(key, device)[0], device)
        with torch.no_grad():
            return "right" if make_trial(key, device).is_right(launcher) else "WRONG"
    except Exception as error:
        return f"FAILED: {summarize(error)}"


def _show(name: str, value: str) -> None:
    print(f"{name:20}{value}")
