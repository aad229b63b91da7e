"""Find what to swap in Transformers: in a model's module as it is imported, and in each model as it is built.

Each family has a module here with two functions. `in_module(registry, module)` offers patches for what a module of
models defines, and `in_layer(registry, owner, layer)` for the class that gives a built layer its forward.
"""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch

from tuned_kernels.patching.imports import when_imported
from tuned_kernels.patching.registry import Registry
from tuned_kernels_patches.live_layers import LiveLayers
from tuned_kernels_patches.transformers import activations, embeddings, gelu, norms, rotary
from tuned_kernels_patches.transformers.classes import model_classes

_FAMILIES = (norms, embeddings, rotary, activations, gelu)
_NOT_MODELS = ("torch", "tuned_kernels", "tuned_kernels_patches")


class Models:
    def __init__(self, registry: Registry, live: LiveLayers) -> None:
        self._registry, self._live = registry, live
        self._searched: weakref.WeakSet[type] = weakref.WeakSet()
        when_imported("transformers", self._watch_imports)
        registry.offer_once_imported(
            "transformers.models", "transformers.modeling_utils:PreTrainedModel.post_init", self._searching
        )

    def search(self, model: torch.nn.Module) -> None:
        """Look through a model, wherever its classes come from: remote code, say, or the user's script."""
        if isinstance(model, model_classes()):
            self._live.watch(model)
            for owner, layer in _one_of_each_class(model):
                self._searched.add(owner)
                for family in _FAMILIES:
                    family.in_layer(self._registry, owner, layer)

    def late_mlps(self) -> list[dict[str, str]]:
        """A row of the report for each class of MLP that has joined a model since that was searched."""
        unused = Registry(lambda _: None)  # it is never applied, and only lists what a search would offer
        for model in self._live.models():
            for owner, layer in _one_of_each_class(model) if isinstance(model, model_classes()) else ():
                if owner not in self._searched and not owner.__module__.startswith("transformers.models."):
                    activations.in_layer(unused, owner, layer)
        reason = "it joined its model after that was built; call tuned_kernels.enable() again to swap it"
        return [row | {"state": "skipped", "reason": reason} for row in unused.describe()]

    def _watch_imports(self, transformers: ModuleType) -> None:
        with contextlib.suppress(OSError, AttributeError):  # a stranger's module of that name has no models
            for model in os.listdir(os.path.join(transformers.__path__[0], "models")):
                when_imported(f"transformers.models.{model}.modeling_{model}", self._search_module)

    def _search_module(self, module: ModuleType) -> None:
        for family in _FAMILIES:
            family.in_module(self._registry, module)

    def _searching(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def post_init(model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
            self.search(model)
            return original(model, *args, **kwargs)

        return post_init


def _one_of_each_class(model: torch.nn.Module) -> Iterator[tuple[type, torch.nn.Module]]:
    """A layer of each of the model's own classes, after the class that gives it its forward."""
    for kind, layer in {type(each): each for each in model.modules()}.items():
        owner = next(base for base in kind.__mro__ if "forward" in vars(base))
        if owner.__module__.partition(".")[0] not in _NOT_MODELS:
            yield owner, layer
