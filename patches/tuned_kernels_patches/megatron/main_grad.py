"""A look-up whose backward adds its rows straight into the weight's `main_grad`, with no dense gradient."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tuned_kernels import ops
from tuned_kernels.dispatch import fallback
from tuned_kernels.ops.embeddings import reference
from tuned_kernels.ops.embeddings.op import NO_PADDING
from tuned_kernels.runtime import torch_internals


def suits(ids: Tensor, weight: Any) -> bool:
    """Whether Megatron's DDP owns the gradient, and no hook of the user's waits to see it."""
    return (
        not (fallback.call_reason(ids, weight) or fallback.support_reason(weight.device, weight.dtype))
        and weight.requires_grad
        and torch.is_grad_enabled()
        and hasattr(weight, "grad_added_to_main_grad")
        and not hasattr(weight, "__fsdp_param__")
        and getattr(getattr(weight, "main_grad", None), "shape", None) == weight.shape
        and not torch_internals.has_gradient_hooks(weight)
    )


class _LookUp(torch.autograd.Function):
    """weight[rows]. `ids` are the same tokens before those of other shards were mapped to a row of this one."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: Tensor, ids: Tensor, vocab_start: int) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(ids)
        ctx.weight, ctx.vocab_start = weight, vocab_start
        return F.embedding(rows, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return None, None, None, None
        (ids,) = ctx.saved_tensors
        weight, accumulator = ctx.weight, ctx.next_functions[0][0]
        if not torch_internals.will_accumulate(accumulator):
            return _dense_gradient(weight, ids, grad, ctx.vocab_start), None, None, None
        ops.embedding_backward_(weight.main_grad, ids, grad, vocab_start=ctx.vocab_start)
        _stand_in_for_gradient(weight, accumulator)
        return None, None, None, None


def _dense_gradient(weight: Tensor, ids: Tensor, grad: Tensor, vocab_start: int) -> Tensor:
    if reason := fallback.backward_reason(grad):
        fallback.leave_to_torch("embedding_backward_", reason)
        return reference.embedding_sums(ids, grad, len(weight), vocab_start, NO_PADDING)
    return ops.embedding_backward_(torch.zeros_like(weight, dtype=torch.float32), ids, grad, vocab_start=vocab_start)


def _stand_in_for_gradient(weight: Tensor, accumulator: Any) -> None:
    """Do for Megatron's hook, which runs after `accumulator`, what autograd would have done had it been given one.

    The hook wants `weight.grad` to exist, and adds it to `main_grad`: an empty sparse one adds nothing. Returned from
    the backward, it would make autograd copy a tied output layer's gradient. `grad_added_to_main_grad` is never set,
    since that drops the gradient of every other use of the weight.
    """
    producer = torch.cuda.current_stream(weight.device) if weight.is_cuda else None

    def before_accumulating(grads: tuple[Tensor | None]) -> None:
        handle.remove()
        if producer and (consumer := torch.cuda.current_stream(weight.device)) != producer:
            consumer.wait_stream(producer)  # Megatron makes its hooks on a side stream
        if grads[0] is None and weight.grad is None:
            weight.grad = torch.empty(weight.shape, dtype=weight.dtype, device=weight.device, layout=torch.sparse_coo)

    handle = accumulator.register_prehook(before_accumulating)


look_up: Callable[[Tensor, Tensor, Tensor, int], Tensor] = torch_internals.bare_apply(_LookUp)
