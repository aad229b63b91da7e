"""`tuned-kernels doctor`: what is installed, which patches would apply, and whether the kernels are right."""

import platform
import sys
from dataclasses import replace
from importlib import metadata

import torch

from tuned_kernels.cli import patch_survey
from tuned_kernels.journal import summarize
from tuned_kernels.launchers import build
from tuned_kernels.launchers import device as devices
from tuned_kernels.launchers.keys import (
    BagBackwardKey,
    BagForwardKey,
    EmbeddingKey,
    Key,
    Norm,
    NormBackwardKey,
    NormForwardKey,
)
from tuned_kernels.tuning import families
from tuned_kernels.tuning.trials import make_trial

_PACKAGES = ("tuned-kernels", "torch", "triton", "transformers", "accelerate", "megatron-core", "fla-core")
_RMS = Norm("rms", 1024, "bfloat16", "bfloat16", "bfloat16")
_LAYER = Norm("layer", 768, "float32", "float32", "float32", "float32")


def _both_ways(name: str, norm: Norm) -> dict[str, Key]:
    return {
        f"{name} forward": NormForwardKey(norm),
        f"{name} backward": NormBackwardKey(norm, weight_grad=bool(norm.weight), bias_grad=bool(norm.bias)),
    }


_CHECKS: dict[str, Key] = {
    **_both_ways("RMSNorm", _RMS),
    **_both_ways("LayerNorm", _LAYER),
    **_both_ways("L2 norm", Norm("l2", 128, "bfloat16", "bfloat16")),
    **_both_ways("add + RMSNorm", replace(_RMS, fusion="add", other="bfloat16", total="bfloat16")),
    **_both_ways("add + LayerNorm", replace(_LAYER, fusion="add", other="float32", total="float32")),
    **_both_ways("RMSNorm, then gate", replace(_RMS, fusion="gate_after", other="bfloat16")),
    **_both_ways("gate, then RMSNorm", replace(_RMS, width=256, groups=4, fusion="gate_before", other="bfloat16")),
    "embedding backward": EmbeddingKey(1024, "int64", "bfloat16", "float32", table_vector=4, accumulate=True),
    "bags forward": BagForwardKey((16, 128), "float32", "mean", "int64"),
    "bags backward and update": BagBackwardKey((16, 128), "float32", "mean", "rowwise_adagrad"),
}


def run() -> None:
    """Exits with 1 if a kernel fails."""
    _show("python", platform.python_version())
    for name in _PACKAGES:
        _show(name, next((each.version for each in metadata.distributions(name=name)), "not installed"))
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
    families.compile_together((key, families.candidates(key, device)[0], device) for key in _CHECKS.values())
    verdicts = {name: _verdict(key, device) for name, key in _CHECKS.items()}
    for name, verdict in verdicts.items():
        _show(name, verdict)
    return set(verdicts.values()) == {"right"}


def _verdict(key: Key, device: devices.Device) -> str:
    try:
        launcher = families.make_launcher(key, families.candidates(key, device)[0], device)
        with torch.no_grad():
            return "right" if make_trial(key, device).is_right(launcher) else "WRONG"
    except Exception as error:
        return f"FAILED: {summarize(error)}"


def _show(name: str, value: str) -> None:
    print(f"{name:34}  {value}", flush=True)
