"""The norms in plain PyTorch, which serves what no kernel takes, and checks the tuner's candidates."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tuned_kernels.ops.norms.kernels.record import GATE, WEIGHT, X
from tuned_kernels.ops.norms.keys import Norm, NormBackwardKey, NormForwardKey

_X, _WEIGHT, _GATE = X.value, WEIGHT.value, GATE.value


def forward(
    key: NormForwardKey,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    other: Tensor | None,
    eps: float,
    watched: int = 0,
) -> tuple[Tensor, Tensor | None, Tensor | None, None]:
    """What `NormForward.run` returns, with no record."""
    y, total = normalize(key.norm, x, weight, bias, other, eps)
    return y, total, moments(key.norm, x if total is None else total, eps), None


def normalize(
    norm: Norm, x: Tensor, weight: Tensor | None, bias: Tensor | None, other: Tensor | None, eps: float
) -> tuple[Tensor, Tensor | None]:
    """The output, and x + other after a fused add. Both are contiguous, as the kernel's are."""
    total = None
    if norm.fusion == "add":
        assert other is not None
        x = total = (x + other).contiguous()
    exact = torch.float64 if "float64" in (*norm.row_dtypes, norm.weight, norm.bias) else torch.float32
    values = x.to(exact)
    if norm.fusion == "gate_before":
        values = values * _activate(norm, other, exact)
    if norm.groups > 1:
        values = values.unflatten(-1, (norm.groups, norm.width))
    if norm.kind == "layer":
        values = values - values.mean(-1, keepdim=True)
    squares = (values * values).sum(-1, keepdim=True)
    values = values * torch.rsqrt((squares if norm.kind == "l2" else squares / norm.width) + eps)
    if norm.groups > 1:
        values = values.flatten(-2)
    if weight is not None:
        values = values * (weight.to(exact) + 1 if norm.zero_centered else weight.to(exact))
    if bias is not None:
        values = values + bias.to(exact)
    if norm.fusion == "gate_after":
        values = values * _activate(norm, other, exact)
    return values.to(getattr(torch, norm.y)).contiguous(), total


def moments(norm: Norm, x: Tensor, eps: float) -> Tensor | None:
    """What LayerNorm's forward saves: the mean and the inverse norm of each row."""
    if norm.kind != "layer":
        return None
    variances, means = torch.var_mean(x.float(), -1, correction=0)
    return torch.stack([means, torch.rsqrt(variances + eps)], -1)


def _activate(norm: Norm, gate: Tensor | None, dtype: torch.dtype) -> Tensor:
    assert gate is not None
    return F.silu(gate.to(dtype)) if norm.activation == "silu" else torch.sigmoid(gate.to(dtype))


def backward(
    key: NormBackwardKey,
    x: Tensor,
    weight: Tensor | None,
    other: Tensor | None,
    grad_y: Tensor,
    _: Tensor | None,
    eps: float,
    watched: int = 0,
    record: Tensor | None = None,
    alarm: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """What `NormBackward.run` returns, in operators that autograd can follow. It verifies nothing."""
    if record is not None:
        x, weight, other = _private(watched, record, x, weight, other)
    norm, values, upstream = key.norm, x.float(), grad_y.float()
    scale = 1.0 if weight is None else weight.float() + norm.zero_centered
    gated = norm.fusion in ("gate_before", "gate_after")
    if gated:
        assert other is not None
        activated, gate = _activate(norm, other, torch.float32), other.float()
        opening = torch.sigmoid(gate)
        gate_slope = opening * (1 + gate * (1 - opening)) if norm.activation == "silu" else opening * (1 - opening)
        values, upstream = (
            (values * activated, upstream) if norm.fusion == "gate_before" else (values, upstream * activated)
        )

    grouped = (*x.shape[:-1], norm.groups, norm.width)
    divisor = 1 if norm.kind == "l2" else norm.width
    values, scaled = values.reshape(grouped), (upstream * scale).reshape(grouped)
    if norm.kind == "layer":
        values, scaled = values - values.mean(-1, keepdim=True), scaled - scaled.mean(-1, keepdim=True)
    inverse = torch.rsqrt((values * values).sum(-1, keepdim=True) / divisor + eps)
    normed = values * inverse
    grad = ((scaled - normed * (scaled * normed).sum(-1, keepdim=True) / divisor) * inverse).reshape(x.shape)
    normed = normed.reshape(x.shape)

    grad_other = None
    if norm.fusion == "add":
        assert other is not None
        grad = grad_other = grad + other.float()
    elif norm.fusion == "gate_before":
        grad, grad_other = grad * activated, grad * x.float() * gate_slope
    elif norm.fusion == "gate_after":
        grad_other = grad_y.float() * normed * scale * gate_slope

    def summed(terms: Tensor, dtype: str | None) -> Tensor | None:
        return terms.reshape(-1, x.shape[-1]).sum(0).to(getattr(torch, dtype)) if dtype else None

    if grad_other is not None:
        grad_other = grad_other.to(getattr(torch, str(norm.other)))
    return (
        grad.to(getattr(torch, norm.x)),
        summed(upstream * normed, norm.weight),
        summed(upstream, norm.bias),
        grad_other,
    )


def _private(watched: int, record: Tensor, x: Tensor, weight: Any, other: Any) -> tuple[Tensor, Any, Any]:
    """The watched operands, for a double backward to save. The weight gets the values that the forward kernel kept."""
    if watched & _WEIGHT:
        weight = record.view(weight.dtype)[: len(weight)] + (weight - weight.detach())
    return x.clone() if watched & _X else x, weight, other.clone() if watched & _GATE else other
