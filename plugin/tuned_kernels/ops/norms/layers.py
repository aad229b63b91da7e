"""The `forward` of torch.nn's norms: the stock one's single line, with our call site tried first."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tuned_kernels.dispatch import fallback, in_place
from tuned_kernels.dispatch.site import Bound, CallSite
from tuned_kernels.ops.norms.call import autocast_widens, bind
from tuned_kernels.ops.norms.formula import Formula
from tuned_kernels.ops.norms.keys import Kind

Forward = Callable[..., Any]

_DEFAULT_RMS_EPS = torch.finfo(torch.float32).eps  # torch's, for every dtype that is computed in fp32


def rms_norm_forward(stock: Forward, patch: str | None = None) -> Forward:
    call = CallSite("rms_norm", functools.partial(_bind, "rms", patch), takes_dtensors=True).call

    @functools.wraps(stock)
    def forward(self: Any, x: Tensor) -> Any:
        shape, weight, eps = self.normalized_shape, self.weight, self.eps
        y = call((shape, eps, F.rms_norm, torch.rms_norm), x, weight)
        return F.rms_norm(x, shape, weight, eps) if y is None else y

    return forward


def layer_norm_forward(stock: Forward, patch: str | None = None) -> Forward:
    call = CallSite("layer_norm", functools.partial(_bind, "layer", patch), takes_dtensors=True).call

    @functools.wraps(stock)
    def forward(self: Any, input: Tensor) -> Any:
        shape, weight, bias, eps = self.normalized_shape, self.weight, self.bias, self.eps
        y = call((shape, eps, F.layer_norm, torch.layer_norm), input, weight, bias)
        return F.layer_norm(input, shape, weight, bias, eps) if y is None else y

    return forward


def _bind(kind: Kind, patch: str | None, constants: Any, x: Tensor, *parameters: Any) -> Bound | str:
    (shape, eps, *functions), op = constants, f"{kind}_norm"
    if reason := fallback.replacement_reason(*functions):
        return reason
    if tuple(shape) != x.shape[-1:]:
        return "normalized_shape is not just the input's last dimension"
    eps = _DEFAULT_RMS_EPS if eps is None and kind == "rms" else eps
    formula = Formula(op, kind, eps, torch.float32 if autocast_widens(op, x) else None)
    operands = (x, *parameters)
    # PyTorch's fused operators save their operands as they are, unless they convert them. RMSNorm's copies strides too.
    dtypes = {formula.out_dtype or x.dtype, *(each.dtype for each in operands if each is not None)}
    if patch is None or (len(dtypes) == 1 and kind == "layer"):
        return bind(formula, *operands)
    fused = len(dtypes) == 1 and (x.is_cuda or x.dtype is torch.float32)
    saved = range(len(operands) if fused else 0)
    bound = bind(formula, *operands, patch=patch, saved_by_stock=saved if x.is_contiguous() else saved[1:])
    return bound if isinstance(bound, str) else in_place.allowing_edits(patch, bound, operands, saved)
