"""`embedding_bag`, and its bound call, which the patched `torch.nn.EmbeddingBag` shares."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tuned_kernels.dispatch import checks, fallback
from tuned_kernels.dispatch.fallback import leave_to_torch
from tuned_kernels.dispatch.site import Bound, CallSite
from tuned_kernels.ops.bags import groups, inputs, reference
from tuned_kernels.ops.bags.call import with_gradients
from tuned_kernels.ops.bags.keys import Pooling
from tuned_kernels.state import current

OP = "embedding_bag"
FIXED_DIMS = (0, 1, 0)  # of the ids, the table, and the other operands
_FEWEST_IDS = 2**20 + 1  # a smaller call is bound by the host, where PyTorch's one operator is quicker


def embedding_bag(
    ids: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    *,
    mode: str = "mean",
    per_sample_weights: Tensor | None = None,
    padding_idx: int | None = None,
    include_last_offset: bool = False,
) -> Tensor:
    """The sum, mean or max of weight[id] over each bag of ids, as `torch.nn.functional.embedding_bag` gives it.

    Sums are made in fp32, rounded once, and the same to the bit in every run. The gradient of `weight` is dense.
    """
    options: Any = (mode, padding_idx, include_last_offset)
    operands = (ids, weight, offsets, per_sample_weights)
    # The type keeps an invalid padding_idx of 4.0 apart from a valid 4.
    if (pooled := _serve((options, False, type(padding_idx)), *operands)) is not None:  # type: ignore[arg-type]
        return pooled  # type: ignore[no-any-return]
    if checks.tensor("ids", ids).is_nested:
        return F.embedding_bag(ids, weight, mode=mode, per_sample_weights=per_sample_weights, padding_idx=padding_idx)
    return reference.checked_pool([weight], [inputs.read_call(options, *operands)], mode)[0]


def bind(constants: Any, ids: Tensor, weight: Tensor, offsets: Any, sample_weights: Any) -> Bound | str:
    """The constants begin with the options that `inputs.read_call` takes, and whether the caller is a stock layer.

    A layer's call stays with PyTorch if it is small. On a GPU it ignores the first offset and the last bag's end, as
    the stock layer does there.
    """
    options, for_layer, *_ = constants
    inputs.read_call(options, ids, weight, offsets, sample_weights)
    if options[0] == "max":
        return "max mode has no kernel"
    pooling: Pooling = options[0] if sample_weights is None else "weighted"
    trained = torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in (weight, sample_weights)
    )
    (group,) = groups.split(OP, [weight], [True], ids.dtype, pooling, "gradient" if trained else None)
    if group.forward is None:
        return str(group.reason)
    limit = current().limit("bag ids", _FEWEST_IDS, group.forward.device) if for_layer else 0

    def call(ids: Tensor, weight: Tensor, *others: Any) -> Any:
        if ids.numel() < limit:
            return leave_to_torch(OP, fallback.SMALL)
        try:
            bags = inputs.read_call(options, ids, weight, *others)._replace(stretched=for_layer and ids.is_cuda)
        except ValueError as error:  # the guard leaves the sizes open
            return leave_to_torch(OP, str(error))
        reason = group.fallback_reason([weight], [bags]) if groups.is_dense(weight) else groups.NOT_DENSE
        current().journal.calls[OP, reason] += 1
        return None if reason else with_gradients(group, [weight], [bags])[0]

    return call


_serve = CallSite(OP, bind, FIXED_DIMS).call
