"""The kernels as differentiable functions. They work without `enable()`."""

import torch  # noqa: F401  (first, as it may turn the plugin on, which imports the modules below)

from tuned_kernels.ops.activations.op import gated_activation
from tuned_kernels.ops.activations.tuning import FAMILY as _ACTIVATIONS
from tuned_kernels.ops.adam.tuning import FAMILY as _ADAM
from tuned_kernels.ops.bags.op import embedding_bag
from tuned_kernels.ops.bags.tuning import FAMILY as _BAGS
from tuned_kernels.ops.embeddings.op import embedding, embedding_backward_
from tuned_kernels.ops.embeddings.tuning import FAMILY as _EMBEDDINGS
from tuned_kernels.ops.experts.tuning import FAMILY as _EXPERTS
from tuned_kernels.ops.losses.op import cross_entropy, linear_cross_entropy
from tuned_kernels.ops.losses.tuning import FAMILY as _LOSSES
from tuned_kernels.ops.norms.op import add_layer_norm, add_rms_norm, gated_rms_norm, l2_norm, layer_norm, rms_norm
from tuned_kernels.ops.norms.tuning import FAMILY as _NORMS
from tuned_kernels.ops.rope.op import rotary
from tuned_kernels.ops.rope.tuning import FAMILY as _ROPE
from tuned_kernels.tuning import families

for _family in (_NORMS, _EMBEDDINGS, _BAGS, _LOSSES, _ROPE, _ACTIVATIONS, _EXPERTS, _ADAM):
    families.register(_family)

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "cross_entropy",
    "embedding",
    "embedding_backward_",
    "embedding_bag",
    "gated_activation",
    "gated_rms_norm",
    "l2_norm",
    "layer_norm",
    "linear_cross_entropy",
    "rms_norm",
    "rotary",
]
