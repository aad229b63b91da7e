"""What the ranks of a vocabulary-parallel loss exchange. The kernels and the reference both use these."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tuned_kernels.ops.losses.formula import Formula


def gather(formula: Formula, partials: Tensor) -> Tensor:
    """Every shard's partials, (shards, tokens, 4), from this one's. It is the only collective of a loss.

    Adding zeros is exact, and an all-reduce is the one collective that every back end has for every device.
    """
    shards = formula.shards
    if shards == 1:
        return partials[None]
    gathered = partials.new_zeros((shards, *partials.shape))
    gathered[formula.shard] = partials
    dist.all_reduce(gathered, group=formula.group)
    return gathered


def summed(formula: Formula, part: Tensor) -> Tensor:
    """For a double backward: the sum of all ranks' parts, which each rank then uses for its own shard."""
    return part if formula.shards == 1 else _all_reduce(part, formula.group, True, True)


def shared(formula: Formula, whole: Tensor) -> Tensor:
    """For a double backward: a value that all ranks have, and that each uses for its own shard."""
    return whole if formula.shards == 1 else _all_reduce(whole, formula.group, False, True)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any, in_forward: bool, in_backward: bool) -> Tensor:
        ctx.reversed = (group, in_backward, in_forward)
        result = tensor.clone(memory_format=torch.contiguous_format)
        if in_forward:
            dist.all_reduce(result, group=group)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _all_reduce(grad, *ctx.reversed), None, None, None


def _all_reduce(tensor: Tensor, group: Any, in_forward: bool, in_backward: bool) -> Tensor:
    result: Tensor = _AllReduce.apply(tensor, group, in_forward, in_backward)  # type: ignore[no-untyped-call]
    return result
