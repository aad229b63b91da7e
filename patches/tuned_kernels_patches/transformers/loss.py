"""The loss of every model whose `loss_function` is Transformers' `ForCausalLMLoss`.

The registry swaps that function in `LOSS_MAPPING` and under each of its names at once. `Trainer` compares the two by
identity to learn that labels are shifted, and would count the wrong tokens if they differed.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuned_kernels.dispatch import fallback
from tuned_kernels.ops.losses import call
from tuned_kernels.ops.losses.formula import Formula
from tuned_kernels.patching.registry import Declined, Registry
from tuned_kernels.state import current
from tuned_kernels_patches.transformers.deferred_logits import DeferredLogits
from tuned_kernels_patches.transformers.fused_head import FusedHeads

_PATCH = "transformers.loss"
_HOME = "transformers.loss.loss_utils"
_PARAMETERS = {
    "ForCausalLMLoss": "logits labels vocab_size num_items_in_batch ignore_index shift_labels kwargs",
    "fixed_cross_entropy": "source target num_items_in_batch ignore_index kwargs",
}


def register(registry: Registry) -> None:
    def is_in_force(function: Any) -> bool:
        return registry.is_in_force(_PATCH, function)

    registry.offer_once_imported(_PATCH, f"{_HOME}:ForCausalLMLoss", functools.partial(_swap, is_in_force))
    FusedHeads(registry, is_in_force)


def _swap(is_in_force: Callable[[Any], bool], stock: Any) -> Callable[..., Any]:
    if not _is_stock(stock):
        raise Declined("it has been replaced, or takes other arguments than those that we know")
    serve = call.patch_site(_PATCH, small_dtype=torch.float32).call
    is_stock = functools.lru_cache(1)(_is_stock)

    def on_kernel(logits: Any, formula: Formula, target: Tensor | str) -> Any:
        reason = target if isinstance(target, str) else None
        # Liger's cross-entropy, for one, takes the place of PyTorch's.
        if not is_stock(stock.__globals__["fixed_cross_entropy"]) or fallback.replacement_reason(F.cross_entropy):
            reason = "a function that the stock loss calls has been replaced"
        if reason:
            return fallback.decline("cross_entropy", reason)
        if isinstance(logits, DeferredLogits):
            assert isinstance(target, Tensor)
            if (fused := logits.fused_loss(formula, target, _expect_edits)) is not None:
                return fused
            logits = logits.as_subclass(Tensor)
        return serve(formula, logits, target)

    @functools.wraps(stock)
    def loss(
        logits: Any,
        labels: Any,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Any = None,
        **kwargs: Any,
    ) -> Any:
        result = None
        if is_dynamo_compiling():
            fallback.leave_to_torch("cross_entropy", fallback.COMPILED)
        elif is_in_force(loss):
            formula = Formula(ignore_index, "mean" if num_items_in_batch is None else "sum")
            result = on_kernel(logits, formula, _target(logits, labels, vocab_size, ignore_index, shift_labels))
        if result is None:
            return stock(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs)
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.to(result.device)
        return result if num_items_in_batch is None else result / num_items_in_batch

    return loss


def _target(logits: Any, labels: Any, vocab_size: Any, ignore_index: Any, shift_labels: Any) -> Tensor | str:
    """The label of each row of logits, or the reason why the stock code must run, or raise its own error."""
    given = labels if shift_labels is None else shift_labels
    if not (isinstance(logits, Tensor) and isinstance(given, Tensor) and type(ignore_index) is int):
        return "the logits or the labels are not tensors, or ignore_index is not an int"
    if reason := fallback.call_reason(given) or (fallback.NESTED if logits.is_nested else None):
        return reason
    if given.dtype is not torch.int64:
        return "the labels are not int64"
    if logits.shape[-1:] != (vocab_size,) or not given.ndim or given.numel() != logits.shape[:-1].numel():
        return "the logits do not have vocab_size classes, or the labels are not one for each row"
    if not logits.is_contiguous() and list(logits.stride()) != sorted(logits.stride(), reverse=True):
        return "the logits are transposed"
    if shift_labels is None:
        given = F.pad(given, (0, 1), value=ignore_index)[..., 1:]
    return given.contiguous().reshape(logits.shape[:-1]).to(logits.device)


def _expect_edits() -> None:
    """The job edits logits that were deferred, so it will edit them when they are stored."""
    current().edits[_PATCH].add([0])


def _is_stock(function: Any) -> bool:
    code = getattr(function, "__code__", None)
    if code is None or function.__globals__.get("__name__") != _HOME:
        return False
    return " ".join(inspect.signature(function).parameters) == _PARAMETERS.get(code.co_name)
