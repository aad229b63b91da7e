"""What tuning knows of the norms: their examples, their trials and their records."""

import dataclasses
import itertools
from typing import Any

import msgspec
import torch
from torch import Tensor

from tuned_kernels.ops.norms import candidates, reference
from tuned_kernels.ops.norms.formula import OPS
from tuned_kernels.ops.norms.keys import Norm, NormBackwardKey, NormConfig, NormForwardKey
from tuned_kernels.ops.norms.launch import NormBackward, NormForward
from tuned_kernels.runtime.device import Device
from tuned_kernels.runtime.layout import itemsize
from tuned_kernels.tuning.families import Family, Key, Tunable
from tuned_kernels.tuning.trials import CHECKED_ELEMENTS, INPUT_BYTES, Random, Trial

_EPS = 1e-5
_RMS = Norm("rms", 1024, "bfloat16", "bfloat16", "bfloat16")
_LAYER = Norm("layer", 768, "float32", "float32", "float32", "float32")
_EXAMPLES = {
    "RMSNorm": _RMS,
    "LayerNorm": _LAYER,
    "L2 norm": Norm("l2", 128, "bfloat16", "bfloat16"),
    "add + RMSNorm": dataclasses.replace(_RMS, fusion="add", other="bfloat16", total="bfloat16"),
    "add + LayerNorm": dataclasses.replace(_LAYER, fusion="add", other="float32", total="float32"),
    "RMSNorm, then gate": dataclasses.replace(_RMS, fusion="gate_after", other="bfloat16"),
    "gate, then RMSNorm": dataclasses.replace(_RMS, width=256, groups=4, fusion="gate_before", other="bfloat16"),
}


def _trial(key: NormForwardKey | NormBackwardKey, device: Device, tokens: int | None) -> Trial:
    """A large batch and a small one: deep pipelines start best, and shallow ones keep up best."""
    norm, random = key.norm, Random(device)
    width = norm.groups * norm.width
    rows = tokens or (8 if device.interpreted else min(max(2 * INPUT_BYTES // (width * itemsize(norm.x)), 1), 2**21))
    weight, bias = random.normal(norm.weight, width), random.normal(norm.bias, width)
    arguments: tuple[Any, ...]
    if isinstance(key, NormForwardKey):
        arguments = (random.normal(norm.x, rows, width), weight, bias, random.normal(norm.other, rows, width), _EPS)
    else:
        dtypes = (norm.total or norm.x, norm.total or norm.other, norm.y)
        x, other, grad_y = (random.normal(dtype, rows, width) for dtype in dtypes)
        arguments = (x, weight, other, grad_y, reference.moments(norm, x, _EPS), _EPS)

    def part(first: int, count: int) -> list[Any]:
        return [each[first:][:count] if isinstance(each, Tensor) and each.ndim > 1 else each for each in arguments]

    quarter = rows // 32 * 8  # so that it starts aligned
    timed = [part(0, rows), part(quarter, quarter)] if quarter else [part(0, rows)]
    return Trial(timed, lambda: part(0, CHECKED_ELEMENTS // width + 1), norm.width**-0.5 if norm.kind == "l2" else 1.0)


def _rehearse(width: int, weights: torch.dtype, activations: torch.dtype, place: torch.device) -> None:
    """A norm's input comes from the residual stream or from a matmul, whose dtypes differ under autocast."""
    for layer, dtype in itertools.product((torch.nn.RMSNorm, torch.nn.LayerNorm), (weights, activations)):
        layer(width, device=place, dtype=weights)(torch.zeros(1, width, device=place, dtype=dtype, requires_grad=True))


def _with_frozen_weights(key: Key) -> list[Key]:
    return (
        [msgspec.structs.replace(key, weight_grad=False, bias_grad=False)] if isinstance(key, NormBackwardKey) else []
    )


FAMILY = Family(
    name="norms",
    ops=OPS,
    tunables=(
        Tunable(
            key=NormForwardKey,
            config=NormConfig,
            examples={f"{name} forward": NormForwardKey(norm) for name, norm in _EXAMPLES.items()},
            candidates=candidates.forward_configs,
            variants=NormForward.variants,
            launcher=NormForward,
            reference=reference.forward,
            trial=_trial,
        ),
        Tunable(
            key=NormBackwardKey,
            config=NormConfig,
            examples={
                f"{name} backward": NormBackwardKey(norm, bool(norm.weight), bool(norm.bias))
                for name, norm in _EXAMPLES.items()
            },
            candidates=candidates.backward_configs,
            variants=NormBackward.variants,
            launcher=NormBackward,
            reference=reference.backward,
            trial=_trial,
        ),
    ),
    rehearse=_rehearse,
    with_frozen_weights=_with_frozen_weights,
)
