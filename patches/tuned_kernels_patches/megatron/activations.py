"""The SwiGLU and GeGLU that Megatron compiles, and compiles again for a second token count.

Only the functions that compute are swapped. The autograd functions around them stay, with their fp8 store and offload.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.dispatch import fallback
from tuned_kernels.dispatch.fallback import leave_to_torch
from tuned_kernels.dispatch.site import Bound, CallSite
from tuned_kernels.ops.activations.call import width_reason
from tuned_kernels.ops.activations.formula import OP, Formula, check, describe
from tuned_kernels.ops.activations.keys import Activation, GatingBackwardKey, GatingForwardKey
from tuned_kernels.patching.registry import Declined
from tuned_kernels.runtime import device
from tuned_kernels.state import current

Function = Callable[..., Any]

# By module: its activation, and its functions with their parameters. `y` packs gate and up, and `g` is the upstream
# gradient. Megatron gives `bias_geglu` its input first, against the names of its parameters.
_SWIGLU = {
    "swiglu": "y",
    "bias_swiglu": "y bias",
    "weighted_swiglu": "y weights",
    "swiglu_back": "g y",
    "bias_swiglu_back": "g y bias",
    "weighted_swiglu_back": "g y weights",
}
_GEGLU = {"geglu": "y", "bias_geglu": "y bias", "geglu_back": "g y", "bias_geglu_back": "g y bias"}
_MODULES: dict[str, tuple[Activation, dict[str, str]]] = {
    "fusions.fused_bias_swiglu": ("silu", _SWIGLU),
    "fusions.fused_bias_geglu": ("gelu_tanh", _GEGLU),
}
_CLAMPED = "the SwiGLU is clamped, which Megatron's own kernel does"
_BROADCASTS = "the bias, the weights or the gradient would have to broadcast"


def register(offer: Callable[..., None], has: Callable[[str], bool]) -> None:
    for module, (activation, functions) in _MODULES.items():
        for name, parameters in functions.items():
            offer(f"activation.{name}", f"{module}:{name}", functools.partial(swapping, activation, parameters.split()))
    if has("fusions.fused_swiglu_triton"):
        offer("activation.triton", "fusions.fused_swiglu_triton:_kernels", choosing_kernels)


def swapping(activation: Activation, roles: list[str], original: Function) -> Function:
    if sorted(names := list(inspect.signature(original).parameters)) != sorted(roles):
        raise Declined(f"it has arguments whose meaning is not known: {', '.join(names)}")
    places = [roles.index(role) if role in roles else -1 for role in ("y", "bias", "weights", "g")]

    @functools.wraps(original, updated=())  # a compiled function's attributes would make this pass for one
    def swapped(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != len(roles):
            leave_to_torch(OP, "the arguments are not given as Megatron's autograd functions give them")
        elif (result := _serve(activation, *[None if place < 0 else args[place] for place in places])) is not None:
            return result
        return original(*args, **kwargs)

    return swapped


def choosing_kernels(original: Function) -> Function:
    """Newer releases pick Triton kernels of their own for a SwiGLU with no bias. Those still take the clamped one."""

    def forward(x: Tensor, weights: Any = None, clamp: float | None = None) -> Any:
        if clamp:
            leave_to_torch(OP, _CLAMPED)
        elif (y := _serve("silu", x, None, weights, None)) is not None:
            return y
        return original(x.shape[-1] // 2)[0](x, weights=weights, clamp=clamp)

    def backward(
        grad: Tensor, x: Tensor, out_dtype: Any = None, weights: Any = None, clamp: float | None = None
    ) -> Any:
        if clamp or out_dtype is not x.dtype:
            leave_to_torch(OP, _CLAMPED if clamp else "the input was stored in fp8, which Megatron's own kernel reads")
        elif (grads := _serve("silu", x, None, weights, grad)) is not None:
            return grads
        return original(x.shape[-1] // 2)[1](grad, x, out_dtype=out_dtype, weights=weights, clamp=clamp)

    kernels: tuple[Function, Function] = forward, backward
    for ours, theirs in zip(kernels, original(1), strict=True):
        if (names := list(inspect.signature(theirs).parameters)) != list(inspect.signature(ours).parameters):
            raise Declined(f"its kernels have arguments whose meaning is not known: {', '.join(names)}")
    return functools.wraps(original)(lambda n_cols: kernels)


def _bind(activation: Activation, x: Tensor, bias: Any, weights: Any, grad: Any) -> Bound | str:
    """The forward or, given `grad`, the backward, with no autograd node. The caller's is Megatron's."""
    formula, operands = (
        Formula(activation, "gate_first"),
        [each for each in (x, bias, weights, grad) if each is not None],
    )
    check(formula, x, None)
    if reason := fallback.support_reason(x.device, *(each.dtype for each in operands)) or width_reason(x):
        return reason
    if torch.is_grad_enabled() and any(each.requires_grad for each in operands):
        return "autograd follows the call itself, as in a double backward"
    if any(each.device != x.device or (each is not weights and each.dtype is not x.dtype) for each in operands):
        return "the operands differ in dtype or device"
    gating = describe(formula, x, None, bias, weights)
    if (bias is not None and bias.shape != x.shape[-1:]) or (grad is not None and grad.shape[-1:] != (gating.width,)):
        return _BROADCASTS
    key = GatingForwardKey(gating) if grad is None else GatingBackwardKey(gating)
    slot = current().tuner.slot(key, device.describe(x.device))

    def call(x: Tensor, bias: Any, weights: Any, grad: Any) -> Any:
        rows = x.shape[:-1]
        if (weights is not None and weights.shape != (*rows, 1)) or (grad is not None and grad.shape[:-1] != rows):
            return leave_to_torch(OP, _BROADCASTS)
        if x.numel():
            run = slot.runner(OP, grad is None)
        else:  # an expert with no tokens, for which Megatron's function would be compiled again
            leave_to_torch(OP, fallback.EMPTY)
            run = slot.reference
        if grad is None:
            return run(x, None, bias, weights)
        grad_x, _, grad_weights = run(x, None, bias, weights, grad)
        return grad_x if weights is None else (grad_x, grad_weights)

    return call


_serve = CallSite(OP, _bind, fixed_dims=(1, 1, 0, 1)).call
