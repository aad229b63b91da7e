"""The losses. Each computes in fp32, rounds once, and never writes to an input."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from tuned_kernels.ops.losses import reference
from tuned_kernels.ops.losses.formula import Formula, check, check_head


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    group: Any = None,
) -> Tensor:
    formula = Formula(ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss, group)
    check(formula, logits, target)
    return reference.loss(formula, logits, target)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    group: Any = None,
) -> Tensor:
    formula = Formula(ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss, group)
    check_head(formula, x, weight, bias, target)
    return reference.loss(formula, F.linear(x, weight, bias), target)
