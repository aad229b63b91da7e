"""A norm's bound call: its keys, its route, and its autograd node."""

import functools
import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.dispatch import dtensor, fallback, in_place
from tuned_kernels.dispatch.fallback import leave_to_torch
from tuned_kernels.dispatch.site import Bound, BoundBackward, CallSite
from tuned_kernels.dispatch.verified import VerifiedBackward
from tuned_kernels.ops.norms import reference
from tuned_kernels.ops.norms.formula import OPS, Formula, check, describe
from tuned_kernels.ops.norms.kernels.record import WEIGHT
from tuned_kernels.ops.norms.keys import Norm, NormBackwardKey, NormForwardKey
from tuned_kernels.ops.norms.launch import keeps_record, wants_edges
from tuned_kernels.runtime import device, torch_internals
from tuned_kernels.runtime.modes import hook_may_change_tensors, saved_tensor_hooks
from tuned_kernels.state import current
from tuned_kernels.tuning.tuner import Slot

_WIDEST = 2**18
_MOST_GROUPS = 2**15  # with the segments of wide groups, they must fit a grid's second axis
# Below this many elements, a launch from Python costs the host more than the kernel saves the GPU. The limit is a
# compromise between hosts: a slow one pays up to 190 µs for a call through Triton, forward plus backward.
_FEWEST_ELEMENTS = 6 * 2**20
# A LayerNorm competes with a stock one that is fused already, so it gains only where the GPU bounds the step. A step's
# work on the GPU grows with its tokens times the square of its width, so a narrow model gets there with more elements.
_FEWEST_WORK, _MOST_SMALL_ELEMENTS = 9 * 2**30, 12 * 2**20
# Query heads are together up to twice as wide as their model, so their norm is that much larger in a step as small.
# Key heads are not, and only the count of tokens tells the two apart.
_WIDEST_HEAD = 256
_FEWEST_TOKENS = 6144
_COLUMNS_OUTSIDE = "the input's last dimension is not innermost, and the output must be alike"

_rms_norm, _fused_rms_norm, _layer_norm = map(torch_internals.operator, ("rms_norm", "_fused_rms_norm", "layer_norm"))


def bind(
    formula: Formula,
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    other: Tensor | None = None,
    *,
    keeps_order: bool = False,
    patch: str | None = None,
    saved_by_stock: Collection[int] = (),
) -> Bound | str:
    """The bound call takes these four operands. Its caller sees to it that `other` has the shape of `x`.

    Its result is contiguous or, with `keeps_order`, lies in memory as `x` does. The kernels of a `patch` watch
    for writes to each operand whose index is not in `saved_by_stock`.
    """
    check(formula, x, weight, bias, other)
    operands = [each for each in (x, weight, bias, other) if each is not None]
    if reason := fallback.support_reason(x.device, formula.out_dtype, *(each.dtype for each in operands)):
        return reason
    if any(isinstance(each, dtensor.types()) for each in operands):
        local = CallSite(formula.op, functools.partial(bind, patch=patch, saved_by_stock=saved_by_stock))
        return functools.partial(_on_shards, formula, local if patch else None)
    norm = describe(formula, x, weight, bias, other)
    if not (1 <= norm.width <= _WIDEST and 1 <= norm.groups <= _MOST_GROUPS and x.shape[-1] < 2**26):
        return f"kernels take 1 to {_WIDEST} columns, in up to {_MOST_GROUPS} groups"
    state, where = current(), device.describe(x.device)
    if state.routing.batch_invariant and wants_edges(norm):
        return fallback.UNALIGNED

    op, eps, shape = formula.op, float(formula.eps), (norm.width,)
    forward = state.tuner.slot(NormForwardKey(norm), where)
    needs = [torch.is_grad_enabled() and each is not None and each.requires_grad for each in (x, weight, bias, other)]
    backward: BoundBackward | None = None
    if any(needs):
        slot = state.tuner.slot(NormBackwardKey(norm, weight_grad=needs[1], bias_grad=needs[2]), where)
        bound = op, slot, _saved_and_upstream(norm)
        backward = VerifiedBackward(*bound, patch, upstream=3, scalars=(eps,)) if patch else BoundBackward(*bound)
    read = [index for index, each in {0: x, 1: weight, 3: other}.items() if patch and backward and each is not None]
    watched = sum(1 << index for index in read if index not in saved_by_stock)
    usual: _Kernels = op, forward, backward, eps, watched
    # Stock code that saves contiguous rows as they are may save a copy of strided ones.
    strided: _Kernels = op, forward, backward, eps, watched | sum(1 << index for index in read if index != 1)
    kernel, has_record = _apply if backward else _infer, keeps_record(norm)
    is_short = bias is None and other is None  # autograd takes time for each argument

    limit, casts, copies_weight = routing_limit(formula, norm, x), norm.x != norm.y, watched & WEIGHT.value
    limit_of_heads = 2 * limit if norm.width <= _WIDEST_HEAD else 0
    fewest_tokens = state.limit("norm tokens", _FEWEST_TOKENS, where)
    calls, small, centered = state.journal.calls, (op, fallback.SMALL), norm.kind == "layer"
    is_fused = x.is_cuda and not centered  # so `rms_norm` would only pass the call on, which takes a microsecond

    def call(x: Tensor, weight: Any = None, bias: Any = None, other: Any = None, kernels: _Kernels = usual) -> Any:
        if not (elements := x.numel()):
            return leave_to_torch(op, fallback.EMPTY)
        if not ((is_contiguous := x.is_contiguous()) and (other is None or other.is_contiguous())):
            kernels = strided
            if keeps_order and not is_contiguous and (order := _order_in_memory(x)):
                if order[-1] != x.ndim - 1:
                    return leave_to_torch(op, _COLUMNS_OUTSIDE)
                y = call(x.permute(order), weight, bias, None if other is None else other.permute(order), strided)
                return y.permute([order.index(axis) for axis in range(x.ndim)])
        is_small = elements < limit or (elements < limit_of_heads and math.prod(x.shape[:-2]) < fewest_tokens)
        # A hook may hand a saved tensor back in another dtype, which the backward of PyTorch's fused norm refuses.
        if is_small and not (saved_tensor_hooks(False) and hook_may_change_tensors()):
            calls[small] += 1
            # PyTorch's backward verifies nothing, so it gets a copy of what the kernels would watch.
            x = x.float() if casts else x.clone() if kernels[4] & 1 else x
            weight = weight.clone() if copies_weight else weight
            if is_fused and (is_contiguous or x.is_contiguous()):
                return _fused_rms_norm(x, shape, weight, eps)[0]
            return _layer_norm(x, shape, weight, bias, eps) if centered else _rms_norm(x, shape, weight, eps)
        if kernels[4] and not (has_record and kernels[2].can_verify(forward)):
            return _on_copies(kernels, x, weight, bias, other)
        return kernel(kernels, x, weight) if is_short else kernel(kernels, x, weight, bias, other)

    return call


