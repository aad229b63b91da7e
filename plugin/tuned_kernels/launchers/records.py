"""Bring the tables' records to the device: the host's side of `kernels.records`."""

from array import array
from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor


def upload(lists: Sequence[Sequence[tuple[int, ...]]], place: torch.device) -> list[Tensor]:
    """A tensor for each list of records, all in one copy for which the host does not wait. No list is empty."""
    fields = array("q", chain.from_iterable(chain.from_iterable(lists)))
    return list(_to_device(fields, place).split_with_sizes([len(records) * len(records[0]) for records in lists]))


def _to_device(fields: "array[int]", place: torch.device) -> Tensor:
    if place.type != "cuda":
        return torch.frombuffer(fields, dtype=torch.int64)
    with torch.cuda.device(place):
        if torch.cuda.is_current_stream_capturing():
            return spell_out(fields.tolist(), place)
        return torch.frombuffer(fields, dtype=torch.int64).pin_memory().to(place, non_blocking=True)


def spell_out(fields: list[int], place: torch.device) -> Tensor:
    """As kernel arguments, which a CUDA graph keeps. A captured copy would read host memory that is long reused."""
    uploaded = torch.zeros(len(fields), dtype=torch.int64, device=place)
    torch._foreach_add_(uploaded.unbind(), fields)
    return uploaded
