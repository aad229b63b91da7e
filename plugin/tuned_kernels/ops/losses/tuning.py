"""What tuning knows of the loss: its candidates, its trials and its record."""

from typing import Any

import torch

from tuned_kernels.ops.losses import call, chunks, head, op, reference, scaling
from tuned_kernels.ops.losses.formula import Formula
from tuned_kernels.ops.losses.keys import Logits, LossBackwardKey, LossConfig, LossForwardKey
from tuned_kernels.ops.losses.launch import LossBackward, LossForward
from tuned_kernels.runtime.device import Device
from tuned_kernels.runtime.layout import VECTOR_BYTES, itemsize
from tuned_kernels.tuning.families import Family, Tunable
from tuned_kernels.tuning.trials import CHECKED_ELEMENTS, Random, Trial

_TRIAL_BYTES = 2**28  # the longest rows must fill the device more than once
_IGNORED = -100
# The threads of a program, and the vectors that each of them loads at a time. The first is the default.
_FORWARD_SHAPES = ((512, 2), (256, 2), (256, 8))
_BACKWARD_SHAPES = ((128, 4), (256, 2))


def _candidates(key: LossForwardKey | LossBackwardKey, device: Device) -> list[LossConfig]:
    classes = key.logits.classes
    if device.interpreted:  # a row takes several tiles here too, if it has more than a few classes
        widths = (max(classes // share, 16) for share in (2, 4))
        return [LossConfig(1, min(max(2**15 // columns, 1), 64), columns) for columns in widths]

    def config(threads: int, vectors: int) -> LossConfig:
        tile = threads * vectors * VECTOR_BYTES // itemsize(key.logits.dtype)
        columns = min(tile, classes)
        return LossConfig(threads // device.warp_size, min(tile // columns, threads // 4), columns)

    return [config(*shape) for shape in (_FORWARD_SHAPES if isinstance(key, LossForwardKey) else _BACKWARD_SHAPES)]


def _trial(key: LossForwardKey | LossBackwardKey, device: Device, tokens: int | None) -> Trial:
    """The number of classes is odd, so that rows start at every alignment."""
    rows, random = key.logits, Random(device)
    classes = rows.classes * 7 // 8 - 1
    tokens = tokens or (5 if device.interpreted else min(_TRIAL_BYTES // (classes * itemsize(rows.dtype)), 2**16))
    formula = Formula(
        _IGNORED, "none", 0.1 * rows.smoothed, 0.5 if rows.scaled else 1.0, 2.0 if rows.capped else None, 1e-3
    )
    logits, labels = random.normal(rows.dtype, tokens, classes), random.skewed_ids("int64", tokens, classes)
    labels[1::64] = _IGNORED
    checked = CHECKED_ELEMENTS // classes
    if isinstance(key, LossForwardKey):
        return Trial([(logits, labels, formula)], lambda: (logits[:checked], labels[:checked], formula))

    # The kernel cannot tell these moments from the logits' own, which only a pass in fp32 would give.
    moments = random.normal("float32", tokens, 2).abs() * (labels != _IGNORED)[:, None]
    tensors: list[Any] = [logits, labels, moments, random.normal("float32", tokens)]
    return Trial([(*tensors, formula, False)], lambda: (*(each[:checked] for each in tensors), formula, False))


def _rehearse(width: int, weights: torch.dtype, activations: torch.dtype, place: torch.device) -> None:
    """A vocabulary has one of two keys, whatever the model's width."""
    for classes in (2**15, 2**16):
        logits = torch.zeros(1, classes, dtype=activations, device=place, requires_grad=True)
        op.cross_entropy(logits, torch.zeros(1, dtype=torch.int64, device=place))
    head.scaling_slot(weights, place)


def _tunable(key: Any, launcher: Any, plain: Any, direction: str) -> Tunable:
    examples = {
        f"cross-entropy {direction}": key(Logits("bfloat16", 2**12)),
        f"capped cross-entropy {direction}": key(Logits("float32", 2**7, scaled=True, capped=True, smoothed=True)),
    }
    return Tunable(key, LossConfig, examples, _candidates, launcher.variants, launcher, plain, _trial)


FAMILY = Family(
    name="losses",
    ops=(call.OP, chunks.OP),
    tunables=(
        _tunable(LossForwardKey, LossForward, reference.forward, "forward"),
        _tunable(LossBackwardKey, LossBackward, reference.backward, "backward"),
        scaling.TUNABLE,
    ),
    rehearse=_rehearse,
)