_SITES = {op: CallSite(op, lambda constants, *operands: bind(constants[0], *operands), (1,), True) for op in OPS}


def compute(formula: Formula, x: Any, weight: Any = None, bias: Any = None, other: Any = None) -> Any:
    """The norm's result, from PyTorch if no kernel takes the call. Raises if the call is not valid."""
    alike = isinstance(x, Tensor) and isinstance(other, Tensor) and not (x.is_nested or other.is_nested)
    result = _SITES[formula.op].call((formula, alike and other.shape == x.shape), x, weight, bias, other)
    return on_torch(formula, x, weight, bias, other) if result is None else result


def on_torch(formula: Formula, x: Any, weight: Any = None, bias: Any = None, other: Any = None) -> Any:
    check(formula, x, weight, bias, other)
    normalize = functools.partial(reference.normalize, describe(formula, x, weight, bias, other))
    if x.is_nested and x.layout is torch.strided:  # has too few operators for the formula
        others = [None] * x.size(0) if other is None else other.unbind()
        parts = [normalize(part, weight, bias, own, formula.eps) for part, own in zip(x.unbind(), others, strict=True)]
        y, total = (
            torch.nested.as_nested_tensor(list(each)) if each[0] is not None else None
            for each in zip(*parts, strict=True)
        )
    else:
        y, total = normalize(x, weight, bias, other, formula.eps)
    return y if total is None else (y, total)


def patch_site(op: str, patch: str) -> CallSite:
    """For a patch of code that saves none of its operands as they are. The site's constants are a `Formula`."""

    def bind_patch(formula: Formula, *operands: Any) -> Bound | str:
        bound = bind(formula, *operands, patch=patch)
        return bound if isinstance(bound, str) else in_place.allowing_edits(patch, bound, operands)

    return CallSite(op, bind_patch, takes_dtensors=True)


