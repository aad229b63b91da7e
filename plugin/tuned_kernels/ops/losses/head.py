"""The output layer and the loss in one."""

from torch import Tensor

from tuned_kernels.dispatch import fallback
from tuned_kernels.runtime import device
from tuned_kernels.state import current

_FEWEST_LOGITS = 2**26


def reason_to_store(x: Tensor, weight: Tensor, bias: Tensor | None = None, routed: bool = True) -> str | None:
    """Why a patch should compute this head's logits and keep them, or None if it should fuse the head."""
    dtypes = (each.dtype for each in (x, weight, bias) if each is not None)
    if reason := fallback.call_reason(x, weight, bias) or fallback.support_reason(x.device, *dtypes):
        return reason
    limit = current().limit("head logits", _FEWEST_LOGITS, device.describe(x.device)) if routed else 0
    return fallback.SMALL if x.shape[:-1].numel() * len(weight) < limit else None
