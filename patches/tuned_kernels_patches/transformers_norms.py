"""Find the norms of Transformers: in a model's module as it is imported, and in each model as it is built."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from tuned_kernels import session
from tuned_kernels.imports import when_imported
from tuned_kernels.registry import Declined
from tuned_kernels_patches import live_layers
from tuned_kernels_patches.recognition import swap

_TELLTALES = {"rsqrt", "rms_norm", "layer_norm"}
_FUNCTIONS = ("l2norm", "l2_norm")


def register() -> None:
    when_imported("transformers", _watch_models)
    when_imported("transformers.modeling_utils", _watch_building)


def find_in(layer: torch.nn.Module) -> None:
    """Look through a model, wherever its classes come from: remote code, say, or the user's script."""
    if not isinstance(layer, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())):
        return
    live_layers.watch(layer)
    for kind, each in {type(each): each for each in layer.modules()}.items():
        owner = next(base for base in kind.__mro__ if "forward" in vars(base))
        if owner.__module__.partition(".")[0] in ("torch", "tuned_kernels", "tuned_kernels_patches"):
            continue
        if module := sys.modules.get(owner.__module__):
            _offer_functions(module)
        if issubclass(owner, torch.nn.Embedding):
            if "forward" not in _names(owner, "forward"):
                session.offer_method(_patch_name(owner.__module__, owner.__name__), owner, "forward", _own_look_up)
        elif not any(each.children()) and ("norm" in kind.__name__.lower() or _TELLTALES & _names(owner, *vars(owner))):
            _offer_class(owner)


def _watch_models(transformers: ModuleType) -> None:
    with contextlib.suppress(OSError, AttributeError):  # a stranger's module of that name has no models
        for model in os.listdir(os.path.join(transformers.__path__[0], "models")):
            when_imported(f"transformers.models.{model}.modeling_{model}", _find_in_module)


def _watch_building(_: ModuleType) -> None:
    session.offer_patch("transformers.models", "transformers.modeling_utils:PreTrainedModel.post_init", _finding)


def _finding(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def post_init(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        find_in(self)
        return original(self, *args, **kwargs)

    return post_init


def _find_in_module(module: ModuleType) -> None:
    _offer_functions(module)
    for name, value in list(vars(module).items()):
        defined_here = isinstance(value, type) and value.__module__ == module.__name__
        if defined_here and "Norm" in name and issubclass(value, torch.nn.Module) and "forward" in vars(value):
            _offer_class(value)


def _offer_functions(module: ModuleType) -> None:
    for name in _FUNCTIONS:
        if getattr(vars(module).get(name), "__module__", None) == module.__name__:
            session.offer_patch(_patch_name(module.__name__, name), f"{module.__name__}:{name}", swap.for_function)


def _offer_class(owner: type) -> None:
    session.offer_method(
        _patch_name(owner.__module__, owner.__name__), owner, "forward", functools.partial(_swap, owner)
    )


def _swap(owner: type, forward: Any) -> Any:
    home = str(getattr(forward, "__module__", None)).partition(".")[0]
    if home in ("liger_kernel", "kernels", "apex", "fla", "transformer_engine"):
        raise Declined(f"it keeps the kernel that {home} gave it")
    if "forward" in _names(owner, "forward"):
        raise Declined("it calls the forward of its base class, which has a patch of its own")
    if _builds_layers(owner):
        raise Declined("it holds other layers, whose norms have patches of their own")
    return swap.for_forward(owner, forward)


def _own_look_up(_: Any) -> None:
    raise Declined("it does not call the forward of torch.nn.Embedding")


def _builds_layers(owner: type) -> bool:
    known = vars(torch.nn) | getattr(sys.modules.get(owner.__module__), "__dict__", {})
    named = (known.get(name) for name in _names(owner, "__init__"))
    return any(
        isinstance(each, type) and issubclass(each, torch.nn.Module) and each not in owner.__mro__ for each in named
    )


def _names(owner: type, *methods: str) -> set[str]:
    codes = (getattr(vars(owner).get(method), "__code__", None) for method in methods)
    return {name for code in codes if code for name in code.co_names}


def _patch_name(module: str, name: str) -> str:
    model = module.split(".")[2] if module.startswith("transformers.models.") else "custom"
    return f"transformers.{model}.{name}"
