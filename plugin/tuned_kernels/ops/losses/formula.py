"""What a loss computes, apart from its tensors, and the checks of a call."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tuned_kernels.dispatch import checks


class Formula(NamedTuple):
    """The options of `ops.cross_entropy`.

    An `ignore_index` of None has Megatron's meaning: no label is ignored, and none is an error. A label outside the
    classes gives the loss of the largest logit, and the softmax as its gradient.
    """

    ignore_index: int | None = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    logit_scale: float = 1.0
    softcap: float | None = None
    z_loss: float = 0.0
    group: Any = None

    @property
    def shards(self) -> int:
        return 1 if self.group is None else dist.get_world_size(self.group)

    @property
    def shard(self) -> int:
        return 0 if self.group is None else dist.get_rank(self.group)


def check_options(formula: Formula) -> None:
    if formula.ignore_index is not None:
        checks.integer("ignore_index", formula.ignore_index, -(2**63))
    checks.choice("reduction", formula.reduction, ("mean", "sum", "none"))
    checks.magnitude("label_smoothing", formula.label_smoothing)
    if formula.label_smoothing > 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, got {formula.label_smoothing}")
    checks.magnitude("z_loss", formula.z_loss)
    checks.magnitude("logit_scale", formula.logit_scale)
    if formula.softcap is not None:
        checks.magnitude("softcap", formula.softcap)
        if not formula.softcap:
            raise ValueError(f"softcap must be above 0, or None for no cap, got {formula.softcap}")
    if formula.group is not None and not isinstance(formula.group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group that this rank is in, or None, got {formula.group!r}")


def check(formula: Formula, logits: Any, target: Any) -> None:
    check_options(formula)
    if not checks.floating("logits", logits).ndim or not logits.shape[-1]:
        raise ValueError(f"logits must have at least one class in a last dimension, got shape {tuple(logits.shape)}")
    _check_target(target, "logits", logits)


def check_head(formula: Formula, x: Any, weight: Any, bias: Any, target: Any) -> None:
    """All but whether the dtypes agree, which depends on autocast."""
    check_options(formula)
    if checks.floating("weight", weight).ndim != 2 or not weight.shape[0]:
        raise ValueError(f"weight must have shape (classes, width), with a class or more, got {tuple(weight.shape)}")
    checks.same_device("weight", weight, "x", checks.floating("x", x))
    checks.shape("x", x, (*x.shape[:-1], weight.shape[1]), "with the width of weight")
    if bias is not None:
        checks.same_device("bias", checks.floating("bias", bias), "x", x)
        checks.shape("bias", bias, weight.shape[:1], "one for each row of weight")
    _check_target(target, "x", x)


def _check_target(target: Any, name: str, rows: Tensor) -> None:
    checks.same_device("target", checks.indices("target", target), name, rows)
    checks.shape("target", target, rows.shape[:-1], f"that of {name} without its last dimension")


def refuse_bad_labels(all_valid: Tensor, target: Tensor, formula: Formula, all_classes: int) -> None:
    """Fail as PyTorch does: at once on the CPU, and on a GPU with an assertion that the host does not wait for."""
    if torch.compiler.is_dynamo_compiling() or type(all_valid) is not Tensor or not all_valid.is_cpu:
        torch._assert_async(all_valid, "target must hold only classes and ignore_index")
    elif not all_valid:
        bad = target[(target != formula.ignore_index) & ((target < 0) | (target >= all_classes))]
        raise IndexError(
            f"Target {bad[0]} is out of bounds. target must hold only the classes 0 to {all_classes - 1} "
            f"and ignore_index, which is {formula.ignore_index}"
        )
