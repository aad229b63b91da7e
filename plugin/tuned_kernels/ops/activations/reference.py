"""Gated activations in plain PyTorch, which serves what no kernel takes, and checks the tuner's candidates."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tuned_kernels.ops.activations.formula import Formula, result_dtype
from tuned_kernels.ops.activations.keys import Activation, GatingBackwardKey, GatingForwardKey, Packing

_TANH_SCALE, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715


def gated(formula: Formula, gate: Tensor, up: Tensor | None) -> Tensor:
    """The result of a checked call. It is contiguous, as the kernel's is."""
    dtype = result_dtype(formula, gate, up)
    gate, up = _operands(formula.packing, gate, up, None)
    return (_activate(formula.activation, gate) * up).to(dtype).contiguous()


def forward(
    key: GatingForwardKey, gate: Tensor, up: Tensor | None, bias: Tensor | None, weights: Tensor | None
) -> Tensor:
    """What `GatingForward.run` returns."""
    gating = key.gating
    gate, up = _operands(gating.packing, gate, up, bias)
    y = _activate(gating.activation, gate) * up
    return (y if weights is None else y * weights).to(getattr(torch, gating.y)).contiguous()


def backward(
    key: GatingBackwardKey, gate: Tensor, up: Tensor | None, bias: Tensor | None, weights: Tensor | None, grad_y: Tensor
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """What `GatingBackward.run` returns, in operators that autograd can follow."""
    gating = key.gating
    gate, up = _operands(gating.packing, gate, up, bias)
    activated, upstream, grad_weights = _activate(gating.activation, gate), grad_y.to(gate.dtype), None
    if weights is not None:
        grad_weights = (upstream * activated * up).sum(-1, keepdim=True).to(weights.dtype)
        upstream = upstream * weights
    grad_gate = _through_activation(gating.activation, gate, upstream * up).to(getattr(torch, gating.gate))
    grad_up = (upstream * activated).to(getattr(torch, gating.up))
    if not gating.packed:
        return grad_gate, grad_up, grad_weights
    halves = (grad_gate, grad_up) if gating.packing == "gate_first" else (grad_up, grad_gate)
    return torch.cat(halves, -1), None, grad_weights


def _operands(packing: Packing, gate: Tensor, up: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Gate and up, in fp32 or wider."""
    exact = torch.float64 if torch.float64 in (gate.dtype, None if up is None else up.dtype) else torch.float32
    if up is not None:
        return gate.to(exact), up.to(exact)
    packed, half = gate.to(exact) if bias is None else gate.to(exact) + bias, gate.shape[-1] // 2
    first, second = packed[..., :half], packed[..., half:]
    return (first, second) if packing == "gate_first" else (second, first)


def _activate(activation: Activation, x: Tensor) -> Tensor:
    if activation == "silu":
        return F.silu(x)
    if activation == "relu":
        return F.relu(x)
    return F.gelu(x, approximate="tanh" if activation == "gelu_tanh" else "none")


def _through_activation(activation: Activation, x: Tensor, grad: Tensor) -> Tensor:
    """`grad` times the activation's slope at `x`."""
    if activation == "relu":
        return torch.where(x <= 0, 0.0, grad)
    if activation == "gelu":
        return grad * (0.5 + 0.5 * torch.erf(x / math.sqrt(2)) + x * torch.exp(-0.5 * x * x) / math.sqrt(2 * math.pi))
    if activation == "silu":
        opening = torch.sigmoid(x)
        return grad * opening * (1 + x * (1 - opening))
    opening = torch.sigmoid(2 * _TANH_SCALE * x * (1 + _TANH_CUBIC * x * x))
    return grad * (opening + opening * (1 - opening) * x * 2 * _TANH_SCALE * (1 + 3 * _TANH_CUBIC * x * x))
