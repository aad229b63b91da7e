"""A subclass of `torch.nn.Embedding` gets that class's patch. The report names those that go round it."""

from types import ModuleType
from typing import Any

import torch

from tuned_kernels.patching.registry import Declined, Registry
from tuned_kernels_patches.transformers.classes import names_in, patch_name


def in_module(registry: Registry, module: ModuleType) -> None:
    """Only the embeddings of built models are worth a row of the report."""


def in_layer(registry: Registry, owner: type, layer: torch.nn.Module) -> None:
    if issubclass(owner, torch.nn.Embedding) and "forward" not in names_in(owner, "forward"):
        registry.offer_method(patch_name(owner.__module__, owner.__name__), owner, "forward", _decline)


def _decline(patch: str, forward: Any) -> None:
    raise Declined("it does not call the forward of torch.nn.Embedding")
