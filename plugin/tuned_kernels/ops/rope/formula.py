"""What a rotary embedding computes, and whether its operands suit that."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuned_kernels.dispatch import checks
from tuned_kernels.ops.rope.keys import Angles, Pairing, Rotation
from tuned_kernels.runtime.layout import dtype_name

OP = "rotary"


class Formula(NamedTuple):
    """All of a call but its operands, which are q, k or None, cos and sin.

    Each pair (a, b) of a head becomes (a * cos - b * sin, b * cos + a * sin). The tables' width says how many columns
    are turned, and the others pass through.
    """

    source: Pairing = "halves"  # where the pairs are in an input
    target: Pairing = "halves"  # and in its result
    angles: Angles = "halves"
    reverse: bool = False  # sin has the other sign
    at_end: bool = False  # the last columns of a head are turned, not the first
    axis: int | None = None  # the tables are unsqueezed here before they broadcast
    q_dtype: torch.dtype | None = None  # of the result; None keeps the input's
    k_dtype: torch.dtype | None = None
    contiguous: bool = False  # the results are; otherwise their axes lie in memory in the order of their inputs'


def turned_columns(formula: Formula, cos: Tensor) -> int:
    return cos.shape[-1] * (2 if formula.angles == "half_width" else 1)


def check(formula: Formula, q: Any, k: Any, cos: Any, sin: Any) -> None:
    """All that holds for any token count. `check_broadcast` has the rest."""
    inputs = {"q": q} if k is None else {"q": q, "k": k}
    for name, value in {**inputs, "cos": cos, "sin": sin}.items():
        if checks.floating(name, value).ndim == 0:
            raise ValueError(f"{name} must have at least one dimension, got a scalar")
        checks.same_device(name, value, "q", q)
    if sin.shape[-1] != cos.shape[-1]:
        raise ValueError(f"sin must have the {cos.shape[-1]} columns of cos, got {sin.shape[-1]}")
    turned = turned_columns(formula, cos)
    if turned % 2:
        raise ValueError(f"cos and sin must have an even number of columns, as columns turn in pairs, got {turned}")
    for name, value in inputs.items():
        if value.shape[-1] < turned:
            raise ValueError(f"{name} must have at least the {turned} columns that cos turns, got {value.shape[-1]}")
    rank = min(cos.ndim, sin.ndim)
    if formula.axis is not None and (formula.axis == -1 or not -rank - 1 <= formula.axis < rank):
        raise ValueError(f"the new axis of cos and sin must come before their last, got {formula.axis}")


def with_axis(values: Sequence[int], axis: int | None, value: int) -> tuple[int, ...]:
    """A table's shape or strides after `unsqueeze(axis)`."""
    if axis is None:
        return tuple(values)
    place = axis % (len(values) + 1)
    return (*values[:place], value, *values[place:])


def check_broadcast(axis: int | None, name: str, x: Sequence[int], cos: Sequence[int], sin: Sequence[int]) -> None:
    """Takes the shapes."""
    cos, sin = with_axis(cos, axis, 1), with_axis(sin, axis, 1)
    for first, second in ((x, cos), (x, sin), (cos, sin)):
        for one, other in zip(first[-2::-1], second[-2::-1], strict=False):
            if one != other and one != 1 and other != 1:
                raise ValueError(
                    f"cos and sin must broadcast against {name} in all but the last dimension, "
                    f"got shapes {cos} and {sin} against {tuple(x)}"
                )


def describe(formula: Formula, q: Tensor, k: Tensor | None, cos: Tensor) -> Rotation:
    """The problem that a checked call poses."""
    q_out = formula.q_dtype or q.dtype
    k_in, k_out = (q.dtype, q_out) if k is None else (k.dtype, formula.k_dtype or k.dtype)
    return Rotation(
        q.shape[-1],
        turned_columns(formula, cos),
        dtype_name(q.dtype),
        dtype_name(k_in),
        dtype_name(q_out),
        dtype_name(k_out),
        dtype_name(cos.dtype),
        formula.source,
        formula.target,
        formula.angles,
        formula.reverse,
        formula.at_end,
    )
