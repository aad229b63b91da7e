"""A group is the tables of one call that share their launches. A bound call splits its tables into groups once."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tuned_kernels.dispatch import fallback
from tuned_kernels.ops.bags.batches import Bags, key_count, width_class
from tuned_kernels.ops.bags.keys import BagBackwardKey, BagForwardKey, Pooling, Update
from tuned_kernels.runtime import device
from tuned_kernels.runtime.layout import VECTOR_BYTES, dtype_name
from tuned_kernels.state import current
from tuned_kernels.tuning.tuner import UNBUILT, Slot

_WIDEST_NARROW = 256  # wider tables need larger programs, for which the others must not pay
_WIDEST = 8192  # a program holds whole rows
MOST = 2**31 - 2**16  # keys, ids or bags in a group: they are numbered in 32 bits, with room for the last tile
TOO_MANY = "there are 2³¹ rows, ids or bags"
NOT_DENSE = "a table is empty, not contiguous, or not aligned to 16 bytes"


class Group(NamedTuple):
    op: str
    members: Sequence[int]  # the tables' places in the call
    pooling: Pooling
    reason: str | None = None  # the fallback reason that holds for any batch; such a group has no slots
    forward: Slot | None = None
    backward: Slot | None = None  # None if no gradient is wanted

    def fallback_reason(self, tables: Sequence[Tensor], batches: Sequence[Bags]) -> str | None:
        """Why these batches go to PyTorch. If they do not, the kernels of both directions have been built."""
        ids = sum([bags.ids.numel() for bags in batches])
        if self.reason or not ids:
            return self.reason or fallback.EMPTY
        if max(ids, sum(bags.size for bags in batches), sum(key_count(table.shape[0]) for table in tables)) > MOST:
            return TOO_MANY
        slots = filter(None, (self.forward, self.backward))
        return UNBUILT if any(current().tuner.build(slot) is slot.reference for slot in slots) else None


def is_dense(tensor: Tensor) -> bool:
    """An empty tensor has no address, nor has one whose storage was freed. A guard does not check any of this."""
    address = tensor.data_ptr()
    return address != 0 and address % VECTOR_BYTES == 0 and tensor.is_contiguous()


def split(
    op: str, tables: Sequence[Tensor], dense: Sequence[bool], ids: torch.dtype, pooling: Pooling, update: Update | None
) -> list[Group]:
    """This meets the groups' keys, so that the next freeze compiles them whether or not any call has run them."""

    def group(members: list[int], dtype: torch.dtype, place: torch.device) -> Group:
        widths = tuple(sorted({width_class(tables[index].shape[1]) for index in members}))
        slot, where = current().tuner.slot, device.describe(place)
        forward = slot(BagForwardKey(widths, dtype_name(dtype), pooling, dtype_name(ids)), where)
        backward = slot(BagBackwardKey(widths, dtype_name(dtype), pooling, update), where) if update else None
        return Group(op, members, pooling, None, forward, backward)

    kinds = defaultdict(list)
    for index, table in enumerate(tables):
        reason = _table_reason(table) or (None if dense[index] else NOT_DENSE)
        kinds[reason, table.dtype, table.device, table.shape[1:].numel() > _WIDEST_NARROW].append(index)
    return [
        Group(op, members, pooling, reason) if reason else group(members, dtype, place)
        for (reason, dtype, place, _), members in kinds.items()
    ]


def _table_reason(table: Tensor) -> str | None:
    if device.INTERPRETED and table.is_cuda:
        return "the interpreter cannot follow a GPU's addresses"
    if table.ndim != 2 or table.shape[1] > _WIDEST:
        return f"a table's rows are not vectors of up to {_WIDEST} elements"
    return fallback.support_reason(table.device, table.dtype) or (None if table.numel() else NOT_DENSE)
