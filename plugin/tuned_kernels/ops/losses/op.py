"""The losses. Each computes in fp32, gives the same bits in every run, and never writes to an input."""

from typing import Any

from torch import Tensor

from tuned_kernels.dispatch import checks
from tuned_kernels.ops.losses import call, head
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
    """The cross-entropy in fp32 of `logits`, (..., classes), against the labels in `target`, (...).

    Logits are scaled first, and then capped to softcap * tanh(x / softcap). `z_loss` adds that multiple of the squared
    log-sum-exp. With a process `group`, each rank holds an equal, consecutive shard of the classes and all the labels,
    and gets the whole loss.
    """
    checks.integer("ignore_index", ignore_index, -(2**63))
    formula = Formula(ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss, group)
    check(formula, logits, target)
    loss = call.serve(formula, logits, target)
    return call.in_torch(formula, logits, target) if loss is None else loss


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
    """`cross_entropy` of x @ weight.T + bias, whose logits exist only one chunk of at most 2 GiB at a time.

    Ignored tokens cost no matrix work, for which the host waits once to read their count. With a `group`, `weight` and
    `bias` are this rank's shards, and the gradient of `x` is this shard's part, which the caller sums over the group.
    """
    checks.integer("ignore_index", ignore_index, -(2**63))
    formula = Formula(ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss, group)
    check_head(formula, x, weight, bias, target)
    return head.compute(formula, x, weight, bias, target)
