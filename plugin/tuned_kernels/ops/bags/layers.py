"""The `forward` of `torch.nn.EmbeddingBag`: the stock one's single call, with our call site tried first."""

import functools
from typing import Any

import torch
import torch.nn.functional as F

from tuned_kernels.dispatch import fallback
from tuned_kernels.dispatch.site import Bound, CallSite
from tuned_kernels.ops.bags import op
from tuned_kernels.ops.embeddings.layers import UNUSUAL_LOOK_UP, Forward


def embedding_bag_forward(stock: Forward) -> Forward:
    """Our backward saves nothing that the stock one does not, so it allows the same in-place edits."""
    call = CallSite(op.OP, _bind, op.FIXED_DIMS).call

    @functools.wraps(stock)
    def forward(self: Any, input: Any, offsets: Any = None, per_sample_weights: Any = None) -> Any:
        weight, last, padding_idx = self.weight, self.include_last_offset, self.padding_idx
        options = (self.max_norm, self.norm_type, self.scale_grad_by_freq, self.mode, self.sparse)
        constants = (options, padding_idx, last, F.embedding_bag, torch.embedding_bag)
        y = call(constants, input, weight, offsets, per_sample_weights)
        return (
            F.embedding_bag(input, weight, offsets, *options, per_sample_weights, last, padding_idx) if y is None else y
        )

    return forward


def _bind(constants: Any, *operands: Any) -> Bound | str:
    (max_norm, _, scale_grad_by_freq, mode, sparse), padding_idx, last, *functions = constants
    if max_norm is not None or scale_grad_by_freq or sparse:
        return UNUSUAL_LOOK_UP
    return fallback.replacement_reason(*functions) or op.bind(((mode, padding_idx, last), True), *operands)
