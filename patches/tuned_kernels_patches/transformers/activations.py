"""The MLPs and the experts that may have a gated activation. The recogniser decides which of their calls do."""

import dis
import functools
import re
from types import ModuleType
from typing import Any

import torch

from tuned_kernels.patching.registry import Registry
from tuned_kernels_patches import pickling
from tuned_kernels_patches.other_kernels import decline_other_kernels
from tuned_kernels_patches.recognition import composite
from tuned_kernels_patches.recognition.activations import ACTIVATION
from tuned_kernels_patches.transformers.classes import names_in, patch_name

_MLP = re.compile("MLP|Mlp|FeedForward|FFN")
_ACTIVATION = re.compile("^act(?!ive)|silu|gelu|relu|glu")  # PEFT's layers read `active_adapters`
_EXPERTS_GATE = "_apply_gate"  # Transformers' interface for experts copies its default onto each class


def in_module(registry: Registry, module: ModuleType) -> None:
    for name, value in list(vars(module).items()):
        if isinstance(value, type) and value.__module__ == module.__name__ and issubclass(value, torch.nn.Module):
            if _EXPERTS_GATE in vars(value):
                _offer(registry, value, _EXPERTS_GATE)
            elif _MLP.search(name) and _multiplies(value):
                _offer(registry, value, "forward")


def in_layer(registry: Registry, owner: type, layer: torch.nn.Module) -> None:
    if experts := next((base for base in type(layer).__mro__ if _EXPERTS_GATE in vars(base)), None):
        _offer(registry, experts, _EXPERTS_GATE)
    elif (_MLP.search(owner.__name__) or _projects_and_activates(owner, layer)) and _multiplies(owner):
        _offer(registry, owner, "forward")


def _projects_and_activates(owner: type, layer: torch.nn.Module) -> bool:
    """A whole decoder layer may do both too, but its forward has more arguments."""
    if getattr(getattr(vars(owner)["forward"], "__code__", None), "co_argcount", 0) != 2:
        return False
    children = list(layer.children())
    return any(hasattr(each, "in_features") for each in children) and (
        any("activation" in type(each).__module__ for each in children)
        or any(map(_ACTIVATION.search, names_in(owner, "forward")))
    )


def _multiplies(owner: type) -> bool:
    """Whether its forward takes one tensor, and has a product or a function that may hold one."""
    forward: Any = vars(owner).get("forward")
    code = getattr(forward, "__code__", None)
    if code is None or code.co_argcount < 2 or code.co_argcount - len(forward.__defaults__ or ()) > 2:
        return False
    return any(name == "mul" or "glu" in name for name in code.co_names) or any(
        each.opname == "BINARY_OP" and each.argrepr == "*" for each in dis.get_instructions(code)
    )


def _offer(registry: Registry, owner: type, method: str) -> None:
    name = patch_name(owner.__module__, f"{owner.__name__}.activation")
    registry.offer_method(name, owner, method, functools.partial(_swap, owner))


def _swap(owner: type, patch: str, method: Any) -> Any:
    decline_other_kernels(method := pickling.stock(method))
    swapped = composite.for_method(ACTIVATION, ACTIVATION.fewest_elements, owner, patch, method)
    is_users = not owner.__module__.startswith("transformers.")
    return pickling.by_value_as_stock(ACTIVATION.op, method, swapped) if is_users else swapped
