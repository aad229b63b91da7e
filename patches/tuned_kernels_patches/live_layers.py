"""Layers that exist already, or have a `forward` of their own: a patch of their class would miss them in silence."""

import gc
import inspect
import weakref
from collections import Counter
from collections.abc import Hashable
from types import MethodType
from typing import Any

import torch

_OWN_FORWARDS = ("_old_forward", "forward")  # under one of Accelerate's hooks, the first is the one that computes
_watched: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


def every_layer() -> list[torch.nn.Module]:
    """Not by `isinstance`, which asks each object for its `__class__`, and a proxy may raise."""
    return [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module) and "_modules" in vars(each)]


def watch(model: torch.nn.Module) -> None:
    if isinstance(model, Hashable):
        _watched.add(model)


def follow_class(layer: torch.nn.Module) -> None:
    """A hook keeps the forward that it found, patched or stock. Give it the one that the class has now."""
    name, own = _own_forward(layer)
    if isinstance(own, MethodType) and own.__self__ is layer and _class_forward(layer):
        current = type(layer).forward
        if own.__func__ is _wrapped(current) or _wrapped(own.__func__) in (current, _wrapped(current) or current):
            vars(layer)[name] = MethodType(current, layer)
    if name:
        watch(layer)


def kept_forwards(patched: set[Any]) -> list[dict[str, str]]:
    """A line of the report for each class with one of these forwards, whose instances run another library's."""
    kept: Counter[tuple[type, str]] = Counter()
    for layer in {each for model in list(_watched) for each in model.modules()}:
        own = _own_forward(layer)[1]
        if own and (current := _class_forward(layer)) in patched and getattr(own, "__func__", None) is not current:
            kept[type(layer), str(getattr(inspect.unwrap(own), "__module__", "another library"))] += 1
    return [
        {
            "name": f"instances.{kind.__name__}",
            "target": f"{kind.__module__}:{kind.__qualname__}.forward",
            "state": "skipped",
            "reason": f"{count} of these layers keep the forward that {home} gave them",
        }
        for (kind, home), count in kept.items()
    ]


def _class_forward(layer: torch.nn.Module) -> Any:
    """None for a scripted layer, whose class raises when asked."""
    return getattr(type(layer), "forward", None)


def _own_forward(layer: torch.nn.Module) -> tuple[str, Any]:
    return next(((name, vars(layer)[name]) for name in _OWN_FORWARDS if name in vars(layer)), ("", None))


def _wrapped(function: Any) -> Any:
    """The stock forward inside one of ours."""
    ours = str(getattr(function, "__globals__", {}).get("__name__")).startswith("tuned_kernels")
    return getattr(function, "__wrapped__", None) if ours else None
