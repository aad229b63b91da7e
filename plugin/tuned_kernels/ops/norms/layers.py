"""The `forward` of torch.nn's norms: the stock one's single line, with our call site tried first."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import LayerNorm, Parameter

from tuned_kernels.dispatch import fallback, in_place
from tuned_kernels.dispatch.fallback import leave_to_torch
from tuned_kernels.dispatch.site import Bound, CallSite
from tuned_kernels.ops.norms.call import autocast_widens, bind, routing_limit
from tuned_kernels.ops.norms.formula import Formula, describe
from tuned_kernels.ops.norms.keys import Kind
from tuned_kernels.runtime import torch_internals
from tuned_kernels.runtime.modes import function_modes
from tuned_kernels.state import current

Forward = Callable[..., Any]

_DEFAULT_RMS_EPS = torch.finfo(torch.float32).eps  # torch's, for every dtype that is computed in fp32
_SMALL = ("layer_norm", fallback.SMALL)
_layer_norm = torch_internals.operator("layer_norm")


def rms_norm_forward(stock: Forward, patch: str | None = None) -> Forward:
    site = CallSite("rms_norm", functools.partial(bind_functional, "rms", patch), takes_dtensors=True)
    held = torch_internals.holder(call=site.call)

    @functools.wraps(stock)
    def forward(self: Any, x: Tensor) -> Any:
        if is_dynamo_compiling():
            leave_to_torch("rms_norm", fallback.COMPILED)
            return stock(self, x)
        shape, weight, eps = self.normalized_shape, self.weight, self.eps
        y = held.call((shape, eps, F.rms_norm, torch.rms_norm), x, weight)
        return F.rms_norm(x, shape, weight, eps) if y is None else y

    return forward


def layer_norm_forward(stock: Forward, patch: str | None = None) -> Forward:
    """Stock LayerNorm is fused already, so a small call gains nothing that could pay for a guard, and skips it.

    Three spared frames pay for most of its own checks: that of `F.layer_norm`, and two of `Module.__getattr__`.
    """
    small = _SmallCalls(patch)
    held = torch_internals.holder(call=CallSite("layer_norm", small.bind, takes_dtensors=True).call, small=small)

    @functools.wraps(stock)
    def forward(self: Any, input: Tensor) -> Any:
        if is_dynamo_compiling():
            leave_to_torch("layer_norm", fallback.COMPILED)
            return stock(self, input)
        shape, eps, own = self.normalized_shape, self.eps, self.__dict__
        if (
            type(self) is LayerNorm
            and "weight" not in own
            and "bias" not in own
            and "weight" in (parameters := own["_parameters"])
            and "bias" in parameters
        ):
            weight, bias = parameters["weight"], parameters["bias"]
        else:
            weight, bias = self.weight, self.bias
        if (
            type(input) is Tensor
            and type(weight) is Parameter
            and type(shape) is tuple
            and not function_modes()
            and (limit := (small := held.small).limits.get((shape, input.dtype, weight.dtype)))
            and input.nbytes < limit
            and (small.tuner.frozen or not is_grad_enabled())  # a training call in the warm-up must meet its keys
            and F.layer_norm is small.functional
            and torch.layer_norm is _layer_norm
        ):
            small.calls[_SMALL] += 1
            return _layer_norm(input, shape, weight, bias, eps)
        y = held.call((shape, eps, F.layer_norm, torch.layer_norm), input, weight, bias)
        return F.layer_norm(input, shape, weight, bias, eps) if y is None else y

    return forward


class _SmallCalls:
    """The routing limits, in bytes, of the calls that a LayerNorm's site has bound, by shape and dtypes."""

    def __init__(self, patch: str | None) -> None:
        self._patch = patch
        self.limits: dict[tuple[Any, ...], int] = {}

    def bind(self, constants: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Bound | str:
        bound = bind_functional("layer", self._patch, constants, x, weight, bias)
        if not isinstance(bound, str) and weight is not None and type(x) is Tensor:
            (shape, eps, self.functional, _), state = constants, current()
            self.calls, self.tuner, formula = state.journal.calls, state.tuner, _formula("layer", eps, x)
            limit = routing_limit(formula, describe(formula, x, weight, bias, None), x) * x.itemsize
            key = shape, x.dtype, weight.dtype
            self.limits[key] = min(self.limits.get(key, limit), limit)  # autocast may make such a call another's
            state.on_change.add(self.limits.clear)
        return bound


def _formula(kind: Kind, eps: float | None, x: Tensor) -> Formula:
    op, eps = f"{kind}_norm", _DEFAULT_RMS_EPS if eps is None and kind == "rms" else eps
    return Formula(op, kind, eps, torch.float32 if autocast_widens(op, x) else None)  # type: ignore[arg-type]


def bind_functional(kind: Kind, patch: str | None, constants: Any, x: Tensor, *parameters: Any) -> Bound | str:
    """The constants are the normalised shape, eps, and the function and the operator that the stock code calls."""
    shape, eps, *functions = constants
    if reason := fallback.replacement_reason(*functions):
        return reason
    if tuple(shape) != x.shape[-1:]:
        return "normalized_shape is not just the input's last dimension"
    formula, operands = _formula(kind, eps, x), (x, *parameters)
    # PyTorch's fused operators save their operands as they are, unless they convert them. RMSNorm's copies strides too.
    dtypes = {formula.out_dtype or x.dtype, *(each.dtype for each in operands if each is not None)}
    if patch is None or (len(dtypes) == 1 and kind == "layer"):
        return bind(formula, *operands)
    fused = (len(dtypes) == 1 and (x.is_cuda or x.dtype is torch.float32)) or formula.out_dtype  # autocast converts
    dtype = formula.out_dtype or x.dtype
    saved = [index for index, each in enumerate(operands) if fused and each is not None and each.dtype is dtype]
    bound = bind(formula, *operands, patch=patch, saved_by_stock=saved)
    return bound if isinstance(bound, str) else in_place.allowing_edits(patch, bound, operands, saved)
