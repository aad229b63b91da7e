"""Every built-in patch that swaps a layer."""

import functools
import sys

from tuned_kernels.patching.registry import Registry
from tuned_kernels_patches import fla, live_layers, lora, megatron, owners, torch_loss, torch_nn, transformers
from tuned_kernels_patches.transformers import experts
from tuned_kernels_patches.transformers import loss as transformers_loss


def register(registry: Registry) -> None:
    """This imports no framework."""
    live = live_layers.LiveLayers(registry)
    models = transformers.Models(registry, live)
    for framework in (torch_nn, torch_loss, transformers_loss, experts, lora, megatron, fla):
        framework.register(registry)

    def catch_up() -> None:
        """Bring the models that exist in line, after the patches have been applied or undone."""
        if "transformers" in sys.modules or "accelerate" in sys.modules:
            layers = live_layers.every_layer()
            for layer in layers:
                models.search(layer)
            for layer in layers:
                live.follow_class(layer)

    registry.after_change.append(catch_up)
    registry.more_rows.append(live.kept_forwards)
    registry.models.append(live.models)
    registry.claims.append(functools.partial(owners.claims, registry))
