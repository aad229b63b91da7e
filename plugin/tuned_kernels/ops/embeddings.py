"""The embedding: PyTorch's look-up, and a backward that touches only the rows in the batch."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuned_kernels import torch_internals
from tuned_kernels.launchers import device, reference
from tuned_kernels.launchers.keys import EmbeddingKey
from tuned_kernels.launchers.layout import dtype_name, vector_for
from tuned_kernels.ops import checks, support
from tuned_kernels.tuning.tuner import Slot, current

NO_PADDING = -1
MOST_ROUTED = 3072  # up to this many tokens PyTorch's backward is one launch, and ours five
_MOST = 2**31 - 2  # rows of a table, and tokens: each takes half of a sort key
_TOO_MANY = "the batch has 2³¹ tokens"


def embedding(ids: Tensor, weight: Tensor, *, padding_idx: int | None = None, vocab_start: int | None = None) -> Tensor:
    """weight[ids], with a dense gradient that is summed in fp32, rounded once, and the same to the bit in every run.

    With `vocab_start`, `weight` holds the ids from there on, `padding_idx` is a global id, and ids of other shards
    give zeros and no gradient.
    """
    padding_id = _check("weight", weight, ids, padding_idx, vocab_start)
    looked_up = serve(ids, weight, padding_id, vocab_start)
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
    padding_id = _check("grad_weight", grad_weight, ids, padding_idx, vocab_start)
    checks.same_device("grad_output", checks.floating("grad_output", grad_output), "grad_weight", grad_weight)
    checks.shape("grad_output", grad_output, (*ids.shape, grad_weight.shape[1]), "that of ids and the table's width")
    if (
        any(stride == 0 and size > 1 for size, stride in zip(grad_weight.shape, grad_weight.stride(), strict=True))
        and grad_weight.numel()
    ):
        raise ValueError(f"grad_weight must not overlap itself, got strides {grad_weight.stride()}")

    op, first_id = "embedding_backward_", int(vocab_start or 0)
    reason = support.eager_obstacle(ids, grad_weight, grad_output) or _mismatch(ids, grad_weight, grad_output.dtype)
    if reason is None and not _has_dense_rows(grad_weight):
        reason = "the columns of grad_weight are not adjacent"
    if reason is None:
        slot = _slot(ids, grad_output.dtype, grad_weight, _store_vector(grad_weight), accumulate=True)
        if not 0 < ids.numel() <= _MOST:
            reason = _TOO_MANY if ids.numel() else support.EMPTY
        elif launcher := slot.launcher or current().build(slot):
            current().journal.triton_calls[op] += 1
            launcher.run(grad_weight, ids, grad_output, first_id, padding_id)
            torch_internals.mark_written(grad_weight)
            return grad_weight
    support.leave_to_torch(op, reason or support.UNBUILT)
    with torch.no_grad():
        return grad_weight.add_(reference.embedding_sums(ids, grad_output, grad_weight.shape[0], first_id, padding_id))


def serve(ids: Tensor, weight: Tensor, padding_id: int, vocab_start: int | None, routed: bool = False) -> Tensor | None:
    """The look-up with our backward behind it; or None, counted with its reason, if the caller must do it.

    Only a stand-in for a stock layer is `routed`: PyTorch's backward does not keep the promises of `embedding`.
    """
    plan = support.eager_obstacle(ids, weight) or _plan(ids, weight)
    if isinstance(plan, str):
        reason = plan
    elif not 0 < (tokens := ids.numel()) <= _MOST:
        reason = _TOO_MANY if tokens else support.EMPTY
    elif routed and tokens <= MOST_ROUTED and current().routes(plan.device):
        reason = support.SMALL
        if current().frozen:
            current().routed_widths.add(weight.shape[1])
    elif plan.launcher or current().build(plan):
        current().journal.triton_calls["embedding"] += 1
        looked_up: Tensor = _apply(weight, ids, padding_id, vocab_start, plan)
        return looked_up
    else:
        reason = support.UNBUILT
    support.leave_to_torch("embedding", reason)
    return None


def _plan(ids: Tensor, weight: Tensor) -> Slot | str:
    """The backward's slot for any batch of such ids, or the reason why there is none."""
    if not (weight.requires_grad and torch.is_grad_enabled()):
        return "the table needs no gradient, and the look-up is PyTorch's in any case"
    plans, signature = current().plans, (ids.dtype, ids.device, weight.shape, weight.dtype, weight.device)
    plan: Slot | str | None = plans.get(signature)
    if plan is None:
        plan = plans[signature] = _mismatch(ids, weight, weight.dtype) or _slot(
            ids, weight.dtype, weight, vector_for(weight.shape[1], dtype_name(weight.dtype)), accumulate=False
        )
    return plan


def _check(name: str, table: Any, ids: Any, padding_idx: Any, vocab_start: Any) -> int:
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
    return support.unsupported(table.device, table.dtype, grad_dtype)


def _has_dense_rows(table: Tensor) -> bool:
    return (table.shape[1] == 1 or table.stride(1) == 1) and (table.shape[0] == 1 or table.stride(0) >= table.shape[1])


def _store_vector(table: Tensor) -> int:
    """A gradient in a flat buffer can start anywhere."""
    return math.gcd(
        vector_for(table.shape[1], dtype_name(table.dtype)), table.stride(0), table.data_ptr() // table.itemsize
    )


def _slot(ids: Tensor, grad_dtype: torch.dtype, table: Tensor, vector: int, accumulate: bool) -> Slot:
    tuner = current()
    signature = (table.shape[1], ids.dtype, grad_dtype, table.dtype, vector, accumulate, table.device)
    slot: Slot | None = tuner.plans.get(signature)
    if slot is None:
        key = EmbeddingKey(
            table.shape[1], dtype_name(ids.dtype), dtype_name(grad_dtype), dtype_name(table.dtype), vector, accumulate
        )
        slot = tuner.plans[signature] = tuner.slot(key, device.describe(table.device))
    return slot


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
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding_id: int, vocab_start: int | None, slot: Slot) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.problem = (slot, weight.shape, int(vocab_start or 0), padding_id)
        return _look_up(ids, weight, padding_id, vocab_start)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (ids,) = ctx.saved_tensors
        slot, shape, first_id, padding_id = ctx.problem
        grad = grad if is_dynamo_compiling() else torch_internals.arrived(grad)
        reason = support.backward_obstacle(grad)
        if reason is None and (launcher := slot.launcher or current().build(slot)):
            grad_weight = grad.new_zeros(shape)
            launcher.run(grad_weight, ids, grad, first_id, padding_id)
        else:
            support.leave_to_torch("embedding", reason or support.UNBUILT)
            grad_weight = reference.embedding_sums(ids, grad, shape[0], first_id, padding_id).to(grad.dtype)
        return grad_weight, None, None, None, None


_apply = torch_internals.bare_apply(TunedEmbedding)
