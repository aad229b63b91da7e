"""Bring the addresses and sizes of many tensors to the device, so that one launch can serve them all."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_LARGEST_INLINE = 2**16


def first_programs(programs: Sequence[int]) -> tuple[list[int], int]:
    """Given each tensor's number of programs, return each tensor's first program, and the number of all."""
    *firsts, grid = accumulate(programs, initial=0)
    return firsts, grid


def upload(blocks: Sequence[NDArray[np.int64]], place: torch.device) -> Sequence[Tensor]:
    """Return a flat tensor for each block of fields, all in one copy. No block is empty."""
    on_host = torch.from_numpy(np.concatenate(blocks, axis=None))
    return _to_device(on_host, place).split_with_sizes([block.size for block in blocks])


def _to_device(on_host: Tensor, place: torch.device) -> Tensor:
    if place.type != "cuda":
        return on_host
    with torch.cuda.device(place):
        if torch.cuda.is_current_stream_capturing():
            return spell_out(on_host.tolist(), place)
    # CUDA takes a copy this small along with the command, so the host does not wait for the stream.
    return (on_host if on_host.nbytes <= _LARGEST_INLINE else on_host.pin_memory()).to(place, non_blocking=True)


def spell_out(fields: list[int], place: torch.device) -> Tensor:
    """Send the fields as kernel arguments, which a CUDA graph keeps. A captured copy would read stale host memory."""
    uploaded = torch.zeros(len(fields), dtype=torch.int64, device=place)
    torch._foreach_add_(uploaded.unbind(), fields)
    return uploaded
