"""The forward of `EmbeddingTables`: split the tables into groups, and pool each."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuned_kernels.dispatch import fallback
from tuned_kernels.ops.bags import call as bag_call
from tuned_kernels.ops.bags import fused_update, inputs, refusals
from tuned_kernels.ops.bags.batches import Bags
from tuned_kernels.ops.bags.groups import Group, groups_for
from tuned_kernels.ops.bags.keys import Update
from tuned_kernels.runtime import torch_internals
from tuned_kernels.state import current

_OP = "embedding_tables"


def pool_tables(layer: Any, ids: Any, offsets: Any) -> list[Tensor]:
    weights = layer.weights
    tables = [getattr(weights, str(index)) for index in range(len(weights))]  # quicker than iterating the list
    update: Update | None = None
    if torch.is_grad_enabled() and any(table.requires_grad for table in tables):
        update = layer.optimizer or "gradient"
    fused = update not in (None, "gradient")
    if fused and is_dynamo_compiling():  # a compiled backward could not update the tables
        untraced: Any = torch_internals.never_traced(pool_tables)  # type: ignore[arg-type]
        return untraced(layer, ids, offsets)  # type: ignore[no-any-return]
    places = [f"[{index}]" for index in range(len(tables))]
    batches = _read(tables, ids, offsets, places)
    if fused:
        refusals.refuse_copies(layer, tables)
    if reason := fallback.call_reason(*tables, *ids, *offsets):
        groups = [Group([index], layer.mode, reason) for index in range(len(tables))]
    else:
        groups = groups_for(tables, batches[0].ids.dtype, layer.mode, update)

    pooled: dict[int, Tensor] = {}
    reasons = []
    for group in groups:
        members = [tables[index] for index in group.members]
        own = [batches[index] for index in group.members]
        reasons.append(reason := group.refusal(members, own))
        call = bag_call.Call(_OP, group, own, [places[index] for index in group.members], reason)
        if fused:
            outputs = fused_update.with_update(call, layer, members)
        elif group.obstacle:
            outputs = bag_call.on_torch(members, own, call.places, layer.mode)
        else:
            outputs = bag_call.with_gradients(call, members)
        pooled.update(zip(group.members, outputs, strict=True))
    for reason in dict.fromkeys(reasons):
        if reason:
            fallback.leave_to_torch(_OP, reason)
        else:
            current().journal.calls[_OP, None] += 1
    return [pooled[index] for index in range(len(tables))]


def _read(tables: Sequence[Tensor], ids: Any, offsets: Any, places: Sequence[str]) -> list[Bags]:
    """Each table's batch, with ids of one dtype."""
    for name, given in (("ids", ids), ("offsets", offsets)):
        if not isinstance(given, (list, tuple)):
            raise TypeError(f"{name} must be a list with an entry for each table, got {type(given).__name__}")
        if len(given) != len(tables):
            raise ValueError(f"{name} must have an entry for each of the {len(tables)} tables, got {len(given)}")
    batches = [inputs.read_bags(*each) for each in zip(ids, offsets, tables, places, strict=True)]
    if any(each.dtype != ids[0].dtype for each in ids):
        return [bags._replace(ids=bags.ids.long()) for bags in batches]
    return batches
