"""Layers that exist already, or have a `forward` of their own: a patch of their class would miss them in silence."""

import inspect
import weakref
from collections import Counter
from types import MethodType
from typing import Any

import torch

from tuned_kernels.patching.instances import live_instances
from tuned_kernels.patching.registry import Registry

_OWN_FORWARDS = ("_old_forward", "forward")  # under one of Accelerate's hooks, the first is the one that computes


def every_layer() -> list[torch.nn.Module]:
    return [each for each in live_instances(torch.nn.Module) if "_modules" in vars(each)]


class LiveLayers:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._watched: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()

    def watch(self, model: torch.nn.Module) -> None:
        self._watched[id(model)] = model

    def models(self) -> list[torch.nn.Module]:
        return list(self._watched.values())

    def follow_class(self, layer: torch.nn.Module) -> None:
        """A hook keeps the forward that it found, patched or stock. Give it the one that the class has now."""
        name, own = own_forward(layer)
        current, stock = _class_forward(layer), self._registry.original_of
        if isinstance(own, MethodType) and own.__self__ is layer and stock(own.__func__) is stock(current):
            vars(layer)[name] = MethodType(current, layer)
        if name:
            self.watch(layer)

    def kept_forwards(self) -> list[dict[str, str]]:
        """A row of the report for each patched class whose instances run another library's forward."""
        kept: Counter[tuple[type, str]] = Counter()
        patched = [patch.replacement for patch in self._registry.applied()]
        for layer in {id(each): each for model in self.models() for each in model.modules()}.values():
            own = own_forward(layer)[1]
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


def own_forward(layer: torch.nn.Module) -> tuple[str, Any]:
    return next(((name, vars(layer)[name]) for name in _OWN_FORWARDS if name in vars(layer)), ("", None))
