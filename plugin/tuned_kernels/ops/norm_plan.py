"""All that can be decided once about a norm's call: whether it is valid, its keys, and its route."""

import contextlib
import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuned_kernels.launchers import device
from tuned_kernels.launchers.keys import WIDEST_NORM, Activation, Fusion, Kind, Norm, NormBackwardKey, NormForwardKey
from tuned_kernels.launchers.layout import dtype_name
from tuned_kernels.ops import checks, support
from tuned_kernels.tuning.tuner import Slot, Tuner

UNSIGNABLE = (AttributeError, IndexError, RuntimeError, TypeError)

_MOST_GROUPS = 2**15  # with the segments of wide groups, they must fit a grid's second axis
# Below this many elements, a launch from Python costs the host more than the kernel saves the GPU.
_SMALLEST_WORTH_A_LAUNCH = 6 * 2**20
# Query heads are together up to twice as wide as their model, so their norm is that much larger in a step as small.
# Key heads are not, and only the count of tokens tells the two apart.
_WIDEST_HEAD = 256
_FEWEST_TOKENS = 6144


class Form(NamedTuple):
    """A norm's formula, apart from its operands."""

    op: str
    kind: Kind
    zero_centered: bool = False
    fusion: Fusion = "none"
    activation: Activation = "silu"
    group_size: int | None = None


@dataclass(slots=True)
class Plan:
    op: str
    norm: Norm
    eps: float
    tuner: Tuner
    forward: Slot
    backward: Slot | None  # None if nothing needs a gradient
    fewest_elements: int  # that go to Triton; smaller calls go to PyTorch's fused operator
    fewest_of_heads: int  # the same for a call that `has_few_tokens`, or 0


def has_few_tokens(heads: Tensor) -> bool:
    return math.prod(heads.shape[:-2]) < _FEWEST_TOKENS


def check(form: Form, x: Any, other: Any, weight: Any, bias: Any, eps: Any, out_dtype: Any) -> None:
    if checks.floating("x", x).ndim == 0:
        raise ValueError("x must have at least one dimension, got a scalar")
    width = x.size(-1)
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            checks.same_device(name, checks.floating(name, parameter), "x", x)
            checks.shape(name, parameter, (width,), "the last dimension of x")
    if form.fusion != "none":
        name = "residual" if form.fusion == "add" else "gate"
        checks.same_device(name, checks.floating(name, other), "x", x)
        if not x.is_nested:
            checks.shape(name, other, x.shape, "that of x")
        elif x.layout is torch.strided:
            for part, own in zip(other.unbind(), x.unbind(), strict=False):
                checks.shape(name, part, own.shape, "that of x, in each of its parts")
    checks.magnitude("eps", eps)
    checks.flag("zero_centered", form.zero_centered)
    if out_dtype is not None and not (isinstance(out_dtype, torch.dtype) and out_dtype.is_floating_point):
        raise TypeError(f"out_dtype must be a floating-point dtype, got {out_dtype!r}")
    if form.activation not in ("silu", "sigmoid"):
        raise ValueError(f"activation must be 'silu' or 'sigmoid', got {form.activation!r}")
    if form.group_size is not None:
        checks.integer("group_size", form.group_size, 1)
        if width % form.group_size:
            raise ValueError(f"group_size must divide the last dimension of x, {width}, got {form.group_size}")


def describe(
    form: Form,
    x: Tensor,
    other: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
) -> Norm:
    """Of a call that has been checked."""

    def name(tensor: Tensor | None) -> str | None:
        return None if tensor is None else dtype_name(tensor.dtype)

    width = int(form.group_size) if form.group_size else x.size(-1)
    groups = x.size(-1) // width if form.group_size else 1
    total = (
        dtype_name(torch.promote_types(x.dtype, other.dtype)) if form.fusion == "add" and other is not None else None
    )
    zero_centered = bool(form.zero_centered) and weight is not None
    return Norm(
        form.kind,
        width,
        dtype_name(x.dtype),
        dtype_name(out_dtype or x.dtype),
        name(weight),
        name(bias),
        zero_centered,
        groups,
        form.fusion,
        form.activation,
        name(other),
        total,
    )


def signature(
    form: Form,
    x: Tensor,
    other: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    out_dtype: torch.dtype | None,
) -> Hashable:
    """All that a plan depends on. Bad arguments raise one of `UNSIGNABLE`, here or when it is hashed.

    What also changes the result of a small call must be compared in `shortcut` too.
    """
    if type(x) not in support.PLAIN:
        raise TypeError  # before a tracer's proxy records what is read of it
    return (
        form, eps, out_dtype, torch.is_grad_enabled(),
        x.shape[-1], x.dtype, x.device, x.layout, x.requires_grad,
        None if weight is None else (type(weight), weight.shape, weight.dtype, weight.device, weight.requires_grad),
        None if bias is None else (type(bias), bias.shape, bias.dtype, bias.device, bias.requires_grad),
        None if other is None else (type(other), other.dtype, other.device, other.layout, other.requires_grad),
        other is None or other.shape == x.shape,
    )  # fmt: skip


def make_plan(
    tuner: Tuner,
    form: Form,
    x: Tensor,
    other: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    out_dtype: torch.dtype | None,
) -> Plan | str:
    """A plan for every call that differs from this one only in its rows, or the reason why there is none."""
    if reason := support.obstacle(x, other, weight, bias):
        return reason
    try:
        check(form, x, other, weight, bias, eps, out_dtype)
    except (TypeError, ValueError) as error:
        return str(error)  # not kept: 4.0 and 4 have one signature
    plan = _decide(tuner, form, x, other, weight, bias, eps, out_dtype)
    with contextlib.suppress(*UNSIGNABLE):
        tuner.plans[signature(form, x, other, weight, bias, eps, out_dtype)] = plan
    return plan


def _decide(
    tuner: Tuner,
    form: Form,
    x: Tensor,
    other: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    out_dtype: torch.dtype | None,
) -> Plan | str:
    operands = (x, other, weight, bias)
    if reason := support.unsupported(x.device, out_dtype, *(each.dtype for each in operands if each is not None)):
        return reason
    norm = describe(form, *operands, out_dtype)
    if not (1 <= norm.width <= WIDEST_NORM and 1 <= norm.groups <= _MOST_GROUPS and x.shape[-1] < 2**26):
        return f"kernels take 1 to {WIDEST_NORM} columns, in up to {_MOST_GROUPS} groups"

    where = device.describe(x.device)
    forward, backward = tuner.slot(NormForwardKey(norm), where), None
    needs = [torch.is_grad_enabled() and each is not None and each.requires_grad for each in operands]
    if any(needs):
        backward = tuner.slot(NormBackwardKey(norm, weight_grad=needs[2], bias_grad=needs[3]), where)
    plain = norm.kind != "l2" and norm.fusion == "none" and not norm.zero_centered and norm.groups == 1
    fused = plain and all(dtype in (None, norm.x) for dtype in (norm.y, norm.weight, norm.bias))
    routed = fused and tuner.routes(where)
    fewest = _SMALLEST_WORTH_A_LAUNCH if routed else 1
    fewest_of_heads = 2 * fewest if routed and norm.width <= _WIDEST_HEAD else 0
    return Plan(form.op, norm, float(eps), tuner, forward, backward, fewest, fewest_of_heads)
