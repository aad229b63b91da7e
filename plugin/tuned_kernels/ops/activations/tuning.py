"""What tuning knows of the gated activations: their candidates, their examples, their trials and their records."""

from typing import Any

import torch

from tuned_kernels.ops.activations import reference
from tuned_kernels.ops.activations.formula import OP
from tuned_kernels.ops.activations.keys import Gating, GatingBackwardKey, GatingConfig, GatingForwardKey
from tuned_kernels.ops.activations.launch import GatingBackward, GatingForward, vectors_for_one
from tuned_kernels.ops.activations.op import gated_activation
from tuned_kernels.runtime.device import Device
from tuned_kernels.runtime.layout import itemsize
from tuned_kernels.tuning.families import Family, Tunable
from tuned_kernels.tuning.trials import CHECKED_ELEMENTS, INPUT_BYTES, Random, Trial

_SHAPES = ((4, 1), (2, 1), (8, 2))  # warps, and whole vectors for each thread
_EXAMPLES = {
    "SwiGLU": Gating("silu", 3072, "bfloat16", "bfloat16", "bfloat16"),
    "GeGLU, packed with a bias": Gating("gelu_tanh", 1024, "float16", "float16", "float16", "gate_first", "float16"),
    "SwiGLU, packed and weighted": Gating(
        "silu", 768, "bfloat16", "bfloat16", "bfloat16", "gate_first", None, "float32"
    ),
}


def _candidates(key: GatingForwardKey | GatingBackwardKey, device: Device) -> list[GatingConfig]:
    if device.interpreted:  # where a program costs the same at any size
        return [GatingConfig(4, 2048), GatingConfig(4, 512)]
    vectors = vectors_for_one(key.gating)
    return [GatingConfig(warps, warps * device.warp_size * vectors * loads) for warps, loads in _SHAPES]


def _trial(key: GatingForwardKey | GatingBackwardKey, device: Device, tokens: int | None) -> Trial:
    gating, random = key.gating, Random(device)
    rows = tokens or (4 if device.interpreted else INPUT_BYTES // (2 * gating.width * itemsize(gating.gate)) + 1)

    def arguments(count: int) -> list[Any]:
        gate = random.normal(gating.gate, count, gating.input_width)
        up = random.normal(None if gating.packed else gating.up, count, gating.width)
        bias, weights = random.normal(gating.bias, gating.input_width), random.normal(gating.weights, count, 1)
        upstream = [random.normal(gating.y, count, gating.width)] if isinstance(key, GatingBackwardKey) else []
        return [gate, up, bias, weights, *upstream]

    checked = arguments(min(rows, CHECKED_ELEMENTS // gating.width + 1))
    return Trial([arguments(rows), arguments(rows)], lambda: checked)


def _rehearse(width: int, weights: torch.dtype, activations: torch.dtype, place: torch.device) -> None:
    """SwiGLU, in an MLP whose inner width this is. Both inputs come from a matmul."""
    gate = torch.zeros(1, width, device=place, dtype=activations, requires_grad=True)
    gated_activation(gate, torch.zeros_like(gate))


FAMILY = Family(
    name="activations",
    ops=(OP,),
    tunables=(
        Tunable(
            key=GatingForwardKey,
            config=GatingConfig,
            examples={f"{name} forward": GatingForwardKey(gating) for name, gating in _EXAMPLES.items()},
            candidates=_candidates,
            variants=GatingForward.variants,
            launcher=GatingForward,
            reference=reference.forward,
            trial=_trial,
        ),
        Tunable(
            key=GatingBackwardKey,
            config=GatingConfig,
            examples={f"{name} backward": GatingBackwardKey(gating) for name, gating in _EXAMPLES.items()},
            candidates=_candidates,
            variants=GatingBackward.variants,
            launcher=GatingBackward,
            reference=reference.backward,
            trial=_trial,
        ),
    ),
    rehearse=_rehearse,
)
