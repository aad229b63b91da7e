"""The two bound calls around the experts' products, and their autograd nodes.

The nodes save only tensors that nobody else holds, so a caller may edit its own in place before the backward.
"""

from typing import Any

import torch
from torch import Tensor

from tuned_kernels.dispatch import fallback
from tuned_kernels.dispatch.fallback import leave_to_torch
from tuned_kernels.dispatch.site import Bound, BoundBackward, CallSite
from tuned_kernels.ops.experts import reference
from tuned_kernels.ops.experts.keys import OP, CombineKey, Mixture, SortKey, SpreadKey
from tuned_kernels.runtime import device, torch_internals
from tuned_kernels.runtime.layout import dtype_name
from tuned_kernels.state import current
from tuned_kernels.tuning.tuner import Slot

_WIDEST = 2**20  # so that a row's chunks fit the second axis of a grid
_MOST_ROWS = 2**31 - 1  # a place is an int32
_SHAPES = "the tokens, the ids and the weights are not matrices with a row for each token"


def bind_sort(expert_count: int, tokens: Tensor, ids: Tensor | None, weights: Tensor | None) -> Bound | str:
    """The bound call takes these three operands, and returns what `Sort.run` does. It only checks the weights."""
    if ids is None or weights is None or not tokens.ndim == ids.ndim == weights.ndim == 2:
        return _SHAPES
    if reason := fallback.support_reason(tokens.device, tokens.dtype, weights.dtype):
        return reason
    if ids.dtype not in (torch.int32, torch.int64) or not tokens.device == ids.device == weights.device:
        return "the ids are not int32 or int64, or the operands are on several devices"
    width, top_k = tokens.shape[1], ids.shape[1]
    if not (1 <= width <= _WIDEST and top_k >= 1 and type(expert_count) is int and expert_count >= 1):
        return f"kernels take 1 to {_WIDEST} columns, and at least one expert for each token"

    tuner, where, dtype = current().tuner, device.describe(tokens.device), dtype_name(tokens.dtype)
    mixture = Mixture(width, top_k, dtype, dtype)
    forward, backward = tuner.slot(SortKey(mixture, dtype_name(ids.dtype)), where), None
    if torch.is_grad_enabled() and tokens.requires_grad:
        expected = [(tokens.dtype, width), (torch.int32, top_k), (None, None)]
        backward = BoundBackward(OP, tuner.slot(CombineKey(mixture), where), expected)

    def call(tokens: Tensor, ids: Tensor, weights: Tensor) -> Any:
        count = tokens.shape[0]
        if not ids.shape == weights.shape == (count, top_k):
            return leave_to_torch(OP, _SHAPES)
        if not 0 < count * top_k <= _MOST_ROWS:
            return leave_to_torch(OP, f"there are over {_MOST_ROWS} rows" if count else fallback.EMPTY)
        if backward:
            return _apply_sort((forward, backward, expert_count), tokens, ids)
        return forward.runner(OP)(tokens, ids, expert_count)

    return call


def combine(rows: Tensor, places: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    """Each token's weighted sum of its rows. The places and the weights are a sort's, and `dtype` its tokens'."""
    tokens: Tensor | None = _COMBINE.call(dtype, rows, places, weights)
    return reference.weighted_sum(rows, places, weights.clone(), dtype) if tokens is None else tokens


def _bind_combine(dtype: torch.dtype, rows: Tensor, places: Tensor, weights: Tensor) -> Bound | str:
    if reason := fallback.support_reason(rows.device, rows.dtype):
        return reason
    if rows.device != places.device or rows.ndim != 2 or not 1 <= rows.shape[1] <= _WIDEST:
        return f"the experts' results are not rows of 1 to {_WIDEST} columns on the tokens' device"
    tuner, where, width, top_k = current().tuner, device.describe(rows.device), rows.shape[1], places.shape[1]
    mixture = Mixture(width, top_k, *map(dtype_name, (dtype, rows.dtype, weights.dtype)))
    forward, kernels = tuner.slot(CombineKey(mixture), where), None
    if torch.is_grad_enabled() and (rows.requires_grad or weights.requires_grad):
        expected = [(dtype, width), (torch.int32, top_k), (weights.dtype, top_k), (rows.dtype, width)]
        kernels = forward, BoundBackward(OP, tuner.slot(SpreadKey(mixture, weights.requires_grad), where), expected)

    def call(rows: Tensor, places: Tensor, weights: Tensor) -> Any:
        if rows.shape[0] != places.numel():
            return leave_to_torch(OP, "the experts' results are not one for each row")
        if kernels:
            return _apply_combine(kernels, rows, places, weights.clone(memory_format=torch.contiguous_format))
        return forward.runner(OP, False)(rows, places, weights)

    return call


_COMBINE = CallSite(OP, _bind_combine)


class TunedSort(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: tuple[Slot, BoundBackward, int], tokens: Tensor, ids: Tensor) -> Any:
        forward, ctx.bound, expert_count = kernels
        ctx.set_materialize_grads(False)
        results = forward.runner(OP)(tokens, ids, expert_count)
        ctx.save_for_backward(results[1])
        return results

    @staticmethod
    def backward(ctx: Any, grad_rows: Tensor | None, *_: None) -> Any:
        return None, None if grad_rows is None else ctx.bound.run((grad_rows, *ctx.saved_tensors, None)), None


class TunedCombine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: tuple[Slot, BoundBackward], rows: Tensor, places: Tensor, weights: Tensor) -> Any:
        forward, ctx.bound = kernels
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(places, weights, rows if weights.requires_grad else None)
        return forward.runner(OP, False)(rows, places, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return None, None, None, None
        grad_rows, grad_weights = ctx.bound.run((grad, *ctx.saved_tensors))
        return None, grad_rows, None, grad_weights


_apply_sort = torch_internals.bare_apply(TunedSort)
_apply_combine = torch_internals.bare_apply(TunedCombine)
