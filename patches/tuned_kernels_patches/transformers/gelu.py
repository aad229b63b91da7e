"""The layers that may spell a GELU out. The recogniser decides which of their calls do."""

import functools
import sys
from types import ModuleType
from typing import Any

import torch

from tuned_kernels.patching.registry import Registry
from tuned_kernels_patches import pickling
from tuned_kernels_patches.other_kernels import decline_other_kernels, unwrapped
from tuned_kernels_patches.recognition import engine, probing
from tuned_kernels_patches.recognition.gelu import GELU

_HOME = "transformers.activations"
_TELLTALES = {"tanh", "erf"}
_CUBIC = 0.044715  # the tanh form's coefficient


def in_module(registry: Registry, module: ModuleType) -> None:
    """Models take their activations from one module, and some call one that is none of their layers."""
    for value in list(getattr(sys.modules.get(_HOME), "__dict__", {}).values()):
        if isinstance(value, type) and value.__module__ == _HOME and issubclass(value, torch.nn.Module):
            _offer(registry, value)


def in_layer(registry: Registry, owner: type, layer: torch.nn.Module) -> None:
    if not (layer._modules or layer._parameters):
        _offer(registry, owner)


def _offer(registry: Registry, owner: type) -> None:
    """A layer that is one operator already names no telltale. It gets no patch, so its calls cost nothing more."""
    *_, forward = None, *unwrapped(vars(owner).get("forward"))
    code = getattr(forward, "__code__", None)
    if code is None or code.co_argcount != 2 or _TELLTALES.isdisjoint(code.co_names):
        return
    if "gelu" in owner.__name__.lower() or _CUBIC in code.co_consts:
        registry.offer_method(f"{_HOME}.{owner.__name__}", owner, "forward", functools.partial(_swap, owner))


def _swap(owner: type, patch: str, forward: Any) -> Any:
    decline_other_kernels(stock := pickling.stock(forward))
    swapped = engine.for_forward(GELU, owner, patch, stock)

    def unless_probing(*args: Any, **kwargs: Any) -> Any:
        """The probe of a gated MLP runs its activation, and must see the stock code."""
        return (stock if probing.thread.is_probing else swapped)(*args, **kwargs)

    # Also for a class that a pickle can name: TorchScript looks for `math` in the globals of this wrapper, and a gated
    # MLP's reader sees through it.
    return pickling.by_value_as_stock(GELU.op, stock, unless_probing)
