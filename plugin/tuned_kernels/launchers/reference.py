"""Each kernel's formula in plain PyTorch: it serves what no kernel takes, and checks the tuner's candidates."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tuned_kernels.launchers.keys import Norm


def norm_forward(
    norm: Norm, x: Tensor, other: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float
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


def norm_moments(norm: Norm, x: Tensor, eps: float) -> Tensor | None:
    """What LayerNorm's forward saves: the mean and the inverse norm of each row."""
    if norm.kind != "layer":
        return None
    variances, means = torch.var_mean(x.float(), -1, correction=0)
    return torch.stack([means, torch.rsqrt(variances + eps)], -1)


def _activate(norm: Norm, gate: Tensor | None, dtype: torch.dtype) -> Tensor:
    assert gate is not None
    return F.silu(gate.to(dtype)) if norm.activation == "silu" else torch.sigmoid(gate.to(dtype))


def norm_backward(
    norm: Norm, x: Tensor, other: Tensor | None, weight: Tensor | None, grad_y: Tensor, eps: float
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """What `NormBackward.run` returns, in operators that autograd can follow."""
    values, upstream = x.float(), grad_y.float()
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
        grad_other,
        summed(upstream * normed, norm.weight),
        summed(upstream, norm.bias),
    )


def embedding_sums(ids: Tensor, grad: Tensor, table_rows: int, first_id: int, padding_id: int) -> Tensor:
    """The dense gradient of a table, in at least fp32. Ids that the table does not hold add nothing."""
    ids = ids.reshape(-1).long()
    rows = torch.where(
        (ids >= first_id) & (ids - first_id < table_rows) & (ids != padding_id), ids - first_id, table_rows
    )
    grad = grad.reshape(ids.numel(), grad.shape[-1]).to(torch.promote_types(grad.dtype, torch.float32))
    if not grad.shape[1]:  # the CUDA operator faults on a width of 0
        return grad.new_zeros(table_rows, 0)
    sums: Tensor = torch.ops.aten.embedding_dense_backward(grad, rows, table_rows + 1, table_rows, False)
    return sums[:table_rows]
