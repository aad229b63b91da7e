"""What a gated activation computes, and whether its operands suit that."""

from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from tuned_kernels.dispatch import checks
from tuned_kernels.ops.activations.keys import Activation, Gating, Packing
from tuned_kernels.runtime.layout import dtype_name

OP = "gated_activation"
ACTIVATIONS: tuple[Activation, ...] = get_args(Activation)


class Formula(NamedTuple):
    """activation(gate) * up. The operands are gate and up, or a tensor that packs both and None."""

    activation: Activation = "silu"
    packing: Packing = "separate"
    out_dtype: torch.dtype | None = None  # None promotes the operands' dtypes


def check(formula: Formula, gate: Any, up: Any) -> None:
    """All that holds for any token count. `check_broadcast` has the rest."""
    checks.choice("activation", formula.activation, ACTIVATIONS)
    checks.floating("gate", gate)
    if formula.packing == "separate":
        checks.same_device("up", checks.floating("up", up), "gate", gate)
    elif gate.ndim == 0 or gate.shape[-1] % 2:
        raise ValueError(
            f"with no up, gate must hold both halves in an even last dimension, got shape {tuple(gate.shape)}"
        )


def check_broadcast(gate: Sequence[int], up: Sequence[int]) -> None:
    """Takes the shapes."""
    for one, other in zip(gate[::-1], up[::-1], strict=False):
        if one != other and one != 1 and other != 1:
            raise ValueError(f"up must broadcast against gate, got shape {tuple(up)} against {tuple(gate)}")


def result_dtype(formula: Formula, gate: Tensor, up: Tensor | None) -> torch.dtype:
    return formula.out_dtype or (gate.dtype if up is None else torch.promote_types(gate.dtype, up.dtype))


def describe(
    formula: Formula, gate: Tensor, up: Tensor | None, bias: Tensor | None = None, weights: Tensor | None = None
) -> Gating:
    """The problem that a checked call poses."""
    return Gating(
        formula.activation,
        gate.shape[-1] // 2 if up is None else gate.shape[-1],
        dtype_name(gate.dtype),
        dtype_name(gate.dtype if up is None else up.dtype),
        dtype_name(result_dtype(formula, gate, up)),
        formula.packing,
        None if bias is None else dtype_name(bias.dtype),
        None if weights is None else dtype_name(weights.dtype),
    )
