"""The functions that may be rotary embeddings. The recogniser decides which of their calls are."""

import re
import sys
from types import CellType, FunctionType, ModuleType
from typing import Any

import torch

from tuned_kernels.patching.registry import Declined, Registry
from tuned_kernels_patches import pickling
from tuned_kernels_patches.other_kernels import decline_other_kernels
from tuned_kernels_patches.recognition import engine
from tuned_kernels_patches.recognition.rotary import ROTARY
from tuned_kernels_patches.transformers.classes import patch_name

_NAME = re.compile(r"rotary|rotate|rope(_|$)")


def in_module(registry: Registry, module: ModuleType) -> None:
    for name, value in list(vars(module).items()):
        # A private one is the helper of another, which must find it as it is.
        if not name.startswith("_") and _is_candidate(module, name, value):
            patch = patch_name(module.__name__, name if "rotary" in name else f"{name}.rotary")
            registry.offer_function(patch, f"{module.__name__}:{name}", _swap, _cell_of)


def in_layer(registry: Registry, owner: type, layer: torch.nn.Module) -> None:
    """Transformers' own modules have been searched as they were imported, all but a few of other names."""
    if module := sys.modules.get(owner.__module__):
        in_module(registry, module)


def _is_candidate(module: ModuleType, name: str, value: Any) -> bool:
    if _is_hub_function(value):
        return bool(_NAME.search(name))
    if type(value) is not FunctionType:
        return False
    arguments = value.__code__.co_varnames[: value.__code__.co_argcount]
    if value.__module__ != module.__name__:
        return bool(_NAME.search(name)) and str(value.__module__).startswith("liger_kernel")  # for the report
    return len(arguments) >= 3 and (bool(_NAME.search(name)) or {"cos", "sin"} <= set(arguments))


def _is_hub_function(value: Any) -> bool:
    """With the package `kernels`, Transformers' decorator turns a function into a layer that calls it."""
    return issubclass(type(value), torch.nn.Module) and hasattr(type(value), "kernel_layer_name")


def _cell_of(value: Any) -> CellType | None:
    """Where such a layer keeps the function. It calls that only if the user has not chosen a kernel from the hub."""
    if not _is_hub_function(value):
        return None
    forward = type(value).forward
    cells: dict[str, CellType] = dict(zip(forward.__code__.co_freevars, forward.__closure__ or (), strict=True))
    if "func" not in cells:
        raise Declined("this version of the package kernels keeps the function where we cannot reach it")
    return cells["func"]


def _swap(patch: str, function: Any) -> Any:
    decline_other_kernels(function)
    return pickling.if_by_value_as_stock(ROTARY.op, function, engine.for_function(ROTARY, patch, function))
