"""PEFT widens the input of each LoRA layer to its fp32 adapter, and autocast then narrows it again.

The two casts change no bit, forward or backward, and take a fifth of the GPU's time in a step. One copy stands in for
them. It must be a copy, since the adapter saves it, and a script may edit the input.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuned_kernels.dispatch.fallback import leave_to_torch
from tuned_kernels.patching.registry import Declined, Registry
from tuned_kernels.runtime.modes import any_mode
from tuned_kernels_patches.recognition.snapshots import observer

_OP = "lora_input"
_HOME = "peft.tuners.lora.layer"


def register(registry: Registry) -> None:
    registry.offer_once_imported("peft.lora_input", f"{_HOME}:Linear._cast_input_dtype", _swap)


def _swap(stock: Callable[..., Any]) -> Callable[..., Any]:
    if getattr(stock, "__module__", None) != "peft.tuners.tuners_utils":
        raise Declined("it has been replaced")

    @functools.wraps(stock)
    def cast(layer: Any, x: Any, dtype: torch.dtype) -> Any:
        if not is_dynamo_compiling() and dtype is torch.float32 and not any_mode() and _is_narrowed_again(x):
            if not (reason := _reader_of_wide_input(layer)):
                return x.clone()
            leave_to_torch(_OP, reason)
        return stock(layer, x, dtype)

    return cast


def _is_narrowed_again(x: Any) -> bool:
    kind = "cuda" if type(x) is Tensor and x.is_cuda else "cpu"
    return type(x) is Tensor and torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) is x.dtype


def _reader_of_wide_input(layer: Any) -> str | None:
    """What would notice the input's dtype, beside the one linear layer that autocast narrows it for."""
    children = layer._modules
    adapters, dropouts = children["lora_A"]._modules, children["lora_dropout"]._modules
    if type(layer).forward.__module__ != _HOME or layer.lora_variant or len(adapters) != 1:
        return "the layer has several adapters, a variant of LoRA, or a forward of its own"
    ((name, adapter),) = adapters.items()
    if type(dropouts[name]) is not torch.nn.Identity:
        return "the adapter has dropout, whose mask on a GPU depends on the dtype"
    if type(adapter) is not torch.nn.Linear or observer(adapter) or observer(dropouts[name]):
        return "the adapter has hooks, or is not a plain linear layer"
    return None