def fewest_elements(place: torch.device, norm: Norm | None = None) -> int:
    """The size under which a call that PyTorch has a fused operator for stays with it; with no `norm`, the least."""
    narrow = min(_FEWEST_WORK // norm.width, _MOST_SMALL_ELEMENTS) if norm and norm.kind == "layer" else 0
    return current().limit("norm elements", max(narrow, _FEWEST_ELEMENTS), device.describe(place))


def autocast_widens(op: str, x: Tensor) -> bool:
    """Whether PyTorch's operator would run in fp32 here."""
    kind = "cuda" if x.is_cuda else "cpu"
    return torch.is_autocast_enabled(kind) and torch_internals.autocasts_to_fp32(op, kind)


def routing_limit(formula: Formula, norm: Norm, x: Tensor) -> int:
    """The size under which such a call goes to PyTorch's fused operator, or 0 if there is none for it.

    That operator takes one dtype throughout. A 16-bit input among fp32 weights is cast for it, which halves the limit.
    """
    plain = norm.kind != "l2" and norm.fusion == "none" and not norm.zero_centered and norm.groups == 1
    if not plain or any(dtype not in (None, norm.y) for dtype in (norm.weight, norm.bias)):
        return 0
    if norm.y == "float32":
        return fewest_elements(x.device, norm) // (1 if norm.x == norm.y else 2)
    return fewest_elements(x.device, norm) if norm.x == norm.y and not autocast_widens(formula.op, x) else 0


def _order_in_memory(x: Tensor) -> list[int] | None:
    """The axes from the outermost to the innermost, or None if they are in that order already."""
    last, strides = x.ndim - 1, x.stride()
    innermost = strides[last] in (1, min(strides))
    order = sorted(range(x.ndim), key=lambda axis: 0 if axis == last and innermost else -strides[axis])
    return None if 0 in strides or order == sorted(order) else order


def _on_shards(
    formula: Formula, patch: CallSite | None, x: Any, weight: Any = None, bias: Any = None, other: Any = None
) -> Any:
    """Ranks must not differ in whether they communicate, so a shard is never handed back to the caller.

    A patch has a site of its own for the shards, so that they are watched as any of its operands are.
    """
    if not dtensor.runs_locally((x, other), (weight, bias)):
        return leave_to_torch(formula.op, fallback.DTENSOR)

    def on_local(x: Tensor, other: Any, weight: Any, bias: Any) -> Any:
        operands = x, weight, bias, other
        if patch is None:
            return compute(formula, *operands)
        y = patch.call(formula, *operands)
        return on_torch(formula, *(each if each is None else each.clone() for each in operands)) if y is None else y

    return dtensor.on_shards(on_local, (x, other), (weight, bias))


def _saved_and_upstream(norm: Norm) -> list[tuple[torch.dtype | None, int | None]]:
    dtypes = (norm.total or norm.x, norm.weight, norm.total or norm.other, norm.y)
    rows = [(getattr(torch, dtype) if dtype else None, norm.groups * norm.width) for dtype in dtypes]
    return [*rows, (torch.float32, None)]


# The op's name, its two directions, eps, and a bit for each operand that a patch watches.
_Kernels = tuple[str, Slot, Any, float, int]


def _infer(kernels: _Kernels, x: Tensor, weight: Any, bias: Any = None, other: Any = None) -> Any:
    op, forward, _, eps, _ = kernels
    y, total, _, _ = forward.runner(op)(x, weight, bias, other, eps)
    return y if total is None else (y, total)


def _on_copies(kernels: _Kernels, *operands: Any) -> Any:
    """Where the kernels cannot watch an operand, backward gets a copy of it."""
    copies = [each.clone() if kernels[4] >> index & 1 else each for index, each in enumerate(operands)]
    return _apply((*kernels[:4], 0), *copies)


class TunedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: _Kernels, x: Tensor, weight: Any, bias: Any = None, other: Any = None) -> Any:
        op, forward, _, eps, watched = ctx.kernels = kernels
        y, total, moments, record = forward.runner(op)(x, weight, bias, other, eps, watched)
        ctx.set_materialize_grads(False)
        if total is None:
            ctx.save_for_backward(x, weight, other, moments, record)
            return y
        ctx.save_for_backward(total, weight, None, moments, None)
        return y, total

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor | None, *grad_total: Tensor | None) -> Any:
        if grad_y is None:  # the output is not in the loss, so the weights get no gradient, not a zero one
            passed = grad_total[0] if grad_total else None
            return None, passed, None, None, passed
        _, _, backward, eps, watched = ctx.kernels
        x, weight, other, moments, record = ctx.saved_tensors
        if grad_total:
            other = torch.zeros_like(x) if grad_total[0] is None else grad_total[0]
        tensors = x, weight, other, grad_y, moments
        return None, *(backward.run_verified(tensors, watched, record) if watched else backward.run(tensors, eps))


_apply = torch_internals.bare_apply(TunedNorm)
