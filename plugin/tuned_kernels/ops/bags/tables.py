"""The forward of `EmbeddingTables`: split the tables into groups, and pool each."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuned_kernels.dispatch import fallback
from tuned_kernels.dispatch.site import Bound, CallSite
from tuned_kernels.ops.bags import groups, inputs, reference, refusals
from tuned_kernels.ops.bags.call import with_gradients
from tuned_kernels.ops.bags.fused_update import UpdatedBags
from tuned_kernels.ops.bags.groups import Group
from tuned_kernels.runtime import torch_internals
from tuned_kernels.state import current

_OP = "embedding_tables"
_with_update: Any = UpdatedBags.apply


def pool_tables(layer: Any, ids: Any, offsets: Any) -> Any:
    weights = layer.weights
    tables = [getattr(weights, str(index)) for index in range(len(weights))]  # quicker than iterating the list
    trained = torch.is_grad_enabled() and any(table.requires_grad for table in tables)
    if fused := trained and layer.optimizer is not None:
        if is_dynamo_compiling():  # a compiled backward could not update the tables
            return torch_internals.never_traced(pool_tables)(layer, ids, offsets)
        if layer.training:
            refusals.refuse_copies(layer, tables)
    for name, given in (("ids", ids), ("offsets", offsets)):
        if not isinstance(given, (list, tuple)):
            raise TypeError(f"{name} must be a list with an entry for each table, got {type(given).__name__}")
        if len(given) != len(tables):
            raise ValueError(f"{name} must have an entry for each of the {len(tables)} tables, got {len(given)}")

    # The site outlives the layer, and must not keep its tables alive.
    owner = weakref.ref(layer) if fused else None
    rows = (
        None if fallback.call_reason(*tables) else tuple([(each.shape[1:], groups.is_dense(each)) for each in tables])
    )
    if (pooled := _serve((layer.mode, trained, owner, rows), *tables, *ids, *offsets)) is not None:
        return pooled
    batches = inputs.read_tables((*tables, *ids, *offsets))
    if not fused:
        return reference.checked_pool(tables, batches, layer.mode)
    return [
        _with_update(layer, Group(_OP, [index], layer.mode), [bags], tables[index])[0]
        for index, bags in enumerate(batches)
    ]


def _bind(constants: Any, *operands: Any) -> Bound:
    """The operands are all the tables, then all their ids, then all their offsets."""
    mode, trained, owner, rows = constants
    ids_dtype = inputs.read_tables(operands)[0].ids.dtype
    update: Any = owner().optimizer if owner else "gradient" if trained else None
    split = groups.split(_OP, operands[: len(rows)], [dense for _, dense in rows], ids_dtype, mode, update)

    def call(*operands: Any) -> list[Tensor]:
        all_batches, reasons = inputs.read_tables(operands, guarded=True), []
        pooled: dict[int, Tensor] = {}
        for group in split:
            tables, batches = [operands[i] for i in group.members], [all_batches[i] for i in group.members]
            reasons.append(reason := group.fallback_reason(tables, batches))
            served = group._replace(forward=None, backward=None) if reason else group
            if owner:
                outputs = _with_update(owner(), served, batches, *tables)
            elif group.reason:
                outputs = reference.checked_pool(tables, batches, mode)
            else:
                outputs = with_gradients(served, tables, batches)
            pooled.update(zip(group.members, outputs, strict=True))
        for reason in dict.fromkeys(reasons):
            current().journal.calls[_OP, reason] += 1
        return [pooled[index] for index in range(len(rows))]

    return call


_serve = CallSite(_OP, _bind, fixed_dims=(0,)).call
