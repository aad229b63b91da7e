"""The Llama-style norms of Transformers, found in each model's module as it is imported."""

import contextlib
import os
from types import ModuleType

import torch

from tuned_kernels import register_patch
from tuned_kernels.imports import when_imported
from tuned_kernels_patches import llama_style


def register() -> None:
    when_imported("transformers", _watch_models)


def _watch_models(transformers: ModuleType) -> None:
    with contextlib.suppress(OSError, AttributeError):  # a stranger's module of that name has no models
        for model in os.listdir(os.path.join(transformers.__path__[0], "models")):
            when_imported(f"transformers.models.{model}.modeling_{model}", _register_norms)


def _register_norms(module: ModuleType) -> None:
    model = module.__name__.split(".")[2]
    for name, value in list(vars(module).items()):
        defined_here = isinstance(value, type) and value.__module__ == module.__name__
        if defined_here and "Norm" in name and issubclass(value, torch.nn.Module) and "forward" in vars(value):
            with contextlib.suppress(ValueError):  # the user has registered a patch of their own on it
                register_patch(f"transformers.{model}.{name}", f"{module.__name__}:{name}.forward", llama_style.make)
