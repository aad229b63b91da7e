"""The output layer and the loss in one: which tokens are computed, and when their gradients are.

Three matrix products are the least that it can take, and each plan but the last keeps to them.
- With one chunk, forward keeps its logits, and backward overwrites them with their gradient.
- With more chunks, or a frozen weight, forward computes the gradients too, and backward only scales them.
- That cannot give the weight's gradient if each token has its own upstream gradient. Backward then computes each
  chunk's logits again.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuned_kernels.dispatch import fallback
from tuned_kernels.ops.losses import reference, scaling
from tuned_kernels.ops.losses.call import kernel_reason
from tuned_kernels.ops.losses.chunks import OP, Chunks, Needs, chunk_tokens, early_upstream
from tuned_kernels.ops.losses.compiled import OpaqueChunks
from tuned_kernels.ops.losses.formula import Formula
from tuned_kernels.ops.losses.keys import LossBackwardKey, LossForwardKey, describe
from tuned_kernels.runtime import device, torch_internals
from tuned_kernels.runtime.layout import dtype_name
from tuned_kernels.state import current
from tuned_kernels.tuning.tuner import Slot

# Below this many logits, fusing the head of a step saves next to no memory at its peak, and costs a few percent of its
# time, since the host waits for the count of tokens.
_FEWEST_LOGITS = 2**29
# With no more ignored tokens than that, as when each sequence's last has no label, gathering the others costs more.
_TOKENS_FOR_ONE_IGNORED = 512


def reason_to_store(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> str | None:
    """Why a patch should compute this head's logits and keep them, or None if it should fuse the head."""
    if reason := fallback.call_reason(x, weight, bias) or kernel_reason(x.device, _product_dtype(x), len(weight)):
        return reason
    limit = current().limit("head logits", _FEWEST_LOGITS, device.describe(x.device))
    return fallback.SMALL if x.shape[:-1].numel() * len(weight) < limit else None


def meet_keys(x: Tensor, weight: Tensor, formula: Formula) -> None:
    """Have the freeze tune this head both fused and with stored logits, since a later batch may take the other way.

    The two ops share their keys. Stored logits have been scaled and capped by the time that their loss is taken.
    """
    for each in (formula, formula._replace(logit_scale=1.0, softcap=None)):
        _take_slots(x, weight, each)


def _take_slots(x: Tensor, weight: Tensor, formula: Formula) -> None:
    dtype, classes = _product_dtype(x), len(weight)
    if not kernel_reason(x.device, dtype, classes):
        for key in (LossForwardKey, LossBackwardKey):
            current().tuner.slot(key(describe(formula, dtype, classes)), device.describe(x.device))
        for each in (x, weight):
            scaling_slot(each.dtype, x.device)


def scaling_slot(dtype: torch.dtype, place: torch.device) -> Slot | None:
    """That of the kernel which rounds a gradient to this dtype, if it takes one."""
    if dtype.itemsize != 2 or fallback.support_reason(place, dtype):
        return None
    return current().tuner.slot(scaling.ScalingKey(dtype_name(dtype)), device.describe(place))


