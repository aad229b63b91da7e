"""The hot path of every norm: look the plan up, route, launch; and its backward."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuned_kernels import torch_internals
from tuned_kernels.launchers import reference
from tuned_kernels.ops import dtensor, support
from tuned_kernels.ops.norm_plan import UNSIGNABLE, Form, Plan, check, describe, has_few_tokens, make_plan, signature
from tuned_kernels.torch_internals import any_autocast, arrived, is_in_flight
from tuned_kernels.tuning.tuner import current


def serve(
    form: Form,
    x: Tensor,
    other: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    out_dtype: torch.dtype | None,
) -> Any:
    """The norm's result; or None, counted with its reason, if the caller must compute it or reject the call."""
    if is_dynamo_compiling():
        return support.leave_to_torch(form.op, support.COMPILED)
    tuner = current()
    try:
        plan = tuner.plans[signature(form, x, other, weight, bias, eps, out_dtype)]
    except (KeyError, *UNSIGNABLE):
        plan = make_plan(tuner, form, x, other, weight, bias, eps, out_dtype)
    if isinstance(plan, str):
        if is_in_flight(x) or is_in_flight(other):
            return serve(form, arrived(x), arrived(other), weight, bias, eps, out_dtype)
        if dtensor.runs_locally(x, other, weight, bias):
            # Ranks must not differ in whether they communicate, so a shard is never handed back.
            on_shard = functools.partial(compute, form, eps=eps, out_dtype=out_dtype)
            return dtensor.on_shards(on_shard, x, other, weight, bias)
        return support.leave_to_torch(form.op, plan)

    if (elements := x.numel()) < plan.fewest_elements or (elements < plan.fewest_of_heads and has_few_tokens(x)):
        if not elements:
            return support.leave_to_torch(form.op, support.EMPTY)
        if not (any_autocast() and autocast_would_widen(form, x)):
            tuner.journal.torch_calls[form.op, support.SMALL] += 1
            if form.kind == "rms":
                return torch.rms_norm(x, (plan.norm.width,), weight, plan.eps)
            return torch.layer_norm(x, (plan.norm.width,), weight, bias, plan.eps)

    if reason := torch_internals.interception():
        return support.leave_to_torch(form.op, reason)
    launcher = plan.forward.launcher or tuner.build(plan.forward)
    if launcher is None:
        return support.leave_to_torch(form.op, support.UNBUILT)
    tuner.journal.triton_calls[form.op] += 1
    if plan.backward is not None:
        return _apply(x, other, weight, bias, plan, launcher)
    y, total, _ = launcher.run(x, other, weight, bias, plan.eps)
    return y if total is None else (y, total)


def compute(
    form: Form,
    x: Tensor,
    other: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    out_dtype: torch.dtype | None,
) -> Any:
    """The norm's result, from PyTorch's formula if `serve` has none. Raises if the call is not valid."""
    result = serve(form, x, other, weight, bias, eps, out_dtype)
    if result is not None:
        return result
    check(form, x, other, weight, bias, eps, out_dtype)
    norm = describe(form, x, other, weight, bias, out_dtype)
    if x.is_nested and x.layout is torch.strided:  # has too few operators for the formula
        others = [None] * x.size(0) if other is None else other.unbind()
        parts = [
            reference.norm_forward(norm, *pair, weight, bias, eps) for pair in zip(x.unbind(), others, strict=True)
        ]
        y, total = (
            torch.nested.as_nested_tensor(list(each)) if each[0] is not None else None
            for each in zip(*parts, strict=True)
        )
    else:
        y, total = reference.norm_forward(norm, x, other, weight, bias, eps)
    return y if total is None else (y, total)


def autocast_would_widen(form: Form, x: Tensor) -> bool:
    return (
        torch.is_autocast_enabled()
        and x.dtype is not torch.float32
        and torch_internals.autocasts_to_fp32(form.op, "cuda")
    )


class TunedNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, other: Tensor | None, weight: Tensor | None, bias: Tensor | None, plan: Plan, launcher: Any
    ) -> Any:
        y, total, moments = launcher.run(x, other, weight, bias, plan.eps)
        ctx.plan = plan
        if total is None:
            ctx.save_for_backward(x, other, weight, moments)
            return y
        ctx.save_for_backward(total, None, weight, moments)
        return y, total

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor, grad_total: Tensor | None = None) -> Any:
        plan: Plan = ctx.plan
        reason = support.backward_obstacle(grad_y, grad_total)
        if reason and not is_dynamo_compiling() and any(map(is_in_flight, (grad_y, grad_total))):
            return TunedNorm.backward(ctx, arrived(grad_y), arrived(grad_total))
        x, gate, weight, moments = ctx.saved_tensors
        other = gate if grad_total is None else grad_total
        if reason is None:
            assert plan.backward is not None
            if launcher := plan.backward.launcher or plan.tuner.build(plan.backward):
                return *launcher.run(x, other, weight, grad_y, moments, plan.eps), None, None
        support.leave_to_torch(plan.op, reason or support.UNBUILT)
        return *reference.norm_backward(plan.norm, x, other, weight, grad_y, plan.eps), None, None


_apply = torch_internals.bare_apply(TunedNorm)
