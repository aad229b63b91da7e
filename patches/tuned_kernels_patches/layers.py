"""Importing this module registers every patch that swaps a layer."""

import sys

from tuned_kernels_patches import linear_attention, live_layers, megatron, torch_nn, transformers_norms
from tuned_kernels_patches.live_layers import kept_forwards

__all__ = ["catch_up", "kept_forwards"]

torch_nn.register()
transformers_norms.register()
megatron.register()
linear_attention.register()


def catch_up() -> None:
    """Bring the models that exist in line, after the patches have been applied or undone."""
    if "transformers" in sys.modules or "accelerate" in sys.modules:
        layers = live_layers.every_layer()
        for layer in layers:
            transformers_norms.find_in(layer)
        for layer in layers:
            live_layers.follow_class(layer)