def compute(formula: Formula, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> Tensor:
    """The loss of a call that has passed `check_head`."""
    dtype = _product_dtype(x)
    for name, operand in (("weight", weight), ("bias", bias)):
        if operand is not None and _product_dtype(operand) != dtype:
            raise TypeError(f"{name} must have the dtype of x, {x.dtype}, or be cast by autocast, got {operand.dtype}")
    if not is_dynamo_compiling():
        x = torch_internals.arrived(x)
    if formula.shards == 1 and (reason := _needs_plain_operators(x, weight, bias, target)):
        fallback.leave_to_torch(OP, reason)
        return reference.loss(formula, F.linear(x, weight, bias), target)

    rows, labels = x.reshape(target.numel(), x.shape[-1]), target.reshape(-1).to(torch.int64, copy=True)
    counted: Any = labels != formula.ignore_index
    count, places = counted.sum(), None
    if _host_may_read(counted) and (kept := int(count)) < len(labels) - len(labels) // _TOKENS_FOR_ONE_IGNORED:
        places = counted.nonzero_static(size=kept)[:, 0]
        rows, labels = rows.index_select(0, places), labels[places]
    needs = [torch.is_grad_enabled() and each is not None and each.requires_grad for each in (x, weight, bias)]
    if any(needs) and not is_dynamo_compiling():
        _take_slots(x, weight, formula)  # even if no backward runs before the freeze
    divisor = count if formula.reduction == "mean" else None
    loss: Tensor = FusedHead.apply(rows, weight, bias, labels, divisor, (formula, dtype, needs))  # type: ignore[no-untyped-call]
    if formula.reduction != "none":
        return loss
    return (loss if places is None else loss.new_zeros(len(counted)).index_copy(0, places, loss)).reshape(target.shape)


def _product_dtype(operand: Tensor) -> torch.dtype:
    """The dtype in which `F.linear` would multiply it."""
    kind = operand.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and operand.dtype is not torch.float64:
        return torch.get_autocast_dtype(kind)
    return operand.dtype


def _needs_plain_operators(*tensors: Tensor | None) -> str | None:
    """The reason, if a transform, a tracer or a tensor subclass must see operators that it knows."""
    if not is_dynamo_compiling():
        return fallback.call_reason(*tensors)
    plain = all(each is None or type(each) in (Tensor, torch.nn.Parameter) for each in tensors)
    return None if plain else fallback.COMPILED


def _host_may_read(tensor: Tensor) -> bool:
    if is_dynamo_compiling() or tensor.is_meta or type(tensor) is not Tensor:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _chunks(*arguments: Any) -> Any:
    return OpaqueChunks(*arguments) if is_dynamo_compiling() else Chunks(*arguments)


class FusedHead(torch.autograd.Function):
    """The formula's loss of `x`, which is (tokens, width). A mean has the `count` of tokens that it is over."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, labels: Tensor, count: Any, call: Any) -> Any:
        formula, dtype, needs = ctx.call = call
        chunks, is_trained = _chunks(formula, dtype, x, weight, bias), needs[1] or needs[2]
        ctx.keeps_logits = is_trained and not is_dynamo_compiling() and len(x) == chunk_tokens(len(x), weight, dtype)
        ctx.is_early = not ctx.keeps_logits and (formula.reduction != "none" or not is_trained)
        if ctx.keeps_logits:
            losses, moments, *prepared = chunks.forward_keeping_logits(labels)
        else:
            losses, moments, *prepared = chunks.forward(needs if ctx.is_early else [False] * 3, labels)
        if not is_dynamo_compiling():
            ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight, bias, labels, count, moments, *prepared)
        if formula.reduction == "none":
            return losses
        return losses.sum() if count is None else losses.sum() / count

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:  # this loss is not in the one that is differentiated
            return (None,) * 6
        x, weight, bias, labels, count, moments, *prepared = ctx.saved_tensors
        prepared = list(prepared)  # torch 2.11's compiler makes it a tuple
        (formula, dtype, needs), is_eager = ctx.call, not is_dynamo_compiling()
        if is_eager:  # a step's memory peaks here, so what has been used goes before the next gradient is allocated
            ctx.maybe_clear_saved_tensors()
        upstream = grad if count is None else grad / count.clamp(min=1)
        if is_eager and (torch.is_grad_enabled() or fallback.tensor_reason(grad)):
            fallback.leave_to_torch(OP, str(fallback.backward_reason(grad)))
            grads = _plain_backward(formula, dtype, needs, x, weight, bias, labels, moments, upstream)
        elif ctx.is_early:
            factor = upstream / early_upstream(formula, dtype)
            operands = [each for each, needed in zip((x, weight, bias), needs, strict=True) if needed]
            grads = [_scaled(prepared.pop(0), factor, like.dtype) for like in operands]
        elif is_eager and ctx.keeps_logits:
            ctx.keeps_logits = False  # a second backward would find their gradient in their place
            chunks = Chunks(formula, dtype, x, weight, bias)
            grad_logits = chunks.overwrite(prepared.pop(), labels, moments, upstream)
            del labels, count, moments, upstream
            grads = chunks.backward_from(needs, grad_logits)
        else:
            grads = _chunks(formula, dtype, x, weight, bias).backward(needs, labels, moments, upstream)
        remaining = iter(grads)
        return *(next(remaining) if needed else None for needed in needs), None, None, None


def _scaled(grad: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """In one pass, with no fp32 copy. `factor` is a scalar, or has one entry for each row."""
    factor = factor[:, None] if factor.ndim else factor
    if is_dynamo_compiling():
        return (grad * factor).to(dtype)
    fits = not factor.ndim and grad.numel() and grad.dtype is factor.dtype is torch.float32
    if fits and not fallback.call_reason(grad, factor) and (slot := scaling_slot(dtype, grad.device)):
        return slot.runner(OP, False)(grad, factor)  # type: ignore[no-any-return]
    return scaling.scaled(grad, factor, dtype)


def _plain_backward(formula: Formula, dtype: torch.dtype, needs: Needs, *tensors: Any) -> list[Tensor]:
    """In operators that autograd and vmap can follow. All the logits exist at once."""
    x, weight, bias = (None if each is None else each.to(dtype) for each in tensors[:3])
    assert x is not None and weight is not None
    labels, moments, upstream = tensors[3:]
    grad = reference.backward(None, F.linear(x, weight, bias), labels, moments, upstream, formula)
    grads = (grad @ weight if needs[0] else None, grad.T @ x if needs[1] else None, grad.sum(0) if needs[2] else None)
    return [each for each in grads if each is not None]
