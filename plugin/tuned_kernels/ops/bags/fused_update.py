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
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuned_kernels.ops.bags import refusals
from tuned_kernels.ops.bags.batches import Bags, Listing, spans_for
from tuned_kernels.ops.bags.call import TunedBags, fits, restore, sum_gradients
from tuned_kernels.ops.bags.groups import MOST, TOO_MANY, Group, is_dense
from tuned_kernels.runtime import torch_internals


class _Use(NamedTuple):
    """One forward of a group, and the gradients that came back to it."""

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


class UpdatedBags(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Any, group: Group, batches: Sequence[Bags], *tables: Tensor) -> tuple[Tensor, ...]:
        ctx.layer, ctx.tables, ctx.training = layer, tables, layer.training
        return TunedBags.forward(ctx, group, batches, None, *tables)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, None, None, *_backward(ctx, grads)


def _backward(ctx: Any, upstream: Sequence[Tensor | None]) -> Any:
    """A table takes a step where an ordinary one would get a `.grad`. `autograd.grad` gets the dense gradient."""
    if is_dynamo_compiling():
        return torch_internals.never_traced(_backward)(ctx, upstream)
    listing, grads, _ = restore(ctx, upstream)
    fates = [
        _fate(node) if table.requires_grad else None
        for (node, _), table in zip(ctx.next_functions, ctx.tables, strict=True)
    ]
    if "returned" in fates:
        refusals.refuse_captured_gradients(listing.keys)
        asked = [grad if fate else None for grad, fate in zip(grads, fates, strict=True)]
        return sum_gradients(ctx.group, "autograd.grad asks for a fused table's gradient", listing, asked)[0]
    if ctx.training:
        refusals.refuse_loss_scaling()
        refusals.refuse_compiled_autograd()
        _note(ctx, listing, [grad if fate else None for grad, fate in zip(grads, fates, strict=True)])
    return [None] * len(grads)


def _fate(accumulator: Any) -> Literal["accumulated", "returned"] | None:
    """Say what the running backward does with the gradient of a leaf, if it wants one."""
    try:
        return "accumulated" if accumulator and torch._C._will_engine_execute_node(accumulator) else None
    except RuntimeError:  # which is its answer for an input of `autograd.grad`
        return "returned"


def _note(ctx: Any, listing: Listing, grads: list[Tensor | None]) -> None:
    """The gradients are copied, since a later hook or kernel may overwrite them in a way that autograd cannot see."""
    if not (present := [grad for grad in grads if grad is not None]):
        return
    copies = iter(torch._foreach_mul(present, 1))  # one launch for all
    stream = torch.cuda.current_stream(listing.keys.device) if listing.keys.is_cuda else None
    kept = [None if grad is None else next(copies) for grad in grads]
    noted = [_Use(ctx.layer, ctx.group, ctx.tables, listing, kept, stream)]

    def hand_in() -> None:
        """This runs only if the backward succeeds, and queues the step behind all other uses' turns."""
        if noted:  # a graph that is kept may call back again
            callback = functools.partial(_take_steps)  # an object for this use alone
            _due.uses[callback] = noted.pop()
            torch_internals.after_backward(callback)

    torch_internals.after_backward(hand_in)


def _take_steps() -> None:
    if is_dynamo_compiling():
        return torch_internals.never_traced(_take_steps)()
    by_tables = defaultdict(list)
    for use in _due.uses.values():
        by_tables[id(use.layer), use.group.pooling, *map(id, use.tables)].append(use)
    _due.uses.clear()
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
    layer.fused.move_to(layer.weights[0].device)
    step = layer.fused.step_for(tables, states)
    sum_gradients(group, _fallback_reason(use, states) if group.backward else None, use.listing, use.grads, step)
    torch_internals.mark_written(*tables, *(states or ()))
    if tables[0].itemsize == 2:
        layer.fused.seed += 1  # on the device, so that each replay of a CUDA graph rounds anew


def _states(layer: Any, group: Group, tables: Sequence[Tensor]) -> list[Tensor]:
    held = layer.state._buffers  # which is quicker to index than the module
    states = [held[str(index)] for index in group.members]
    for index, state, table in zip(group.members, states, tables, strict=True):
        if state.shape != (table.shape[0],) or state.device != table.device:
            raise ValueError(
                f"the optimizer state of table {index} must have shape ({table.shape[0]},) and be on {table.device}, "
                f"as the table's rows are, got {tuple(state.shape)} on {state.device}"
            )
    return states


def _fallback_reason(use: _Use, states: list[Tensor] | None) -> str | None:
    """The kernels take addresses on trust, and update all tables at once."""
    if not all(
        fits(table, span, grad) and is_dense(table)
        for table, span, grad in zip(use.tables, use.listing.spans, use.grads, strict=True)
        if grad is not None
    ):
        return "a table was replaced between forward and backward"
    if len({table.data_ptr() for table in use.tables}) < len(use.tables):
        return "two tables share their memory"
    if states and not all(state.dtype == torch.float32 and is_dense(state) for state in states):
        return "an optimizer state is not contiguous, aligned fp32"
    return None if use.listing.keys.dtype == torch.int32 and len(use.listing.keys) <= MOST else TOO_MANY


def _merge(uses: list[_Use]) -> _Use:
    """Return one use with the bags of all. Their gradients are copied together."""
    by_table = [
        [(use.listing, use.listing.spans[index], grad) for use in uses if (grad := use.grads[index]) is not None]
        for index in range(len(uses[0].tables))
    ]
    parts = [(listing, span) for own in by_table for listing, span, _ in own]
    first_bags = accumulate((span.bag_count for _, span in parts), initial=0)
    scales = [listing.scales[span.bags] for listing, span in parts if listing.scales is not None]
    merged = Listing(
        keys=torch.cat([listing.keys[span.ids] for listing, span in parts]),
        owners=torch.cat(  # these tables have no padding, so each id has a bag
            [
                each.owners[span.ids] + (first - span.first_bag)
                for (each, span), first in zip(parts, first_bags, strict=False)
            ]
        ),
        scales=torch.cat(scales) if scales else None,
        spans=spans_for(
            rows=[span.rows for span in uses[0].listing.spans],
            counts=[sum(span.id_count for _, span, _ in own) for own in by_table],
            sizes=[sum(span.bag_count for _, span, _ in own) for own in by_table],
        ),
    )
    grads = [torch.cat([grad for *_, grad in own]) if own else None for own in by_table]
    return uses[0]._replace(listing=merged, grads=grads)
