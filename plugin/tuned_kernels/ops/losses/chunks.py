"""The fused head's loop over chunks of tokens: PyTorch's matrix products, with the loss's kernels between them."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.dispatch import fallback
from tuned_kernels.ops.losses import reference
from tuned_kernels.ops.losses.call import kernel_reason
from tuned_kernels.ops.losses.formula import Formula
from tuned_kernels.ops.losses.keys import LossBackwardKey, LossForwardKey, describe
from tuned_kernels.runtime import device, modes
from tuned_kernels.state import current
from tuned_kernels.tuning.trials import Run

OP = "linear_cross_entropy"
_CHUNK_BYTES = 2**31
_LEAST_CHUNK_BYTES = 2**30
# cuBLAS is seven times slower unless both the stride and the length of a row are whole vectors. So rows of logits are
# padded, and the few classes after the last whole vector get small products of their own.
_ROW_MULTIPLE, _CLASS_MULTIPLE = 64, 8
_TILE_TOKENS = 256  # a chunk is whole tiles of a matrix product

Needs = Sequence[bool]  # whether x, the weight and the bias need a gradient


def chunk_tokens(tokens: int, weight: Tensor, dtype: torch.dtype) -> int:
    """It depends only on what all ranks share, since each chunk has a collective.

    Several chunks need an fp32 sum of the weight's gradient. They are smaller by what that takes beyond a 16-bit one,
    so that more tokens do not raise the peak, but no smaller than the rounded gradient, which later takes their room.
    Each chunk reads and writes the sum. That is cheap for a narrow weight, whose chunks shrink to twice the sum's size.
    """
    most, row_bytes = current().routing.limits.get("head chunk bytes", _CHUNK_BYTES), _padded(weight) * dtype.itemsize
    if tokens * row_bytes <= most:
        return max(tokens, 1)
    beyond = weight.numel() * max(4 - dtype.itemsize, 0)
    rows = min(max(most - beyond, beyond), most, max(8 * weight.numel(), _LEAST_CHUNK_BYTES)) // row_bytes
    return rows // _TILE_TOKENS * _TILE_TOKENS or max(rows, 1)


def early_upstream(formula: Formula, dtype: torch.dtype) -> float:
    """The upstream gradient that stands in for the true one in gradients that are computed during forward.

    In fp16 small probabilities would underflow, which a loss scale is there to prevent. So it is the largest power of
    two with which no logits could give an overflow.
    """
    if dtype is not torch.float16:
        return 1.0
    largest_log_sum = (formula.softcap or 65504 * formula.logit_scale) + 64
    largest_entry = (formula.logit_scale or 1) * (1 + 2 * formula.z_loss * largest_log_sum)
    return 2.0 ** math.floor(math.log2(2**15 / largest_entry))


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class Chunks:
    """One pass over the tokens of a head. `x` is (tokens, width), and the products are taken in `dtype`."""

    def __init__(self, formula: Formula, dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self._formula, self._dtype = formula._replace(reduction="none"), dtype
        self._operands = (x, weight, bias)
        self._x, self._weight, self._bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        size = chunk_tokens(len(x), weight, dtype)
        self._parts = [slice(start, start + size) for start in range(0, len(x), size)]
        whole = len(weight) // _CLASS_MULTIPLE * _CLASS_MULTIPLE
        self._class_parts = [slice(whole), slice(whole, None)] if 0 < whole < len(weight) else [slice(None)]

    def forward(self, needs: Needs, labels: Tensor) -> list[Tensor]:
        """Each token's loss, its moments, and in fp32 the needed gradients of `early_upstream` times the losses."""
        summarize, tokens, dtype = self._runner(LossForwardKey, labels), len(self._x), wide(self._dtype)
        losses, moments = self._x.new_empty(tokens, dtype=dtype), self._x.new_empty((tokens, 2), dtype=dtype)
        grads = self._new_grads(needs, widened=True)
        upstream = losses.new_full((), early_upstream(self._formula, self._dtype))
        differentiate = self._runner(LossBackwardKey, labels) if any(needs) else None
        for part in self._parts:
            logits, own = self._logits(part), labels[part]
            losses[part], moments[part], _ = summarize(logits, own, self._formula)
            if differentiate:
                self._add_to(grads, part, differentiate(logits, own, moments[part], upstream, self._formula, True))
            del logits  # before the next chunk's are allocated
        return [losses, moments, *(each for each in grads if each is not None)]

    def backward(self, needs: Needs, labels: Tensor, moments: Tensor, upstream: Tensor) -> list[Tensor]:
        """The needed gradients, for which each chunk's logits are computed again."""
        grads, upstream = self._new_grads(needs, widened=False), upstream.expand(len(self._x))
        for part in self._parts:
            self._add_to(grads, part, self.overwrite(self._logits(part), labels[part], moments[part], upstream[part]))
        return self._rounded(grads)

    def forward_keeping_logits(self, labels: Tensor) -> list[Tensor]:
        """Of a single chunk: each token's loss, its moments, and the logits."""
        logits = self._logits(self._parts[0])
        losses, moments, _ = self._runner(LossForwardKey, labels)(logits, labels, self._formula)
        return [losses, moments, logits]

    def overwrite(self, logits: Tensor, labels: Tensor, moments: Tensor, upstream: Tensor) -> Any:
        """The gradient of a chunk's logits, in their place. A saved-tensor hook may have changed any dtype."""
        arguments = (logits.to(self._dtype), labels, moments.to(wide(self._dtype)), upstream.to(wide(self._dtype)))
        return self._runner(LossBackwardKey, labels)(*arguments, self._formula, True)

    def backward_from(self, needs: Needs, grad_logits: Tensor) -> list[Tensor]:
        """The needed gradients of a single chunk."""
        grads = self._new_grads(needs, widened=False)
        self._add_to(grads, self._parts[0], grad_logits)
        return self._rounded(grads)

    def _rounded(self, grads: list[Tensor | None]) -> list[Tensor]:
        pairs = zip(grads, self._operands, strict=True)
        return [grad.to(like.dtype) for grad, like in pairs if grad is not None and like is not None]

    def _runner(self, key: type[LossForwardKey | LossBackwardKey], labels: Tensor) -> Run:
        """A call is counted once, in its forward, unless its backward falls back."""
        place, classes, is_forward = self._x.device, len(self._weight), key is LossForwardKey
        reason = fallback.call_reason(*self._operands, labels) or kernel_reason(place, self._dtype, classes)
        if reason is None and self._parts:
            slot = current().tuner.slot(key(describe(self._formula, self._dtype, classes)), device.describe(place))
            return slot.runner(OP, is_forward)
        if is_forward or (reason and not kernel_reason(place, self._dtype, classes)):
            fallback.leave_to_torch(OP, reason or "no token is counted")
        return functools.partial(reference.forward if is_forward else reference.backward, None)

    def _logits(self, part: slice) -> Tensor:
        x = self._x[part]
        logits = x.new_empty((len(x), _padded(self._weight)))[:, : len(self._weight)]
        for classes in self._class_parts:
            if self._bias is None:
                torch.mm(x, self._weight[classes].T, out=logits[:, classes])
            else:
                torch.addmm(self._bias[classes], x, self._weight[classes].T, out=logits[:, classes])
        return logits

    def _new_grads(self, needs: Needs, widened: bool) -> list[Tensor | None]:
        """A gradient is in fp32 if it is yet to be scaled, is a sum of parts, or is for an fp32 operand."""
        grads: list[Tensor | None] = [None] * 3
        summed = (len(self._class_parts) > 1, len(self._parts) > 1, True)
        for place, (operand, is_summed) in enumerate(zip(self._operands, summed, strict=True)):
            if needs[place] and operand is not None:
                dtype = wide(self._dtype) if widened or is_summed or operand.dtype != self._dtype else self._dtype
                new = operand.new_empty if self._parts and place < 2 else operand.new_zeros
                grads[place] = new(operand.shape, dtype=dtype)
        return grads

    def _add_to(self, grads: list[Tensor | None], part: slice, grad_logits: Tensor) -> None:
        grad_x, grad_weight, grad_bias = grads
        for classes in self._class_parts:
            if grad_x is not None:
                _multiply(grad_x[part], grad_logits[:, classes], self._weight[classes], accumulate=bool(classes.start))
            if grad_weight is not None:
                _multiply(grad_weight[classes], grad_logits[:, classes].T, self._x[part], accumulate=part.start > 0)
        if grad_bias is not None:
            grad_bias += grad_logits.sum(0, dtype=grad_bias.dtype)


def _padded(weight: Tensor) -> int:
    return -(-len(weight) // _ROW_MULTIPLE) * _ROW_MULTIPLE


def _multiply(out: Tensor, left: Tensor, right: Tensor, accumulate: bool) -> None:
    """Write or add the product into `out`, which may be fp32 where the factors are not."""
    options: dict[str, Any] = {}
    if out.dtype != left.dtype and out.is_cuda:
        options["out_dtype"] = out.dtype
    else:
        left, right = left.to(out.dtype), right.to(out.dtype)
    if not accumulate:
        torch.mm(left, right, out=out, **options)
    elif options and modes.any_mode():  # torch's counter of operations fails on an addmm with `out_dtype`
        out += torch.mm(left, right, **options)
    else:
        torch.addmm(out, left, right, out=out, **options)
