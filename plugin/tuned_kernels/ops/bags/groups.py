"""Which tables share their launches, and on which keys. That is decided once for each set of tables."""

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

# A table's shape but for its rows, its dtype and device, and whether it is dense and aligned.
Traits = tuple[torch.Size, torch.dtype, torch.device, bool]


class Group(NamedTuple):
    members: Sequence[int]  # the tables' places in the call
    pooling: Pooling
    obstacle: str | None = None  # why no kernel takes them
    traits: tuple[Traits, ...] = ()
    forward: Slot | None = None
    backward: Slot | None = None  # None if no gradient is wanted

    def refusal(self, tables: Sequence[Tensor], batches: Sequence[Bags]) -> str | None:
        """Why this call goes to PyTorch. If it does not, the launchers are built."""
        if self.obstacle:
            return self.obstacle
        ids = sum([bags.ids.numel() for bags in batches])
        if not ids:
            return fallback.EMPTY
        if max(ids, sum(bags.size for bags in batches), sum(key_count(table.shape[0]) for table in tables)) > MOST:
            return TOO_MANY
        slots = (self.forward, self.backward)
        return None if all(current().tuner.build(slot) is not slot.reference for slot in slots if slot) else UNBUILT


def is_dense(tensor: Tensor) -> bool:
    """An empty tensor has no address, nor has one whose storage was freed."""
    address = tensor.data_ptr()
    return address != 0 and address % VECTOR_BYTES == 0 and tensor.is_contiguous()


def traits_of(tables: Sequence[Tensor]) -> tuple[Traits, ...]:
    return tuple([(table.shape[1:], table.dtype, table.device, is_dense(table)) for table in tables])


def groups_for(tables: Sequence[Tensor], ids: torch.dtype, pooling: Pooling, update: Update | None) -> list[Group]:
    """Meets the groups' keys, so that the next freeze compiles them whether or not this call runs them."""
    traits, kinds = traits_of(tables), defaultdict(list)
    for index, (row, dtype, place, dense) in enumerate(traits):
        kinds[_obstacle(row, dtype, place, dense), dtype, place, row.numel() > _WIDEST_NARROW].append(index)
    return [
        Group(members, pooling, obstacle) if obstacle else _meet(members, traits, ids, pooling, update)
        for (obstacle, *_), members in kinds.items()
    ]


def _obstacle(row: torch.Size, dtype: torch.dtype, place: torch.device, dense: bool) -> str | None:
    if reason := fallback.support_reason(place, dtype):
        return reason
    if device.INTERPRETED and place.type != "cpu":
        return "the interpreter cannot follow a GPU's addresses"
    if len(row) != 1 or row[0] > _WIDEST:
        return f"a table's rows are not vectors of up to {_WIDEST} elements"
    return None if dense else "a table is empty, not contiguous, or not aligned to 16 bytes"


def _meet(
    members: list[int], all_traits: Sequence[Traits], ids: torch.dtype, pooling: Pooling, update: Update | None
) -> Group:
    traits = tuple(all_traits[index] for index in members)
    widths = tuple(sorted({width_class(width) for (width,), *_ in traits}))
    table, described = dtype_name(traits[0][1]), device.describe(traits[0][2])
    forward = current().tuner.slot(BagForwardKey(widths, table, pooling, dtype_name(ids)), described)
    backward = current().tuner.slot(BagBackwardKey(widths, table, pooling, update), described) if update else None
    return Group(members, pooling, None, traits, forward, backward)
