"""Megatron's `vocab_parallel_cross_entropy`, which RL frameworks call, and so does a model that has no loss flag.

A back end that `--cross-entropy-loss-fusion` chose never calls this function, and so stays.

Megatron's code and ours have different collectives. So Megatron's runs only for a reason that all ranks share, and for
any other reason our reference does.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tuned_kernels.dispatch import fallback
from tuned_kernels.ops.losses import call
from tuned_kernels.ops.losses.formula import Formula, check
from tuned_kernels.patching.registry import Declined
from tuned_kernels.runtime.layout import dtype_name
from tuned_kernels.state import current

SMOOTHED = "Megatron smooths labels in its own way"
BATCH_INVARIANT = "Megatron's batch-invariant mode fixes the order of its own sums"


def register(offer: Callable[..., None], has: Callable[[str], bool]) -> None:
    home = "ops.loss.cross_entropy" if has("ops.loss.cross_entropy") else "tensor_parallel.cross_entropy"
    offer("loss", f"{home}:vocab_parallel_cross_entropy", _vocab_parallel)


def _vocab_parallel(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    # Megatron's code has a dozen launches and three collectives, so no call is too small for ours.
    serve = call.patch_site("megatron.loss").call
    megatron = getattr(original, "__globals__", {})
    if not megatron.get("__name__", "").startswith("megatron.core."):
        raise Declined("another library has replaced it")
    known = ("vocab_parallel_logits", "target", "label_smoothing", "tp_group", "batch_invariant_tp_shards")
    parameters = tuple(inspect.signature(original).parameters)
    if parameters not in (known[:3], known[:4], known):
        raise Declined(f"it has arguments that this release does not know: {', '.join(parameters)}")

    def ours(
        vocab_parallel_logits: Tensor,
        target: Tensor,
        label_smoothing: float = 0.0,
        tp_group: Any = None,
        batch_invariant_tp_shards: int | None = None,
    ) -> Any:
        logits = vocab_parallel_logits
        group = megatron["get_tensor_model_parallel_group"]() if tp_group is None else tp_group
        formula = Formula(None, "none", group=group)
        is_batch_invariant = (
            current().routing.batch_invariant or megatron.get("is_batch_invariant_mode_enabled", bool)()
        )
        reason = SMOOTHED if label_smoothing else BATCH_INVARIANT if is_batch_invariant else None
        if reason := reason or _unusual(formula, logits, target):
            return fallback.leave_to_torch(call.OP, reason)
        loss = serve(formula, logits, target)
        if loss is None and formula.shards > 1:
            return call.in_torch(formula, logits.clone(), target.clone())  # the caller may edit its own in place
        return loss

    @functools.wraps(original)
    def vocab_parallel_cross_entropy(*args: Any, **kwargs: Any) -> Any:
        loss = ours(*args, **kwargs)
        return original(*args, **kwargs) if loss is None else loss

    return vocab_parallel_cross_entropy


def _unusual(formula: Formula, logits: Tensor, target: Tensor) -> str | None:
    """A reason in the shapes or the dtypes, which all ranks share."""
    try:
        check(formula, logits, target)
    except (TypeError, ValueError) as error:
        return str(error)
    return None if logits.dtype in fallback.FLOATS else f"{dtype_name(logits.dtype)} has no kernel"
