"""What tuning knows of rotary: its candidates, its examples, its trials and its records."""

import dataclasses
from typing import Any

import torch

from tuned_kernels.ops.rope import call, launch, layouts, reference
from tuned_kernels.ops.rope.formula import OP, Formula
from tuned_kernels.ops.rope.keys import RotaryBackwardKey, RotaryConfig, RotaryForwardKey, Rotation
from tuned_kernels.ops.rope.launch import RotaryKey
from tuned_kernels.runtime.device import Device
from tuned_kernels.runtime.layout import VECTOR_BYTES, itemsize
from tuned_kernels.tuning.families import Family, Tunable
from tuned_kernels.tuning.trials import CHECKED_ELEMENTS, INPUT_BYTES, Random, Trial

_SHAPES = ((4, 2), (4, 1), (2, 1))  # warps, and pairs of whole vectors for each thread
_HEADS = (12, 4)  # of q and of k in a trial; the kernel's speed hardly depends on them
_WIDEST_HEAD = 512
_WHOLE = Rotation(128, 128, "bfloat16", "bfloat16", "bfloat16", "bfloat16", "bfloat16")
_EXAMPLES = {
    "rotary": _WHOLE,
    "rotary, interleaved and partial": dataclasses.replace(
        _WHOLE, turned=64, table="float32", source="interleaved", target="interleaved", angles="first_half"
    ),
}


def _candidates(key: RotaryKey, device: Device) -> list[RotaryConfig]:
    if device.interpreted:  # where a program costs the same at any size
        return [RotaryConfig(4, 2048), RotaryConfig(4, 512)]
    unit_bytes = 2 * launch.pairs_in_unit(key.rotation) * max(map(itemsize, launch.dtypes(key)))
    units = min(2 * VECTOR_BYTES // unit_bytes, 4)  # so that a thread has as many bytes in flight with small units
    return [RotaryConfig(warps, warps * device.warp_size * units * loads) for warps, loads in _SHAPES]


def _trial(key: RotaryKey, device: Device, tokens: int | None) -> Trial:
    """Attention's usual views: heads before tokens in the shape, and after them in memory."""
    rotation, random, dtypes = key.rotation, Random(device), launch.dtypes(key)
    in_token = sum(_HEADS) * rotation.width
    tokens = tokens or (4 if device.interpreted else min(INPUT_BYTES // (in_token * itemsize(dtypes[0])) + 1, 2**20))

    def arguments(count: int) -> list[Any]:
        q, k = (
            random.normal(dtype, 1, count, heads, rotation.width).transpose(1, 2)
            for dtype, heads in zip(dtypes[:2], _HEADS, strict=True)
        )
        cos, sin = (random.normal(rotation.table, count, rotation.table_width) for _ in range(2))
        return [q, k, cos, sin, layouts.of_call(Formula(), rotation, layouts.geometry(q, k, cos, sin))]

    checked = arguments(min(tokens, CHECKED_ELEMENTS // in_token + 1))
    return Trial([arguments(tokens), arguments(tokens)], lambda: checked)


def _rehearse(width: int, weights: torch.dtype, activations: torch.dtype, place: torch.device) -> None:
    """Llama's form, if the width can be a head's. Its tables have the weights' dtype, and its results are promoted."""
    if width % 2 == 0 and width <= _WIDEST_HEAD:
        q = torch.zeros(1, width, device=place, dtype=activations, requires_grad=True)
        table = torch.zeros(1, width, device=place, dtype=weights)
        call.compute(Formula(q_dtype=torch.promote_types(weights, activations)), q, None, table, table)


FAMILY = Family(
    name="rope",
    ops=(OP,),
    tunables=tuple(
        Tunable(
            key=key,
            config=RotaryConfig,
            examples={f"{name} {direction}": key(rotation) for name, rotation in _EXAMPLES.items()},
            candidates=_candidates,
            variants=launch.variants,
            launcher=launch.RotaryLauncher,
            reference=in_pytorch,
            trial=_trial,
        )
        for direction, key, in_pytorch in (
            ("forward", RotaryForwardKey, reference.forward),
            ("backward", RotaryBackwardKey, reference.backward),
        )
    ),
    rehearse=_rehearse,
)
