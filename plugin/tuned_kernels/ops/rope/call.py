"""Rotary's bound call: its keys, its layouts, and its route."""

import functools
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.dispatch import dtensor, fallback
from tuned_kernels.dispatch.fallback import leave_to_torch
from tuned_kernels.dispatch.site import Bound, BoundBackward, CallSite
from tuned_kernels.ops.rope import layouts, nodes, reference
from tuned_kernels.ops.rope.formula import OP, Formula, check, check_broadcast, describe, with_axis
from tuned_kernels.ops.rope.keys import RotaryBackwardKey, RotaryForwardKey
from tuned_kernels.ops.rope.layouts import geometry
from tuned_kernels.runtime import device
from tuned_kernels.state import current

_WIDEST = 2**20
_MOST_LAYOUTS = 64  # that one bound call keeps; a step needs one for each token count


def bind(
    formula: Formula, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, in_attention: bool = False
) -> Bound | str:
    """The bound call takes these four operands, and returns the pair of results. The second is None if `k` is.

    `in_attention` says that later calls get their inputs as this one did, so that its graph speaks for theirs.
    No call is too small for the kernel, since PyTorch needs five launches or more for each input.
    """
    check(formula, q, k, cos, sin)
    operands = [each for each in (q, k, cos, sin) if each is not None]
    if reason := fallback.support_reason(q.device, formula.q_dtype, formula.k_dtype, *(x.dtype for x in operands)):
        return reason
    if any(isinstance(each, dtensor.types()) for each in operands):
        return functools.partial(_on_shards, formula)
    if reason := _unsupported(q, k, cos, sin):
        return reason

    rotation, tuner, where = describe(formula, q, k, cos), current().tuner, device.describe(q.device)
    forward, kernels = tuner.slot(RotaryForwardKey(rotation), where), None
    needs = [torch.is_grad_enabled() and each.requires_grad for each in (q, k) if each is not None]
    apart = needs == [True, True] and not (in_attention and k is not None and nodes.share_a_graph(q, k))
    if any(needs):
        grads = [(getattr(torch, dtype), rotation.width) for dtype in (rotation.q_out, rotation.k_out)]
        expected = [*grads, *[(cos.dtype, rotation.table_width)] * 2]
        backward = BoundBackward(OP, tuner.slot(RotaryBackwardKey(rotation), where), expected)
        kernels = forward, backward, int(needs[0]) if apart or not all(needs) else None
    turn = nodes.with_a_node_each if apart else nodes.with_one_node
    layout_for = functools.lru_cache(_MOST_LAYOUTS)(functools.partial(layouts.of_call, formula, rotation))
    # A model may keep tables that it made under `inference_mode`, and autograd cannot save those.
    copies_tables = cos.is_inference() or sin.is_inference()

    def call(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor) -> Any:
        if kernels and copies_tables:
            cos, sin = cos.clone(), sin.clone()
        layout = layout_for(geometry(q, k, cos, sin))
        if isinstance(layout, str):
            return leave_to_torch(OP, layout)
        return turn(kernels, layout, q, k, cos, sin) if kernels else forward.runner(OP)(q, k, cos, sin, layout)

    return call


_SITE = CallSite(OP, bind, takes_dtensors=True)


def compute(formula: Formula, q: Any, k: Any, cos: Any, sin: Any) -> Any:
    """The pair of results, from PyTorch where the kernel does not take the call. Raises if the call is not valid."""
    if (results := _SITE.call(formula, q, k, cos, sin)) is not None:
        return results
    check(formula, q, k, cos, sin)
    for name, x in (("q", q), ("k", k)):
        if x is not None:
            check_broadcast(formula.axis, name, x.shape, cos.shape, sin.shape)
    if not torch.compiler.is_dynamo_compiling():
        cos, sin = (table.clone() if table.is_inference() else table for table in (cos, sin))
    return reference.rotate(formula, q, k, cos, sin)


def _unsupported(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor) -> str | None:
    if torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad):
        return "the angles need a gradient"
    if cos.dtype is not sin.dtype:
        return "cos and sin differ in dtype"
    if k is not None and k.shape[-1] != q.shape[-1]:
        return "q and k differ in width"
    if q.ndim > 4 or (k is not None and k.ndim > 4):
        return "an input has more than four dimensions"
    if not cos.shape[-1] or q.shape[-1] > _WIDEST:
        return f"the kernel turns 2 to {_WIDEST} columns"
    return None


def _on_shards(formula: Formula, q: Any, k: Any, cos: Any, sin: Any) -> Any:
    """Ranks must not differ in whether they communicate, so a shard is never handed back to the caller."""
    inputs = [q] if k is None else [q, k]
    if not all(_is_sharded_to_match(formula.axis, x, table) for x in inputs for table in (cos, sin)):
        return leave_to_torch(OP, fallback.DTENSOR)
    cos, sin = cos.to_local(), sin.to_local()

    def turn(x: Any, dtype: torch.dtype | None) -> Any:
        local = formula._replace(q_dtype=dtype, contiguous=True)
        return dtensor.on_shards(lambda shard: compute(local, shard, None, cos, sin)[0], (x,))

    return turn(q, formula.q_dtype), None if k is None else turn(k, formula.k_dtype)


def _is_sharded_to_match(axis: int | None, x: Any, table: Any) -> bool:
    """Whether each rank holds whole heads, and the angles of just those heads, which need no gradient."""
    if not (dtensor.runs_locally((x,)) and dtensor.runs_locally((table,)) and x.device_mesh == table.device_mesh):
        return False
    shape, own_axes = with_axis(table.shape, axis, 1), with_axis(range(table.ndim), axis, -1)
    if not layouts.fits(shape, x.shape) or (table.requires_grad and torch.is_grad_enabled()):
        return False
    for placement, of_table in zip(x.placements, table.placements, strict=True):
        place = -1 if placement.is_replicate() else placement.dim % x.ndim - x.ndim + len(shape)
        varies = place >= 0 and shape[place] != 1
        if not (of_table.is_shard(own_axes[place]) if varies else of_table.is_replicate()):
            return False
    return True
