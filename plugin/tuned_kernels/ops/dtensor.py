"""A norm of a DTensor whose rows are whole on each rank runs on the local shard, with no communication."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from tuned_kernels.ops import support


def runs_locally(x: Any, other: Any, *parameters: Any) -> bool:
    """Whether x is sharded on batch or sequence at most, `other` is placed alike, and the parameters are replicated."""
    module = sys.modules.get("torch.distributed.tensor")  # there is no DTensor before someone imports it
    given = [each for each in (x, other, *parameters) if each is not None]
    if (
        module is None
        or x is None
        or not all(isinstance(each, module.DTensor) and each.device_mesh == x.device_mesh for each in given)
    ):
        return False
    return (
        not support.unsupported(x.device, *(each.dtype for each in given))
        and all(each.is_replicate() or (each.is_shard() and each.dim % x.ndim != x.ndim - 1) for each in x.placements)
        and (other is None or (other.placements, other.shape) == (x.placements, x.shape))
        and all(
            each.is_replicate() for parameter in parameters if parameter is not None for each in parameter.placements
        )
    )


def on_shards(norm: Callable[..., Any], x: Any, other: Any, *parameters: Any) -> Any:
    """`norm` of the local tensors, placed as x is."""
    from torch.distributed.tensor import DTensor, Partial

    # Each rank has summed only its own rows into a parameter's gradient.
    summed = [each if each.is_replicate() else Partial() for each in x.placements]
    local = [None if each is None else each.to_local(grad_placements=summed) for each in parameters]
    result = norm(x.to_local(), None if other is None else other.to_local(), *local)
    stride = torch.empty(x.shape, device="meta").stride()

    def place(shard: torch.Tensor) -> torch.Tensor:
        return DTensor.from_local(shard, x.device_mesh, x.placements, shape=x.shape, stride=stride)

    return tuple(map(place, result)) if isinstance(result, tuple) else place(result)
