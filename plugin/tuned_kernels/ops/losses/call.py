"""The loss of stored logits: its bound call, its route, and its autograd nodes."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tuned_kernels.dispatch import fallback, in_place
from tuned_kernels.dispatch.fallback import leave_to_torch
from tuned_kernels.dispatch.site import Bound, BoundBackward, CallSite
from tuned_kernels.dispatch.verified import VerifiedBackward
from tuned_kernels.ops.losses import reference
from tuned_kernels.ops.losses.formula import Formula, check
from tuned_kernels.ops.losses.keys import LossBackwardKey, LossForwardKey, describe
from tuned_kernels.runtime import device, torch_internals
from tuned_kernels.runtime.layout import VECTOR_BYTES
from tuned_kernels.state import current
from tuned_kernels.tuning.tuner import Slot

OP = "cross_entropy"
FIXED_DIMS = (1, 0)  # of the logits and the target
_MOST_CLASSES = 2**30  # the kernels count columns in 32 bits
# A step with fewer logits than this is usually bound by the host. Inside one, beside an H100, our launches from Python
# cost the host 0.7 ms more than PyTorch's do, and the GPU time that they save is hidden.
_FEWEST_LOGITS = 3 * 2**25
_FEWEST_NARROW_LOGITS = 3 * 2**27  # where the stock loss stays in 16 bits, and so has a quarter as much to save


def kernel_reason(place: torch.device, dtype: torch.dtype, classes: int) -> str | None:
    """Why no kernel takes such logits."""
    if classes > _MOST_CLASSES:
        return f"kernels take up to {_MOST_CLASSES} classes"
    return fallback.support_reason(place, dtype)


def bind(
    formula: Formula, logits: Tensor, target: Tensor, patch: str | None = None, small_dtype: torch.dtype | None = None
) -> Bound | str:
    """A `patch` allows the in-place edits that stock code allows.

    With a `small_dtype`, a small call is PyTorch's cross-entropy in that dtype, so the formula must be one that it has.
    """
    check(formula, logits, target)
    dtype, classes = logits.dtype, logits.shape[-1]
    if reason := kernel_reason(logits.device, dtype, classes):
        return reason
    state, where = current(), device.describe(logits.device)
    if state.routing.batch_invariant and classes * dtype.itemsize % VECTOR_BYTES:
        return fallback.UNALIGNED

    rows = describe(formula, dtype, classes)
    forward = state.tuner.slot(LossForwardKey(rows), where)
    kernel: Bound = functools.partial(_infer, formula, forward)
    if logits.requires_grad and torch.is_grad_enabled():
        expected = [(dtype, classes), (target.dtype, None), (torch.float32, 2), (torch.float32, None)]
        bound = OP, state.tuner.slot(LossBackwardKey(rows), where), expected
        if patch:
            backward = VerifiedBackward(*bound, patch, upstream=3, scalars=(formula, False))
            kernel = functools.partial(_watched, formula, forward, backward)
        else:
            kernel = functools.partial(_apply, (formula, forward, BoundBackward(*bound), False))
    is_narrow = small_dtype and small_dtype.itemsize == 2 and not torch.is_autocast_enabled(logits.device.type)
    fewest = _FEWEST_NARROW_LOGITS if is_narrow else _FEWEST_LOGITS
    limit = state.limit("loss logits", fewest, where) if small_dtype else 0

    def call(logits: Tensor, target: Tensor) -> Any:
        if target.shape != logits.shape[:-1]:
            return leave_to_torch(OP, "target does not have the shape of logits without its last dimension")
        if not (elements := logits.numel()):
            return leave_to_torch(OP, fallback.EMPTY)
        target = target.contiguous()  # stock code saves a copy of strided labels, so backward must not read them
        if elements >= limit:
            return kernel(logits, target)
        leave_to_torch(OP, fallback.SMALL)
        return _small_loss(formula, logits if small_dtype is dtype else logits.to(small_dtype), target)

    # Small calls are watched too: a warm-up may have no others, and a later large one must allow the same edits.
    return in_place.allowing_edits(patch, call, (logits, target)) if patch else call


def _small_loss(formula: Formula, logits: Tensor, target: Tensor) -> Tensor:
    assert formula.ignore_index is not None
    loss = F.cross_entropy(
        logits if logits.ndim == 2 else logits.reshape(-1, logits.shape[-1]),
        target if target.ndim == 1 else target.reshape(-1),
        ignore_index=formula.ignore_index,
        reduction=formula.reduction,
        label_smoothing=formula.label_smoothing,
    )
    return loss.reshape(target.shape) if formula.reduction == "none" else loss


def patch_site(patch: str, small_dtype: torch.dtype | None = None) -> CallSite:
    """For a patch of code that saves neither operand as it is. The site's constants are a `Formula`."""
    return CallSite(OP, functools.partial(bind, patch=patch, small_dtype=small_dtype), FIXED_DIMS)


serve = CallSite(OP, bind, FIXED_DIMS).call


def in_torch(formula: Formula, logits: Tensor, target: Tensor) -> Tensor:
    """The loss of a valid call that no kernel takes. Other ranks may run the kernels: the collectives are the same."""
    if formula.shards == 1:
        return reference.loss(formula, logits, target)
    loss: Tensor = _ShardedLoss.apply(formula, logits, target)[0]  # type: ignore[no-untyped-call]
    return loss


def _infer(formula: Formula, forward: Slot, logits: Tensor, target: Tensor) -> Any:
    return forward.runner(OP)(logits, target, formula)[0]


def _watched(formula: Formula, forward: Slot, backward: VerifiedBackward, logits: Tensor, target: Tensor) -> Any:
    if not backward.can_verify(forward):
        return _apply((formula, forward, backward, False), logits.clone(), target.clone())
    # A view keeps its memory if the logits are given other `.data`. A checksum holds only for rows that start alike.
    return _apply((formula, forward, backward, True), logits.view_as(logits), target)


_Kernels = tuple[Formula, Slot, Any, bool]  # the formula, its two directions, and whether the operands are watched


class TunedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: _Kernels, logits: Tensor, target: Tensor) -> Any:
        formula, forward, _, is_watched = ctx.kernels = kernels
        checksums = logits.new_empty(2 * target.numel(), dtype=torch.int64) if is_watched else None
        loss, moments, divisor = forward.runner(OP)(logits, target, formula, checksums)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(logits, target, moments, divisor, checksums)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:  # this loss is not in the one that is differentiated
            return None, None, None
        (formula, _, backward, is_watched), (*saved, divisor, checksums) = ctx.kernels, ctx.saved_tensors
        upstream = grad / divisor if formula.reduction == "mean" else grad
        if is_watched:
            return None, backward.run_verified((*saved, upstream), checksums), None
        return None, backward.run((*saved, upstream), formula, False), None


_apply = torch_internals.bare_apply(TunedLoss)


class _ShardedLoss(torch.autograd.Function):
    """`TunedLoss` on the references, in the form that torch.compile and torch.func can follow."""

    @staticmethod
    def forward(formula: Formula, logits: Tensor, target: Tensor) -> Any:
        return reference.forward(None, logits, target, formula)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.formula = inputs[0]
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(*inputs[1:], *output[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> Any:
        logits, target, moments, divisor = ctx.saved_tensors
        upstream = grad / divisor if ctx.formula.reduction == "mean" else grad
        return None, reference.backward(None, logits, target, moments, upstream, ctx.formula), None
