"""One call of a group of tables: its two directions, and the autograd node that gives dense gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuned_kernels.dispatch import fallback
from tuned_kernels.ops.bags import reference
from tuned_kernels.ops.bags.batches import Bags, Dotted, Listing, Span, Step
from tuned_kernels.ops.bags.groups import Group
from tuned_kernels.runtime import torch_internals
from tuned_kernels.runtime.modes import saved_tensor_hooks


def pool(group: Group, tables: Sequence[Tensor], batches: Sequence[Bags]) -> tuple[list[Tensor], Listing]:
    if group.forward is None:
        return reference.forward(group, tables, batches)
    return group.forward.runner(group.op, False)(tables, batches)  # type: ignore[no-any-return]


def sum_gradients(
    group: Group,
    reason: str | None,
    listing: Listing,
    grads: Sequence[Tensor | None],
    step: Step | None = None,
    dotted: Dotted | None = None,
) -> Any:
    """Return what `BagBackward.run` does. `reason` is the caller's own fallback reason, if it has one."""
    if group.backward:  # otherwise forward has counted the fallback
        if not (reason := reason or fallback.backward_reason(*grads, *(dotted or ()))):
            return group.backward.runner(group.op, False)(listing, grads, step, dotted)
        fallback.leave_to_torch(group.op, reason)
    return reference.backward(group, listing, grads, step, dotted)


def with_gradients(group: Group, tables: Sequence[Tensor], batches: Sequence[Bags]) -> Sequence[Tensor]:
    """One node serves the group, whatever the batch: DDP needs the same tables to be reached on every rank."""
    if not torch.is_grad_enabled():
        return pool(group, tables, batches)[0]
    return _apply(group, batches, batches[0].sample_weights, *tables)  # type: ignore[no-any-return]


def restore(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Listing, list[Tensor | None], list[Tensor | None]]:
    """Return the listing that `TunedBags.forward` kept, the outputs' gradients, and the operands that it saved."""
    weights, table, *listed = ctx.saved_tensors
    arrived = list(grads if is_dynamo_compiling() else map(torch_internals.arrived, grads))
    return ctx.listing or Listing._make((*listed, ctx.spans)), arrived, [weights, table]


def fits(table: Tensor, span: Span, grad: Tensor) -> bool:
    """Say whether a table in backward is like the one that forward pooled."""
    return (table.shape, table.dtype, table.device) == ((span.rows, grad.shape[1]), grad.dtype, grad.device)


class TunedBags(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Group, batches: Sequence[Bags], weights: Any, *tables: Tensor) -> tuple[Tensor, ...]:
        """`weights` are the per-sample weights of a group's only table, or None."""
        outputs, listing = pool(group, tables, batches)
        dotted = weights is not None and weights.requires_grad
        # A saved-tensor hook may round or convert what it is given, and the kernels make addresses from the listing.
        ctx.group, ctx.spans, ctx.listing = group, listing.spans, listing if saved_tensor_hooks(False) else None
        ctx.save_for_backward(weights, tables[0] if dotted else None, *(() if ctx.listing else listing[:3]))
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(y for y, table in zip(outputs, tables, strict=True) if not (dotted or table.requires_grad))
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        listing, grads, (weights, table) = restore(ctx, upstream)
        if weights is not None and (ctx.listing or torch.is_grad_enabled()):  # after a hook, or for a double backward
            listing = listing._replace(scales=weights.to(listing.keys.device, torch.float32).contiguous())
        dotted = None if table is None or grads[0] is None else Dotted(table, grads[0])
        reason = None if dotted is None or fits(dotted.table, listing.spans[0], dotted.grad) else fallback.CHANGED
        wanted = [grad if needed else None for grad, needed in zip(grads, ctx.needs_input_grad[3:], strict=True)]
        table_grads, _, dots = sum_gradients(ctx.group, reason, listing, wanted, None, dotted)
        return None, None, dots, *table_grads


_apply = torch_internals.bare_apply(TunedBags)
