"""torch.nn's layers on the tuned kernels, with the same arguments and state_dict. They need no `enable()`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tuned_kernels.ops import layers

__all__ = ["Embedding", "LayerNorm", "RMSNorm"]

# These do not call `super().forward`, which may be patched, and would count a call that goes to PyTorch twice.


class RMSNorm(torch.nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        y = layers.rms_norm(self, x)
        return F.rms_norm(x, self.normalized_shape, self.weight, self.eps) if y is None else y


class LayerNorm(torch.nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        y = layers.layer_norm(self, input)
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps) if y is None else y


class Embedding(torch.nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        y = layers.embedding(self, input)
        if y is None:
            options = (self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse)
            return F.embedding(input, self.weight, *options)
        return y
