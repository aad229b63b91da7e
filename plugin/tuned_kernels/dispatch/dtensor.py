"""An op on DTensors whose rows are whole on each rank runs on the local shards, with no communication."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch


def types() -> tuple[type[Any], ...]:
    """DTensor, once someone has imported it."""
    module = sys.modules.get("torch.distributed.tensor")
    return (module.DTensor,) if module else ()


def runs_locally(rows: Sequence[Any], parameters: Sequence[Any] = ()) -> bool:
    """Whether `rows` are alike, and sharded on batch or sequence at most, and `parameters` are replicated."""
    rows, parameters = ([each for each in given if each is not None] for given in (rows, parameters))
    x = rows[0]
    return (
        all(isinstance(each, types()) and each.device_mesh == x.device_mesh for each in (*rows, *parameters))
        and all(each.is_replicate() or (each.is_shard() and each.dim % x.ndim != x.ndim - 1) for each in x.placements)
        and all((each.placements, each.shape) == (x.placements, x.shape) for each in rows)
        and all(each.is_replicate() for parameter in parameters for each in parameter.placements)
    )


def on_shards(op: Callable[..., Any], rows: Sequence[Any], parameters: Sequence[Any] = ()) -> Any:
    """`op(*rows, *parameters)` of the local tensors. Its results have the shape and the placements of the rows."""
    from torch.distributed.tensor import DTensor, Partial

    x = rows[0]
    # Each rank has summed only its own rows into a parameter's gradient.
    summed = [each if each.is_replicate() else Partial() for each in x.placements]
    local = [None if each is None else each.to_local(grad_placements=summed) for each in parameters]
    result = op(*(None if each is None else each.to_local() for each in rows), *local)
    stride = torch.empty(x.shape, device="meta").stride()

    def place(shard: torch.Tensor) -> torch.Tensor:
        return DTensor.from_local(shard, x.device_mesh, x.placements, shape=x.shape, stride=stride)

    return tuple(map(place, result)) if isinstance(result, tuple) else place(result)
