"""The `forward` of `torch.nn.CrossEntropyLoss`: the stock one, with our call site tried first."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tuned_kernels.dispatch import fallback
from tuned_kernels.dispatch.fallback import leave_to_torch
from tuned_kernels.dispatch.site import Bound, CallSite
from tuned_kernels.ops.losses import call
from tuned_kernels.ops.losses.formula import Formula

Forward = Callable[..., Any]

WEIGHTED = "the loss has class weights"
SOFT = "the target holds probabilities, not labels"
SCATTERED = "a token's classes are not adjacent in memory"


def cross_entropy_forward(stock: Forward, patch: str | None = None) -> Forward:
    """A patch's calls stay with PyTorch if they are small, and may be edited in place as the stock layer's may."""
    serve = CallSite(call.OP, functools.partial(_bind, patch), call.FIXED_DIMS).call

    def classes_last(self: Any, input: Tensor, target: Tensor) -> Any:
        if reason := WEIGHTED if self.weight is not None else fallback.call_reason(input):
            return leave_to_torch(call.OP, reason)
        options = (self.ignore_index, self.reduction, self.label_smoothing, F.cross_entropy)
        return serve(options, input.movedim(1, -1) if input.ndim > 2 else input, target)

    @functools.wraps(stock)
    def forward(self: Any, input: Tensor, target: Tensor) -> Any:
        loss = classes_last(self, input, target)
        return stock(self, input, target) if loss is None else loss

    return forward


def _bind(patch: str | None, constants: Any, logits: Tensor, target: Tensor) -> Bound | str:
    ignore_index, reduction, label_smoothing, functional = constants
    if reason := fallback.replacement_reason(functional):  # it calls no public operator
        return reason
    if target is None or ignore_index is None:
        return "target or ignore_index is None"
    if target.dtype is not torch.int64:  # PyTorch refuses int32
        return SOFT if target.is_floating_point() else "the labels are not int64"
    formula = Formula(ignore_index, reduction, label_smoothing)
    bound = call.bind(formula, logits, target, patch, logits.dtype if patch else None)
    if isinstance(bound, str):
        return bound
    dtype = torch.float32 if torch.is_autocast_enabled(logits.device.type) else logits.dtype

    def in_stock_dtype(logits: Tensor, target: Tensor) -> Any:
        if logits.stride(-1) != 1 and logits.shape[-1] > 1:  # as in an image, for which PyTorch has its own kernels
            return leave_to_torch(call.OP, SCATTERED)
        loss = bound(logits, target)
        return None if loss is None else loss.to(dtype)

    return in_stock_dtype
