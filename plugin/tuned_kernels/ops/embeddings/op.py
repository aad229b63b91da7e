"""The embedding: PyTorch's look-up, and a backward that touches only the rows in the batch."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tuned_kernels.dispatch import checks, fallback
from tuned_kernels.dispatch.fallback import leave_to_torch
from tuned_kernels.dispatch.site import Bound, BoundBackward, CallSite
from tuned_kernels.ops.embeddings import reference
from tuned_kernels.ops.embeddings.keys import EmbeddingKey
from tuned_kernels.runtime import device, torch_internals
from tuned_kernels.runtime.layout import dtype_name, vector_for
from tuned_kernels.state import current
from tuned_kernels.tuning.tuner import Slot

NO_PADDING = -1
FIXED_DIMS = (0, 2)  # of the ids and the table
_FEWEST_TOKENS = 3073  # with fewer, PyTorch's backward is one launch, and ours five
_MOST = 2**31 - 2  # rows of a table, and tokens: each takes half of a sort key
_TOO_MANY = "the batch has 2³¹ tokens"


def embedding(ids: Tensor, weight: Tensor, *, padding_idx: int | None = None, vocab_start: int | None = None) -> Tensor:
    """weight[ids], with a dense gradient that is summed in fp32, rounded once, and the same to the bit in every run.

    With `vocab_start`, `weight` holds the ids from there on, `padding_idx` is a global id, and ids of other shards
    give zeros and no gradient.
    """
    padding_id = check("weight", weight, ids, padding_idx, vocab_start)
    looked_up = serve((padding_id, vocab_start, False), ids, weight)
    return _look_up(ids, weight, padding_id, vocab_start) if looked_up is None else looked_up


def embedding_backward_(
    grad_weight: Tensor,
    ids: Tensor,
    grad_output: Tensor,
    *,
    padding_idx: int | None = None,
    vocab_start: int | None = None,
) -> Tensor:
    """Add the gradient of `embedding` into `grad_weight` in place, and return it. Ids outside the table add nothing."""
    padding_id = check("grad_weight", grad_weight, ids, padding_idx, vocab_start)
    checks.same_device("grad_output", checks.floating("grad_output", grad_output), "grad_weight", grad_weight)
    checks.shape("grad_output", grad_output, (*ids.shape, grad_weight.shape[1]), "that of ids and the table's width")
    if (
        any(stride == 0 and size > 1 for size, stride in zip(grad_weight.shape, grad_weight.stride(), strict=True))
        and grad_weight.numel()
    ):
        raise ValueError(f"grad_weight must not overlap itself, got strides {grad_weight.stride()}")

    first_id, is_plain = int(vocab_start or 0), not fallback.call_reason(grad_weight)
    constants = (first_id, padding_id, is_plain and _has_dense_rows(grad_weight) and _store_vector(grad_weight))
    if _accumulating.call(constants, ids, grad_weight, grad_output) is None:
        with torch.no_grad():
            grad_weight.add_(reference.embedding_sums(ids, grad_output, grad_weight.shape[0], first_id, padding_id))
    return grad_weight


def bind(constants: tuple[int, int | None, bool], ids: Tensor, weight: Tensor) -> Bound | str:
    """The look-up with our backward behind it. The constants are the padding's id, `vocab_start` and `routed`.

    Only a stand-in for a stock layer is `routed`, since PyTorch's backward does not keep the promises of `embedding`.
    """
    padding_id, vocab_start, routed = constants
    if not (weight.requires_grad and torch.is_grad_enabled()):
        return "the table needs no gradient, and the look-up is PyTorch's in any case"
    if reason := _mismatch(ids, weight, weight.dtype):
        return reason
    dtype, width = weight.dtype, weight.shape[1]
    slot = _slot(ids, dtype, weight, vector_for(width, dtype_name(dtype)), accumulate=False)
    backward = BoundBackward("embedding", slot, [(dtype, width), (ids.dtype, None), (dtype, width)])
    problem = (backward, weight.shape, vocab_start, padding_id)
    limit = current().limit("embedding tokens", _FEWEST_TOKENS, slot.device) if routed else 0

    def call(ids: Tensor, weight: Tensor) -> Any:
        if not 0 < (tokens := ids.numel()) <= _MOST:
            return leave_to_torch("embedding", _TOO_MANY if tokens else fallback.EMPTY)
        if tokens < limit:
            return leave_to_torch("embedding", fallback.SMALL)
        return None if slot.runner("embedding") is slot.reference else _apply(weight, ids, problem)

    return call


def _bind_accumulating(constants: tuple[int, int, int], ids: Tensor, table: Tensor, grad: Tensor) -> Bound | str:
    first_id, padding_id, vector = constants
    if reason := _mismatch(ids, table, grad.dtype):
        return reason
    if not vector:
        return "the columns of grad_weight are not adjacent"
    slot = _slot(ids, grad.dtype, table, vector, accumulate=True)

    def call(ids: Tensor, table: Tensor, grad: Tensor) -> Any:
        if not 0 < ids.numel() <= _MOST:
            return leave_to_torch("embedding_backward_", _TOO_MANY if ids.numel() else fallback.EMPTY)
        with torch.no_grad():
            slot.runner("embedding_backward_")(table, ids, grad, first_id, padding_id)
        torch_internals.mark_written(table)
        return table

    return call


serve = CallSite("embedding", bind, FIXED_DIMS).call
_accumulating = CallSite("embedding_backward_", _bind_accumulating, (*FIXED_DIMS, 1))


def check(name: str, table: Any, ids: Any, padding_idx: Any, vocab_start: Any) -> int:
    """Returns the global id of the padding."""
    if checks.floating(name, table).ndim != 2:
        raise ValueError(f"{name} must have two dimensions, got shape {tuple(table.shape)}")
    checks.same_device("ids", checks.indices("ids", ids), name, table)
    if vocab_start is not None:
        checks.integer("vocab_start", vocab_start, 0)
    if padding_idx is None:
        return NO_PADDING
    if vocab_start is None:
        return checks.padding_row(padding_idx, name, table)
    checks.integer("padding_idx", padding_idx, 0)
    return int(padding_idx)


def _mismatch(ids: Tensor, table: Tensor, grad_dtype: torch.dtype) -> str | None:
    if table.ndim != 2 or ids.dtype not in checks.INDEX_DTYPES or ids.device != table.device:
        return "the ids do not suit the table"
    if not table.numel() or table.shape[0] > _MOST:
        return "the table is empty, or has 2³¹ rows"
    return fallback.support_reason(table.device, table.dtype, grad_dtype)


def _has_dense_rows(table: Tensor) -> bool:
    return (table.shape[1] == 1 or table.stride(1) == 1) and (table.shape[0] == 1 or table.stride(0) >= table.shape[1])


def _store_vector(table: Tensor) -> int:
    """A gradient in a flat buffer can start anywhere."""
    return math.gcd(
        vector_for(table.shape[1], dtype_name(table.dtype)), table.stride(0), table.data_ptr() // table.itemsize
    )


def _slot(ids: Tensor, grad_dtype: torch.dtype, table: Tensor, vector: int, accumulate: bool) -> Slot:
    key = EmbeddingKey(
        table.shape[1], dtype_name(ids.dtype), dtype_name(grad_dtype), dtype_name(table.dtype), vector, accumulate
    )
    return current().tuner.slot(key, device.describe(table.device))


def _look_up(ids: Tensor, weight: Tensor, padding_id: int, vocab_start: int | None) -> Tensor:
    rows, width = weight.shape
    # PyTorch's CUDA backward faults on a width of 0, and an empty shard has no row to stand in for others' ids.
    if not width or (not rows and vocab_start is not None):
        return weight.sum(0).expand(*ids.shape, width).clone()
    if vocab_start is None:
        return F.embedding(ids, weight, None if padding_id == NO_PADDING else padding_id)
    local = ids.long() - vocab_start
    foreign = (ids < 0) | (local < 0) | (local >= rows)
    padding_row = padding_id - vocab_start if 0 <= padding_id - vocab_start < rows else None
    return F.embedding(local.masked_fill(foreign, 0), weight, padding_row).masked_fill(foreign.unsqueeze(-1), 0)


class TunedEmbedding(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, ids: Tensor, problem: tuple[BoundBackward, torch.Size, int | None, int]
    ) -> Tensor:
        _, _, vocab_start, padding_id = ctx.problem = problem
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(ids)
        return _look_up(ids, weight, padding_id, vocab_start)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:  # the output is not in the loss, so the table gets no gradient, not a zero one
            return None, None, None
        (ids,), (backward, shape, vocab_start, padding_id) = ctx.saved_tensors, ctx.problem
        table = torch.zeros(shape, dtype=grad.dtype, device=grad.device)
        return backward.run((table, ids, grad), int(vocab_start or 0), padding_id), None, None


_apply = torch_internals.bare_apply(TunedEmbedding)
