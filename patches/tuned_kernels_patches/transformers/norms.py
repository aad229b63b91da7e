"""The classes and functions that may be norms. The recogniser decides which of their calls are."""

import functools
import sys
from types import ModuleType
from typing import Any

import torch

from tuned_kernels.patching.registry import Declined, Registry
from tuned_kernels_patches import pickling
from tuned_kernels_patches.other_kernels import decline_other_kernels
from tuned_kernels_patches.recognition import engine
from tuned_kernels_patches.recognition.norms import NORMS
from tuned_kernels_patches.transformers.classes import builds_layers, names_in, patch_name

_TELLTALES = {"rsqrt", "rms_norm", "layer_norm"}
_FUNCTIONS = ("l2norm", "l2_norm")


def in_module(registry: Registry, module: ModuleType) -> None:
    _offer_functions(registry, module)
    for name, value in list(vars(module).items()):
        defined_here = isinstance(value, type) and value.__module__ == module.__name__
        if defined_here and "Norm" in name and issubclass(value, torch.nn.Module) and "forward" in vars(value):
            _offer_class(registry, value)


def in_layer(registry: Registry, owner: type, layer: torch.nn.Module) -> None:
    if module := sys.modules.get(owner.__module__):
        _offer_functions(registry, module)
    is_leaf = not any(True for _ in layer.children()) and not issubclass(owner, torch.nn.Embedding)
    if is_leaf and ("norm" in type(layer).__name__.lower() or _TELLTALES & names_in(owner, *vars(owner))):
        _offer_class(registry, owner)


def _offer_functions(registry: Registry, module: ModuleType) -> None:
    for name in _FUNCTIONS:
        if getattr(vars(module).get(name), "__module__", None) == module.__name__:
            patch = patch_name(module.__name__, name)
            registry.offer(patch, f"{module.__name__}:{name}", functools.partial(_swap_function, patch))


def _offer_class(registry: Registry, owner: type) -> None:
    registry.offer_method(
        patch_name(owner.__module__, owner.__name__), owner, "forward", functools.partial(_swap, owner)
    )


def _swap(owner: type, patch: str, forward: Any) -> Any:
    decline_other_kernels(forward := pickling.stock(forward))
    if "forward" in names_in(owner, "forward"):
        raise Declined("it calls the forward of its base class, which has a patch of its own")
    if builds_layers(owner):
        raise Declined("it holds other layers, whose norms have patches of their own")
    return pickling.if_by_value_as_stock(NORMS.op, forward, engine.for_forward(NORMS, owner, patch, forward))


def _swap_function(patch: str, function: Any) -> Any:
    return pickling.if_by_value_as_stock(NORMS.op, function, engine.for_function(NORMS, patch, function))
