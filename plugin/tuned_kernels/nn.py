"""torch.nn's layers on the tuned kernels, with the same arguments and state_dict. They need no `enable()`."""

import functools
import inspect

import torch

from tuned_kernels.ops import layers
from tuned_kernels.ops.forwards import trying_first

__all__ = ["Embedding", "LayerNorm", "RMSNorm"]

# Each falls back on the stock forward, unwrapped since it may be patched by now.


class RMSNorm(torch.nn.RMSNorm):
    forward = trying_first(layers.rms_norm)(inspect.unwrap(torch.nn.RMSNorm.forward))


class LayerNorm(torch.nn.LayerNorm):
    forward = trying_first(layers.layer_norm)(inspect.unwrap(torch.nn.LayerNorm.forward))


class Embedding(torch.nn.Embedding):
    forward = trying_first(functools.partial(layers.embedding, routed=False))(
        inspect.unwrap(torch.nn.Embedding.forward)
    )
