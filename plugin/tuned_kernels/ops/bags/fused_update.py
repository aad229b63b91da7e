"""The optimizer step that a backward takes on a group of tables.

A node only notes its gradients, and the step is taken when the whole backward has succeeded. So a table that was
used twice takes one step from the sum of both uses, and whatever else reads it in that backward, such as a
checkpoint's recomputation or a tied output layer, sees the values that forward saw.
"""

import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuned_kernels.ops.bags import call as bag_call
from tuned_kernels.ops.bags import reference, refusals
from tuned_kernels.ops.bags.batches import Listing, Span, Step
from tuned_kernels.ops.bags.groups import MOST, TOO_MANY, Group, is_dense, traits_of
from tuned_kernels.runtime import torch_internals


class _Use(NamedTuple):
    """One forward of a group, and the gradients that came back to it."""

    op: str
    layer: Any
    group: Group
    tables: Sequence[Tensor]
    listing: Listing
    grads: list[Tensor | None]
    stream: torch.cuda.Stream | None


class _Due(threading.local):
    """The uses in the backward that this thread is ending.

    Each is kept by its callback, which autograd holds. So a backward that fails in another callback leaves none behind.
    """

    def __init__(self) -> None:
        self.uses: weakref.WeakKeyDictionary[Callable[[], None], _Use] = weakref.WeakKeyDictionary()


_due = _Due()


def with_update(call: bag_call.Call, layer: Any, tables: Sequence[Tensor]) -> Sequence[Tensor]:
    outputs: Sequence[Tensor] = UpdatedBags.apply(call, layer, *tables)  # type: ignore[no-untyped-call]
    return outputs


class UpdatedBags(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: bag_call.Call, layer: Any, *tables: Tensor) -> tuple[Tensor, ...]:
        outputs, listing = bag_call.pool(call, tables)
        ctx.save_for_backward(*listing[:3])
        ctx.problem = (call.op, layer, call.group, tables, listing.spans)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(y for y, table in zip(outputs, tables, strict=True) if not table.requires_grad))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        _note(ctx, grads)
        return (None,) * (2 + len(grads))


def _note(ctx: Any, grads: Sequence[Tensor | None]) -> None:
    if is_dynamo_compiling():
        return torch_internals.never_traced(_note)(ctx, grads)
    refusals.refuse_loss_scaling()
    op, layer, group, tables, spans = ctx.problem
    keys, owners, scales = ctx.saved_tensors
    stream = torch.cuda.current_stream(keys.device) if keys.is_cuda else None
    noted = [_Use(op, layer, group, tables, Listing(keys, owners, scales, spans), bag_call.arrived(grads), stream)]

    def hand_in() -> None:
        """Runs only if the backward succeeds, and queues the step behind all other uses' turns."""
        if noted:  # a graph that is kept may call back again
            callback = functools.partial(_take_steps)  # an object for this use alone
            _due.uses[callback] = noted.pop()
            torch_internals.after_backward(callback)

    return torch_internals.after_backward(hand_in)


def _take_steps() -> None:
    if is_dynamo_compiling():
        return torch_internals.never_traced(_take_steps)()
    due = list(_due.uses.values())
    _due.uses.clear()
    by_tables = defaultdict(list)
    for use in due:
        by_tables[id(use.layer), use.group.pooling, *map(id, use.tables)].append(use)
    with torch.no_grad():
        for uses in by_tables.values():
            others = {use.stream for use in uses if use.stream and use.stream != _current(use.stream)}
            for stream in others:
                _current(stream).wait_stream(stream)
            _take_step(uses[0] if len(uses) == 1 else _merge(uses))
            for stream in others:  # which gets the gradients' memory back
                stream.wait_stream(_current(stream))
    return None


def _current(stream: torch.cuda.Stream) -> torch.cuda.Stream:
    return torch.cuda.current_stream(stream.device)


def _take_step(use: _Use) -> None:
    layer, group, tables = use.layer, use.group, use.tables
    states = _states(layer, group, tables) if layer.optimizer == "rowwise_adagrad" else None
    step = Step(float(layer.lr), float(layer.eps), states)
    launcher = None
    if group.obstacle is None:  # else forward has counted it
        launcher = bag_call.backward_launcher(use.op, group, use.grads, _obstacle(use, states))
    if launcher:
        launcher(tables, use.listing, use.grads, step)
        torch_internals.mark_written(*tables, *(states or ()))
    else:
        reference.update_(tables, use.listing, use.grads, step, group.pooling)


def _states(layer: Any, group: Group, tables: Sequence[Tensor]) -> list[Tensor]:
    states = [layer.state[index] for index in group.members]
    for index, state, table in zip(group.members, states, tables, strict=True):
        if state.shape != (table.shape[0],) or state.device != table.device:
            raise ValueError(
                f"the optimizer state of table {index} must have shape ({table.shape[0]},) and be on {table.device}, "
                f"as the table's rows are, got {tuple(state.shape)} on {state.device}"
            )
    return states


def _obstacle(use: _Use, states: list[Tensor] | None) -> str | None:
    """The kernels take addresses on trust, and update all tables at once."""
    resized = any(table.shape[0] != span.rows for table, span in zip(use.tables, use.listing.spans, strict=True))
    if resized or traits_of(use.tables) != use.group.traits:
        return "a table was replaced between forward and backward"
    if len({table.data_ptr() for table in use.tables}) < len(use.tables):
        return "two tables share their memory"
    if states and not all(state.dtype == torch.float32 and is_dense(state) for state in states):
        return "an optimizer state is not contiguous, aligned fp32"
    return None if use.listing.keys.dtype == torch.int32 and len(use.listing.keys) <= MOST else TOO_MANY


def _merge(uses: list[_Use]) -> _Use:
    """One use with the bags of all. Their gradients are copied together."""
    keys, owners, scales, spans, grads = [], [], [], [], []
    first_id = first_bag = 0
    for index, first in enumerate(uses[0].listing.spans):
        parts, id_count, bag_count = [], 0, 0
        for use in uses:
            listing, span, grad = use.listing, use.listing.spans[index], use.grads[index]
            if grad is not None:
                parts.append(grad)
                keys.append(listing.keys[span.ids])
                owners.append(listing.owners[span.ids] + (first_bag + bag_count - span.first_bag))  # each has a bag
                if listing.scales is not None:
                    scales.append(listing.scales[span.bags])
                id_count, bag_count = id_count + span.id_count, bag_count + span.bag_count
        spans.append(Span(first.first_key, first.rows, first_id, id_count, first_bag, bag_count))
        grads.append(torch.cat(parts) if parts else None)
        first_id, first_bag = first_id + id_count, first_bag + bag_count
    if not keys:
        return uses[0]
    listing = Listing(torch.cat(keys), torch.cat(owners), torch.cat(scales) if scales else None, spans)
    return uses[0]._replace(listing=listing, grads=grads)
