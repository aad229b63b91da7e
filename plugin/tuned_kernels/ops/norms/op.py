"""The norm family. Each reduces the last dimension in fp32, rounds once, and never writes to an input."""

import torch
from torch import Tensor

from tuned_kernels.dispatch import checks
from tuned_kernels.ops.norms.call import compute
from tuned_kernels.ops.norms.formula import Formula
from tuned_kernels.ops.norms.keys import Activation, Fusion


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    zero_centered: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """x / sqrt(mean(x²) + eps) * weight, or * (1 + weight) if `zero_centered`."""
    y: Tensor = compute(Formula("rms_norm", "rms", eps, out_dtype, zero_centered), x, weight)
    return y


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    zero_centered: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """(x - mean(x)) / sqrt(var(x) + eps) * weight + bias, with 1 + weight if `zero_centered`."""
    y: Tensor = compute(Formula("layer_norm", "layer", eps, out_dtype, zero_centered), x, weight, bias)
    return y


def l2_norm(x: Tensor, *, eps: float = 1e-6) -> Tensor:
    """x / sqrt(sum(x²) + eps)."""
    y: Tensor = compute(Formula("l2_norm", "l2", eps), x)
    return y


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    zero_centered: bool = False,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """(rms_norm(x + residual), x + residual). The norm has the dtype of x; the sum is promoted as in torch."""
    y, total = compute(Formula("add_rms_norm", "rms", eps, out_dtype, zero_centered, "add"), x, weight, None, residual)
    return y, total


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    zero_centered: bool = False,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """(layer_norm(x + residual), x + residual). The norm has the dtype of x; the sum is promoted as in torch."""
    formula = Formula("add_layer_norm", "layer", eps, out_dtype, zero_centered, "add")
    y, total = compute(formula, x, weight, bias, residual)
    return y, total


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    *,
    activation: Activation = "silu",
    gate_first: bool = False,
    group_size: int | None = None,
    eps: float = 1e-6,
    zero_centered: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """rms_norm(x) * activation(gate), or rms_norm(x * activation(gate)) if `gate_first`.

    With `group_size`, each run of that many columns is normalised on its own. The weight spans the whole row.
    """
    checks.flag("gate_first", gate_first)
    fusion: Fusion = "gate_before" if gate_first else "gate_after"
    formula = Formula("gated_rms_norm", "rms", eps, out_dtype, zero_centered, fusion, activation, group_size)
    y: Tensor = compute(formula, x, weight, None, gate)
    return y
