"""Bring the tables' records to the device: the host's side of `kernels.records`."""

import struct
from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

_LARGEST_INLINE = 2**16


def upload(lists: Sequence[Sequence[int]], place: torch.device) -> Sequence[Tensor]:
    """A tensor for each list of fields, all in one copy. No list is empty."""
    fields = list(chain.from_iterable(lists))
    return _to_device(fields, place).split_with_sizes(list(map(len, lists)))


def _to_device(fields: list[int], place: torch.device) -> Tensor:
    on_host = torch.frombuffer(bytearray(struct.pack(f"{len(fields)}q", *fields)), dtype=torch.int64)
    if place.type != "cuda":
        return on_host
    with torch.cuda.device(place):
        if torch.cuda.is_current_stream_capturing():
            return spell_out(fields, place)
    # CUDA takes a copy this small along with the command, so the host does not wait for the stream.
    return (on_host if on_host.nbytes <= _LARGEST_INLINE else on_host.pin_memory()).to(place, non_blocking=True)


def spell_out(fields: list[int], place: torch.device) -> Tensor:
    """As kernel arguments, which a CUDA graph keeps. A captured copy would read host memory that is long reused."""
    uploaded = torch.zeros(len(fields), dtype=torch.int64, device=place)
    torch._foreach_add_(uploaded.unbind(), fields)
    return uploaded
