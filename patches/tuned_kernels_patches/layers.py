"""Importing this module registers every patch that swaps a layer."""

from tuned_kernels_patches import linear_attention, megatron, torch_nn, transformers_norms

torch_nn.register()
transformers_norms.register()
megatron.register()
linear_attention.register()
