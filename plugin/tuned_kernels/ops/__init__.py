"""The kernels as differentiable functions. They work without `enable()`."""

import torch  # noqa: F401  (first, as it may turn the plugin on, which imports the modules below)

from tuned_kernels.ops.bags import embedding_bag
from tuned_kernels.ops.embeddings import embedding, embedding_backward_
from tuned_kernels.ops.norms import add_layer_norm, add_rms_norm, gated_rms_norm, l2_norm, layer_norm, rms_norm

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "embedding",
    "embedding_backward_",
    "embedding_bag",
    "gated_rms_norm",
    "l2_norm",
    "layer_norm",
    "rms_norm",
]
