"""What a norm computes, and whether its operands suit that."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuned_kernels.dispatch import checks
from tuned_kernels.ops.norms.keys import Activation, Fusion, Kind, Norm
from tuned_kernels.runtime.layout import dtype_name

OPS = ("rms_norm", "layer_norm", "l2_norm", "add_rms_norm", "add_layer_norm", "gated_rms_norm")


class Formula(NamedTuple):
    """All of a norm's call but its operands, which are x, weight, bias and `other`: the residual or the gate."""

    op: str
    kind: Kind
    eps: float
    out_dtype: torch.dtype | None = None
    zero_centered: bool = False
    fusion: Fusion = "none"
    activation: Activation = "silu"
    group_size: int | None = None


def check(formula: Formula, x: Any, weight: Any, bias: Any, other: Any) -> None:
    if checks.floating("x", x).ndim == 0:
        raise ValueError("x must have at least one dimension, got a scalar")
    width = x.size(-1)
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            checks.same_device(name, checks.floating(name, parameter), "x", x)
            checks.shape(name, parameter, (width,), "the last dimension of x")
    if formula.fusion != "none":
        name = "residual" if formula.fusion == "add" else "gate"
        checks.same_device(name, checks.floating(name, other), "x", x)
        if not x.is_nested:
            checks.shape(name, other, x.shape, "that of x")
        elif x.layout is torch.strided:
            for part, own in zip(other.unbind(), x.unbind(), strict=False):
                checks.shape(name, part, own.shape, "that of x, in each of its parts")
    checks.magnitude("eps", formula.eps)
    checks.flag("zero_centered", formula.zero_centered)
    if formula.out_dtype is not None and not (
        isinstance(formula.out_dtype, torch.dtype) and formula.out_dtype.is_floating_point
    ):
        raise TypeError(f"out_dtype must be a floating-point dtype, got {formula.out_dtype!r}")
    if formula.activation not in ("silu", "sigmoid"):
        raise ValueError(f"activation must be 'silu' or 'sigmoid', got {formula.activation!r}")
    if formula.group_size is not None:
        checks.integer("group_size", formula.group_size, 1)
        if width % formula.group_size:
            raise ValueError(f"group_size must divide the last dimension of x, {width}, got {formula.group_size}")


def describe(formula: Formula, x: Tensor, weight: Tensor | None, bias: Tensor | None, other: Tensor | None) -> Norm:
    """The problem that a checked call poses."""

    def name(tensor: Tensor | None) -> str | None:
        return None if tensor is None else dtype_name(tensor.dtype)

    width = int(formula.group_size) if formula.group_size else x.size(-1)
    groups = x.size(-1) // width if formula.group_size else 1
    total = (
        dtype_name(torch.promote_types(x.dtype, other.dtype)) if formula.fusion == "add" and other is not None else None
    )
    zero_centered = bool(formula.zero_centered) and weight is not None
    return Norm(
        formula.kind,
        width,
        dtype_name(x.dtype),
        dtype_name(formula.out_dtype or x.dtype),
        name(weight),
        name(bias),
        zero_centered,
        groups,
        formula.fusion,
        formula.activation,
        name(other),
        total,
    )
