"""The step of `torch.optim.Adam` and `AdamW` with `fused=True`, which is `Trainer`'s default.

The optimizer, its hooks and its state stay as they are. Only the function that launches the fused kernel is swapped.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from tuned_kernels.dispatch import fallback
from tuned_kernels.ops.adam.call import Planner
from tuned_kernels.ops.adam.keys import OP, Options, Tensors
from tuned_kernels.patching.registry import Declined, Registry
from tuned_kernels.runtime import device, modes, torch_internals

_PATCH = "torch.fused_adam"
_HOME = "torch.optim.adam"
_PARAMETERS = (
    "params grads exp_avgs exp_avg_sqs max_exp_avg_sqs state_steps grad_scale found_inf amsgrad has_complex "
    "beta1 beta2 lr weight_decay eps maximize capturable differentiable decoupled_weight_decay"
)


def register(registry: Registry) -> None:
    registry.offer(_PATCH, f"{_HOME}:_fused_adam", functools.partial(_swap, registry))


def _is_stock(function: Any) -> bool:
    """At its first use torch.compile wraps what the target holds for good, which may be an earlier patch of ours."""
    home = getattr(function, "__globals__", {}).get("__name__")
    if home in (__name__, "torch._dynamo.eval_frame"):
        return _is_stock(function.__wrapped__)
    return home == _HOME and " ".join(inspect.signature(function).parameters) == _PARAMETERS


def _swap(registry: Registry, stock: Callable[..., None]) -> Callable[..., None]:
    if not _is_stock(stock):
        raise Declined("it has been replaced, or takes other arguments than those that we know")
    step = functools.partial(_step, Planner())
    # At its first use torch.compile hides the target from itself. A patch that comes later must hide its own step: once
    # a group has had no gradients, the compiler leaves `fused_adam` to Python, and would compile all that it calls.
    hidden_step = torch_internals.never_traced(step) if hasattr(stock, "__wrapped__") else step

    @functools.wraps(stock)
    def fused_adam(*lists: Any, **named: Any) -> None:
        if is_dynamo_compiling():
            fallback.leave_to_torch(OP, fallback.COMPILED)
        elif len(lists) == 6 and lists[0] and registry.is_in_force(_PATCH, fused_adam):
            if (reason := hidden_step(lists, named)) is None:
                return
            fallback.leave_to_torch(OP, reason)
        stock(*lists, **named)

    return fused_adam


def _step(planner: Planner, lists: tuple[Any, ...], named: dict[str, Any]) -> str | None:
    """Take the step, or return the reason why the stock code must."""
    if planner.was_small(lists[0]):
        return fallback.SMALL
    options = Options._make(map(named.get, Options._fields))
    if any(map(named.get, ("amsgrad", "maximize", "differentiable"))) or torch.is_grad_enabled():
        return "the optimizer has amsgrad, maximize or differentiable, or autograd follows its step"
    if named.get("grad_scale") is not None or named.get("found_inf") is not None:
        return "a GradScaler leaves it to the step to unscale the gradients"
    if not all(isinstance(each, int | float) for each in options):
        return "lr, a beta or another option is not a Python number"
    if options.weight_decay and not named.get("decoupled_weight_decay"):
        return "Adam adds its weight decay to the gradient, which the kernel would round differently"
    if device.is_capturing():
        return "a CUDA graph is being captured"
    if not all(map(torch_internals.is_operator, (torch._fused_adam_, torch._fused_adamw_))):
        return "the operator that the stock step calls has been replaced"
    return modes.interception() or planner.step(Tensors._make((*lists[:4], lists[5])), options)
