"""Rotary's autograd nodes.

A backward runs and frees every node that it can reach. With one node for q and k, a backward from q's result would
free the graph of k, and a custom function in that graph would turn its missing gradient into zeros. So each input has
a node of its own, and the two share one launch:

    q -> TunedRotary -> TunedRotaryHandover -> q's result
    k -> TunedRotaryKeys -> k's result

Autograd runs the newest ready node first. The handover leaves q's upstream gradient for the keys' node, which turns
both and leaves q's for the first node. In any other order, or with one result unused, each node turns its own.

Three nodes cost a step of small calls 3% more than one. In attention they buy nothing: q and k are projections of one
tensor, so a backward from either frees a part of the other's graph in the stock code too. There a patch takes one node.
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

_DEEPEST = 16  # operators between a projection's input and rotary: views, an adapter, a norm of the heads


@dataclass(slots=True)
class _Shared:
    """What the nodes of one call share. It holds tensors only while a backward passes through them."""

    backward: BoundBackward
    layout: CallLayout
    upstream: Tensor | None = None  # the gradient of q's result
    turned: tuple[Tensor, Tensor] | None = None  # that, and the gradient of q


def share_a_graph(q: Tensor, k: Tensor) -> bool:
    """Whether both come, a few operators back, from a node whose saved tensors a backward from either would free."""
    return any(map(torch_internals.saves_tensors, _nearest_nodes(q) & _nearest_nodes(k)))


def _nearest_nodes(x: Tensor) -> set[Any]:
    found: set[Any] = set()
    nodes: set[Any] = {x.grad_fn}
    for _ in range(_DEEPEST):
        nodes -= {None, *found}
        found |= nodes
        nodes = {earlier for node in nodes for earlier, _ in node.next_functions}
    return found


def with_a_node_each(kernels: Kernels, layout: CallLayout, q: Tensor, k: Any, cos: Tensor, sin: Tensor) -> Any:
    """The results of a call in which both inputs need a gradient, and may get it from separate backwards."""
    shared = _Shared(kernels[1], layout)
    q_out, k_out = with_one_node(kernels, layout, q, k.detach(), cos, sin, shared)
    k_out = _attach_keys(k_out, k, cos, sin, shared)
    return _hand_over(q_out, shared), k_out


class TunedRotary(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: Kernels, layout: CallLayout, q: Tensor, k: Any, cos: Tensor, sin: Tensor, shared: Any = None
    ) -> Any:
        forward, backward, constant = kernels
        results = forward.runner(OP)(q, k, cos, sin, layout)
        ctx.call = backward, layout, shared
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(cos, sin)
        if constant is not None:
            ctx.mark_non_differentiable(results[constant])
        return results

    @staticmethod
    def backward(ctx: Any, grad_q: Tensor | None, grad_k: Tensor | None) -> Any:
        (backward, layout, shared), turned = ctx.call, None
        if shared and not is_dynamo_compiling():
            turned, shared.turned, shared.upstream = shared.turned, None, None
        if turned and turned[0] is grad_q:  # and not that of another thread's backward
            grad_q = turned[1]
        elif grad_q is not None or grad_k is not None:
            grad_q, grad_k = backward.run((grad_q, grad_k, *ctx.saved_tensors), layout)
        return None, None, grad_q, grad_k, None, None, None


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


with_one_node = torch_internals.bare_apply(TunedRotary)
_attach_keys, _hand_over = map(torch_internals.bare_apply, (TunedRotaryKeys, TunedRotaryHandover))
