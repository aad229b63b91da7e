"""Rotary in plain PyTorch, which serves what no kernel takes, and checks the tuner's candidates."""

import torch
from torch import Tensor

from tuned_kernels.ops.rope.formula import Formula, turned_columns
from tuned_kernels.ops.rope.keys import Angles, Pairing, RotaryBackwardKey, RotaryForwardKey, Rotation
from tuned_kernels.ops.rope.layouts import CallLayout, Sizes


def rotate(formula: Formula, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor | None]:
    """The results of a checked call, laid out as the kernel's are."""
    return (
        _laid_out(formula, _turn(formula, q, cos, sin, formula.q_dtype or q.dtype), q),
        None if k is None else _laid_out(formula, _turn(formula, k, cos, sin, formula.k_dtype or k.dtype), k),
    )


def forward(
    key: RotaryForwardKey, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, layout: CallLayout
) -> tuple[Tensor | None, ...]:
    """What the forward's launcher returns."""
    rotation, direction = key.rotation, layout.forward

    def result(x: Tensor, dtype: torch.dtype, strides: Sizes) -> Tensor:
        y = _turn(_formula(rotation, direction.axis), x, cos, sin, dtype)
        return x.new_empty_strided(x.shape, strides, dtype=dtype).copy_(y)

    sides = ((q, rotation.q_out, direction.q_strides), (k, rotation.k_out, direction.k_strides))
    return tuple(None if x is None else result(x, getattr(torch, dtype), strides) for x, dtype, strides in sides)


def backward(
    key: RotaryBackwardKey, grad_q: Tensor | None, grad_k: Tensor | None, cos: Tensor, sin: Tensor, layout: CallLayout
) -> tuple[Tensor | None, ...]:
    """What the backward's launcher returns, in operators that autograd can follow."""
    formula = _formula(key.rotation, layout.backward.axis)
    return tuple(
        None if grad is None else _turn(formula, grad, cos, sin, getattr(torch, dtype), back=True)
        for grad, dtype in ((grad_q, key.rotation.q), (grad_k, key.rotation.k))
    )


def _formula(rotation: Rotation, axis: int | None) -> Formula:
    return Formula(rotation.source, rotation.target, rotation.angles, rotation.reverse, rotation.at_end, axis)


def _turn(formula: Formula, x: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype, back: bool = False) -> Tensor:
    """With `back`, `x` is the gradient of a result, and this gives that of its input."""
    exact = torch.float64 if torch.float64 in (x.dtype, cos.dtype, sin.dtype, dtype) else torch.float32
    if formula.axis is not None:
        cos, sin = cos.unsqueeze(formula.axis), sin.unsqueeze(formula.axis)
    turned = turned_columns(formula, cos)
    start = x.shape[-1] - turned if formula.at_end else 0
    source, target = (formula.target, formula.source) if back else (formula.source, formula.target)
    a, b = _pairs(x[..., start : start + turned].to(exact), source)
    cos_a, cos_b = _pairs(cos.to(exact), formula.angles)
    sin_a, sin_b = _pairs((-sin if formula.reverse != back else sin).to(exact), formula.angles)
    if back:
        sin_a, sin_b = sin_b, sin_a
    y = _joined(a * cos_a - b * sin_a, b * cos_b + a * sin_b, target).to(dtype)
    if turned == x.shape[-1]:
        return y
    kept = (x[..., :start] if formula.at_end else x[..., turned:]).to(dtype).expand(*y.shape[:-1], -1)
    return torch.cat((kept, y) if formula.at_end else (y, kept), -1)


def _pairs(x: Tensor, where: Angles) -> tuple[Tensor, Tensor]:
    half = x.shape[-1] // 2
    if where == "half_width":
        return x, x
    if where == "interleaved":
        return x[..., 0::2], x[..., 1::2]
    return x[..., :half], x[..., half:] if where == "halves" else x[..., :half]


def _joined(a: Tensor, b: Tensor, pairing: Pairing) -> Tensor:
    return torch.cat((a, b), -1) if pairing == "halves" else torch.stack((a, b), -1).flatten(-2)


def _laid_out(formula: Formula, y: Tensor, x: Tensor) -> Tensor:
    if formula.contiguous or x.is_contiguous():
        return y.contiguous()
    return torch.ones_like(x, dtype=y.dtype) * y  # a product has the layout of its first factor
