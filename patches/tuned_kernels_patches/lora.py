"""The forward of PEFT's LoRA layer in fewer operators, for a layer with one plain adapter.

It runs the stock code's two products and saves the same tensors in the same order. So a checkpoint may run either code
in its forward and the other in its recomputation. `addmm` would save them in another order, and would scale a gradient
after its product, which in fp16 may have overflowed by then.
"""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Dropout, Identity, Linear, Parameter, functional

from tuned_kernels.dispatch import fallback
from tuned_kernels.dispatch.fallback import leave_to_torch
from tuned_kernels.patching.registry import Registry
from tuned_kernels.runtime.modes import dispatch_modes, function_modes, saved_tensor_hooks
from tuned_kernels.state import current
from tuned_kernels_patches import lora_probe
from tuned_kernels_patches.lora_probe import HELPERS, HOME
from tuned_kernels_patches.recognition.snapshots import observer

_PATCH, _OP = "peft.lora", "lora"
_FUSED = (_OP, fallback.FUSED)
# A product with one of these is exact, in fp16 too, so it can join the sum and change no bit.
_POWERS_OF_TWO = frozenset(2.0**exponent for exponent in range(-14, 16))
_DISCARDING_HOOK = "_checkpoint_hook.__init__.<locals>.pack_hook"  # of a non-reentrant checkpoint's first pass
_linear, _is_tracing = torch._C._nn.linear, torch._C._is_tracing
_read_helpers = operator.attrgetter(*HELPERS)
_read_skipped = operator.attrgetter("Linear.forward", "Identity.forward", "Dropout.forward", "functional.dropout")

Adapter = tuple[str, Tensor, Tensor, Dropout | None]  # its name, its two weights, and its dropout if that drops any


def register(registry: Registry) -> None:
    registry.offer_once_imported(_PATCH, f"{HOME}:Linear.forward", functools.partial(_swap, registry))


def _swap(registry: Registry, stock: Any) -> Callable[..., Any]:
    kind = sys.modules[HOME].Linear
    lora_probe.check_code(kind, stock)
    helpers = _read_helpers(kind)
    # The probe waits for a call, since its thread could wait for ever on the import that applies this patch.
    difference = functools.cache(functools.partial(lora_probe.difference, kind, stock))

    @functools.wraps(stock)
    def forward(self: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            leave_to_torch(_OP, fallback.COMPILED)
        elif registry.is_in_force(_PATCH, forward):
            found: Adapter | str
            if args or kwargs:
                found = "the call has more arguments than its input"
            elif type(self) is not kind or _read_helpers(kind) != helpers or not vars(self).keys().isdisjoint(HELPERS):
                found = "the layer is of a subclass, or has another method in place of one of PEFT's"
            else:
                found = difference() or _plain_adapter(self, x)
            if not isinstance(found, str):
                return _adapted(self, x, *found)
            leave_to_torch(_OP, found)
        return stock(self, x, *args, **kwargs)

    return forward


def _plain_adapter(layer: Any, x: Any) -> Adapter | str:
    """The adapter that this call uses, or the fallback reason. It reads dicts, as `Module.__getattr__` is slow."""
    if function_modes() or dispatch_modes() or _is_tracing():
        return "the call is being traced, or watched by a mode"
    if type(x) is not Tensor or x.is_nested or x.layout is not torch.strided or not (x.is_cuda or x.is_cpu):
        return "the input is not a plain tensor on a GPU or the CPU"
    if x.ndim < 2 or not x.is_contiguous():
        return "the input is a vector, or is not contiguous"
    if layer._disable_adapters or layer.merged_adapters:
        return "the adapters are disabled or merged"
    children, active = layer._modules, layer._active_adapter
    name = active if isinstance(active, str) else active[0] if len(active) == 1 else None
    if name is None or (down := children["lora_A"]._modules.get(name)) is None:
        return "several adapters are active, or none of this layer's"
    if name in layer.lora_variant:
        return "the adapter is a variant of LoRA, such as DoRA"
    up, dropout = children["lora_B"]._modules[name], children["lora_dropout"]._modules[name]
    if type(down) is not Linear or type(up) is not Linear or type(dropout) not in (Identity, Dropout):
        return "a layer of the adapter is not a plain linear layer or dropout"
    if observed := observer(down) or observer(up) or observer(dropout):
        return f"a layer of the adapter {observed}"
    if functional.linear is not _linear or not _are_torchs(_read_skipped(torch.nn)):
        return "a function of PyTorch's that the adapter calls has been replaced"
    first: dict[str, Any] = down._parameters
    second: dict[str, Any] = up._parameters
    if type(first.get("weight")) is not Parameter or type(second.get("weight")) is not Parameter:
        return "a weight of the adapter is not a plain parameter"
    if first.get("bias", True) is not None or second.get("bias", True) is not None:
        return "the adapter has a bias"
    drops = type(dropout) is Dropout and dropout.training and dropout.p
    return name, first["weight"], second["weight"], dropout if drops else None


@functools.lru_cache(1)
def _are_torchs(functions: tuple[Any, ...]) -> bool:
    return all(getattr(each, "__globals__", {}).get("__name__", "").startswith("torch.nn.") for each in functions)


def _adapted(layer: Any, x: Tensor, name: str, down: Tensor, up: Tensor, dropout: Dropout | None) -> Any:
    result = layer._modules["base_layer"](x)
    if x.dtype is not down.dtype and getattr(layer, "cast_input_dtype_enabled", True):
        device = "cuda" if x.is_cuda else "cpu"
        is_undone = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) is x.dtype
        if dropout or not is_undone or down.dtype is not torch.float32:  # on a GPU a mask depends on the dtype
            x = x.to(down.dtype)
        elif x.storage_offset() or _would_be_kept(x, down):  # an unaligned input may get another product's bits
            x = x.clone()
    if dropout:
        x = dropout(x)
    update = _linear(_linear(x.flatten(0, -2), down), up)
    if x.ndim > 2:
        update = update.view(*x.shape[:-1], up.shape[0])
    scaling, dtype = layer.scaling[name], result.dtype
    if type(scaling) is float and scaling in _POWERS_OF_TWO and type(result) is Tensor:
        result = torch.add(result, update, alpha=scaling)
    else:
        result = result + update * scaling
    current().journal.calls[_FUSED] += 1
    return result if result.dtype is dtype else result.to(dtype)


def _would_be_kept(x: Tensor, down: Tensor) -> bool:
    """Whether backward would read this input. The stock code gives it a cast, so a script is free to edit the input."""
    if not (down.requires_grad and torch.is_grad_enabled()):
        return False
    hooks = saved_tensor_hooks(False)
    return not hooks or getattr(hooks[0], "__qualname__", None) != _DISCARDING_HOOK or x.is_inference()
