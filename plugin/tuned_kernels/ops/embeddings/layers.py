"""The `forward` of `torch.nn.Embedding`: the stock one's single line, with our call site tried first."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tuned_kernels.dispatch import fallback
from tuned_kernels.dispatch.site import Bound, CallSite
from tuned_kernels.ops.embeddings import op

Forward = Callable[..., Any]

UNUSUAL_LOOK_UP = "the layer has max_norm, sparse or scale_grad_by_freq"


def embedding_forward(stock: Forward, bind: Callable[..., Bound | str] = op.bind, routed: bool = True) -> Forward:
    """`bind` takes what `op.bind` does. A call that is `routed` stays with PyTorch if it is small."""

    def bind_layer(constants: Any, ids: Tensor, weight: Tensor) -> Bound | str:
        (padding_idx, max_norm, _, scale_grad_by_freq, sparse), *functions = constants
        if max_norm is not None or scale_grad_by_freq or sparse:
            return UNUSUAL_LOOK_UP
        padding_id = op.check("weight", weight, ids, padding_idx, None)
        return fallback.replacement_reason(*functions) or bind((padding_id, None, routed), ids, weight)

    call = CallSite("embedding", bind_layer, op.FIXED_DIMS).call

    @functools.wraps(stock)
    def forward(self: Any, input: Tensor) -> Any:
        weight = self.weight
        options = (self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse)
        y = call((options, F.embedding, torch.embedding), input, weight)
        return F.embedding(input, weight, *options) if y is None else y

    return forward
