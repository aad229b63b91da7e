"""Rotary's autograd nodes.

A backward runs and frees every node that it can reach. With one node for q and k, a backward from q's result would
free the graph of k, and a custom function in that graph would turn its missing gradient into zeros. So each input has
a node of its own, and the two share one launch:

    q -> TunedRotary -> TunedRotaryHandover -> q's result
    k -> TunedRotaryKeys -> k's result

Autograd runs the newest ready node first. The handover leaves q's upstream gradient for the keys' node, which turns
both and leaves q's for the first node. In any other order, or with one result unused, each node turns its own.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuned_kernels.dispatch.site import BoundBackward
from tuned_kernels.ops.rope.formula import OP
from tuned_kernels.ops.rope.layouts import CallLayout
from tuned_kernels.runtime import torch_internals
from tuned_kernels.tuning.tuner import Slot

Kernels = tuple[Slot, BoundBackward, int | None]  # the two directions, and the result that the first node leaves alone


@dataclass(slots=True)
class _Shared:
    """What the nodes of one call share. It holds tensors only while a backward passes through them."""

    backward: BoundBackward
    layout: CallLayout
    upstream: Tensor | None = None  # the gradient of q's result
    turned: tuple[Tensor, Tensor] | None = None  # that, and the gradient of q


def with_one_node(kernels: Kernels, layout: CallLayout, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor) -> Any:
    """The results of a call in which one input needs a gradient."""
    return _turn(kernels, _Shared(kernels[1], layout), q, k, cos, sin)


def with_a_node_each(kernels: Kernels, layout: CallLayout, q: Tensor, k: Any, cos: Tensor, sin: Tensor) -> Any:
    """The results of a call in which both do."""
    shared = _Shared(kernels[1], layout)
    q_out, k_out = _turn(kernels, shared, q, k.detach(), cos, sin)
    k_out = _attach_keys(k_out, k, cos, sin, shared)
    return _hand_over(q_out, shared), k_out


class TunedRotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, shared: _Shared, q: Tensor, k: Any, cos: Tensor, sin: Tensor) -> Any:
        forward, _, constant = kernels
        results = forward.runner(OP)(q, k, cos, sin, shared.layout)
        ctx.shared = shared
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(cos, sin)
        if constant is not None:
            ctx.mark_non_differentiable(results[constant])
        return results

    @staticmethod
    def backward(ctx: Any, grad_q: Tensor | None, grad_k: Tensor | None) -> Any:
        shared, turned = ctx.shared, None
        if not is_dynamo_compiling():
            turned, shared.turned, shared.upstream = shared.turned, None, None
        if turned and turned[0] is grad_q:  # and not that of another thread's backward
            grad_q = turned[1]
        elif grad_q is not None or grad_k is not None:
            grad_q, grad_k = shared.backward.run((grad_q, grad_k, *ctx.saved_tensors), shared.layout)
        return None, None, grad_q, grad_k, None, None


class TunedRotaryKeys(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, k_out: Tensor, k: Tensor, cos: Tensor, sin: Tensor, shared: _Shared) -> Tensor:
        ctx.shared = shared
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(cos, sin)
        ctx.mark_dirty(k_out)  # or it would come back as a view, which nobody may edit in place
        return k_out

    @staticmethod
    def backward(ctx: Any, grad_k: Tensor | None) -> Any:
        if grad_k is not None:
            shared = ctx.shared
            upstream = None if is_dynamo_compiling() else shared.upstream
            grad_q, grad_k = shared.backward.run((upstream, grad_k, *ctx.saved_tensors), shared.layout)
            if upstream is not None:
                shared.turned = upstream, grad_q
        return None, grad_k, None, None, None


class TunedRotaryHandover(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q_out: Tensor, shared: _Shared) -> Tensor:
        ctx.shared = shared
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(q_out)
        return q_out

    @staticmethod
    def backward(ctx: Any, grad_q: Tensor | None) -> Any:
        if not is_dynamo_compiling():
            ctx.shared.upstream = grad_q
        return grad_q, None


_turn, _attach_keys, _hand_over = map(torch_internals.bare_apply, (TunedRotary, TunedRotaryKeys, TunedRotaryHandover))
