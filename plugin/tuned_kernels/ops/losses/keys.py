"""The loss's keys and config."""

from dataclasses import dataclass

import torch
from triton import next_power_of_2

from tuned_kernels.ops.losses.formula import Formula
from tuned_kernels.runtime.layout import dtype_name
from tuned_kernels.tuning.families import Config, Key

_FEWEST_CLASSES, _MOST_CLASSES = 2**4, 2**16


@dataclass(frozen=True)
class Logits:
    """The rows that the loss's kernels read.

    `classes` is rounded up to a power of two, and all longer rows count as 2¹⁶. The kernels get the true number at run
    time, since in a contrastive loss it is the batch's size, and a new batch size must not compile anything.
    """

    dtype: str
    classes: int
    scaled: bool = False
    capped: bool = False
    smoothed: bool = False


def describe(formula: Formula, dtype: torch.dtype, classes: int) -> Logits:
    rounded = min(max(next_power_of_2(classes), _FEWEST_CLASSES), _MOST_CLASSES)
    flags = (formula.logit_scale != 1, formula.softcap is not None, formula.label_smoothing != 0)
    return Logits(dtype_name(dtype), rounded, *map(bool, flags))


class LossForwardKey(Key, frozen=True, tag="loss_forward"):
    logits: Logits


class LossBackwardKey(Key, frozen=True, tag="loss_backward"):
    logits: Logits


class LossConfig(Config, frozen=True, tag="loss"):
    warps: int
    tile_rows: int
    tile_columns: int
