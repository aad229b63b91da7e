"""Pool a group of tables, with dense gradients behind it."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuned_kernels.dispatch import fallback
from tuned_kernels.ops.bags import inputs, reference
from tuned_kernels.ops.bags.batches import Bags, Listing, Span, Step
from tuned_kernels.ops.bags.groups import Group
from tuned_kernels.runtime import torch_internals
from tuned_kernels.runtime.layout import VECTOR_BYTES, aligned


class Call(NamedTuple):
    op: str
    group: Group
    batches: Sequence[Bags]
    places: Sequence[str]  # how an error tells the tables apart
    refusal: str | None = None  # why no kernel takes it


def pool(call: Call, tables: Sequence[Tensor]) -> tuple[list[Tensor], Listing]:
    if call.refusal:
        outputs = on_torch(tables, call.batches, call.places, call.group.pooling)
        return outputs, reference.list_ids(tables, call.batches, call.group.pooling)
    slot = call.group.forward
    assert slot is not None
    outputs, listing, verdicts = slot.runner(call.op, False)(tables, call.batches)
    inputs.enforce(verdicts, tables, call.batches, call.places)
    return outputs, listing


def on_torch(tables: Sequence[Tensor], batches: Sequence[Bags], places: Sequence[str], mode: str) -> list[Tensor]:
    """Values are checked where they exist, and where the checks would not end up in somebody's graph."""
    if not fallback.call_reason(*tables, *(bags.ids for bags in batches)) and not tables[0].is_meta:
        inputs.enforce(inputs.judge(tables, batches), tables, batches, places)
    return [reference.pool(table, bags, mode) for table, bags in zip(tables, batches, strict=True)]


def with_gradients(call: Call, tables: Sequence[Tensor]) -> Sequence[Tensor]:
    """One node serves the group, whatever the batch: DDP needs the same tables to be reached on every rank."""
    if call.group.backward is None:
        return pool(call, tables)[0]
    outputs: Sequence[Tensor] = _apply(call, call.batches[0].sample_weights, *tables)
    return outputs


def backward_launcher(op: str, group: Group, grads: Sequence[Tensor | None], reason: str | None = None) -> Any:
    """None, counted with its reason, if the formulas must do it."""
    if reason := reason or fallback.backward_reason(*grads):
        fallback.leave_to_torch(op, reason)
        return None
    assert group.backward is not None
    run = group.backward.runner(op, False)
    return None if run is group.backward.reference else run


def arrived(grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    return list(grads if is_dynamo_compiling() else map(torch_internals.arrived, grads))


class TunedBags(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, sample_weights: Tensor | None, *tables: Tensor) -> tuple[Tensor, ...]:
        outputs, listing = pool(call, tables)
        dotted = sample_weights is not None and sample_weights.requires_grad
        ctx.save_for_backward(*listing[:3], *((sample_weights, tables[0]) if dotted else ()))
        ctx.problem = (call.op, call.group, call.refusal, listing.spans)
        ctx.set_materialize_grads(False)
        if not dotted:
            ctx.mark_non_differentiable(
                *(y for y, table in zip(outputs, tables, strict=True) if not table.requires_grad)
            )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        op, group, refusal, spans = ctx.problem
        keys, owners, scales, *dotted = ctx.saved_tensors
        listing, grads = Listing(keys, owners, scales, spans), arrived(upstream)
        wanted = [grad if needed else None for grad, needed in zip(grads, ctx.needs_input_grad[2:], strict=True)]
        grad_weights = None
        if not refusal and (launcher := backward_launcher(op, group, grads)):
            results = _zeros(spans, wanted, group)
            grad_weights = launcher(results, listing, grads, Step(), aligned(dotted[1]) if dotted else None)[2]
        else:
            listing = listing._replace(scales=dotted[0]) if dotted else listing  # which autograd can follow
            results = [
                None if grad is None else reference.table_gradient(listing, span, grad, group.pooling).to(grad.dtype)
                for span, grad in zip(spans, wanted, strict=True)
            ]
            if dotted and grads[0] is not None:
                grad_weights = reference.dots(dotted[1], listing, grads[0])
        return None, grad_weights, *results


def _zeros(spans: Sequence[Span], grads: Sequence[Tensor | None], group: Group) -> list[Tensor | None]:
    """A zeroed gradient for each table whose output has one, all from one buffer, which one launch fills."""
    shapes = [None if grad is None else (span.rows, grad.shape[1]) for span, grad in zip(spans, grads, strict=True)]
    sizes = (math.prod(shape) if shape else 0 for shape in shapes)
    *starts, end = accumulate((size + -size % VECTOR_BYTES for size in sizes), initial=0)
    _, dtype, place, _ = group.traits[0]
    buffer = torch.zeros(end, dtype=dtype, device=place)
    return [
        buffer.as_strided(shape, (shape[1], 1), start) if shape else None
        for shape, start in zip(shapes, starts, strict=True)
    ]


_apply = torch_internals.bare_apply(TunedBags)
