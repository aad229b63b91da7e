"""`embedding_bag`, and the forward of `torch.nn.EmbeddingBag` on it."""

import functools
from typing import Any, Optional  # noqa: F401  (TorchScript compiles the wrapped source, and looks its names up here)

import torch
import torch.nn.functional as F
from torch import Tensor

from tuned_kernels.dispatch import checks, fallback
from tuned_kernels.ops.bags import call as bag_call
from tuned_kernels.ops.bags import inputs
from tuned_kernels.ops.bags.batches import Bags
from tuned_kernels.ops.bags.groups import Group, groups_for
from tuned_kernels.ops.bags.keys import Pooling
from tuned_kernels.ops.embeddings.layers import UNUSUAL_LOOK_UP, Forward
from tuned_kernels.state import current

_OP = "embedding_bag"
_MAX_MODE = "max mode has no kernel"
_MOST_ROUTED = 2**20  # ids; a call this small is bound by the host, where PyTorch's one operator is quicker


def embedding_bag(
    ids: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    *,
    mode: str = "mean",
    per_sample_weights: Tensor | None = None,
    padding_idx: int | None = None,
    include_last_offset: bool = False,
) -> Tensor:
    """The sum, mean or max of weight[id] over each bag of ids, as `torch.nn.functional.embedding_bag` gives it.

    Sums are made in fp32, rounded once, and the same to the bit in every run. The gradient of `weight` is dense.
    """
    checks.choice("mode", mode, ("sum", "mean", "max"))
    checks.flag("include_last_offset", include_last_offset)
    if checks.floating("weight", weight).ndim != 2:
        raise ValueError(f"weight must have two dimensions, got shape {tuple(weight.shape)}")
    reason = fallback.call_reason(checks.tensor("ids", ids), weight, offsets, per_sample_weights)
    if ids.is_nested:
        fallback.leave_to_torch(_OP, fallback.NESTED)
        return F.embedding_bag(ids, weight, mode=mode, per_sample_weights=per_sample_weights, padding_idx=padding_idx)
    bags = inputs.read_bags(ids, offsets, weight, closed=bool(include_last_offset))
    bags = inputs.with_options(bags, ids, weight, mode, per_sample_weights, padding_idx)
    if reason or mode == "max":
        fallback.leave_to_torch(_OP, reason or _MAX_MODE)
    elif (pooled := _serve(_group(ids, weight, mode, per_sample_weights), weight, bags)) is not None:
        return pooled
    return bag_call.on_torch([weight], [bags], [""], mode)[0]


def trying_first(original: Forward) -> Forward:
    """The patch's `make`: our kernels if they take the call, else the stock forward."""

    @functools.wraps(original)
    def forward(self: Any, input: Any, offsets: Any = None, per_sample_weights: Any = None) -> Any:
        pooled = _serve_layer(self, input, offsets, per_sample_weights)
        return original(self, input, offsets, per_sample_weights) if pooled is None else pooled

    return forward


def _serve_layer(layer: torch.nn.EmbeddingBag, ids: Any, offsets: Any, sample_weights: Any) -> Tensor | None:
    """A small call leaves before its arguments are read closely."""
    weight, mode = layer.weight, layer.mode
    reason = _layer_obstacle(layer) or fallback.call_reason(ids, weight, offsets, sample_weights)
    if reason is None and ids.dtype in checks.INDEX_DTYPES:
        group = _group(ids, weight, mode, sample_weights)
        if group.forward is None:
            reason = group.obstacle
        elif ids.numel() < current().limit("bag ids", _MOST_ROUTED + 1, group.forward.device):
            reason = fallback.SMALL
        else:
            try:
                bags = inputs.read_bags(ids, offsets, weight, closed=bool(layer.include_last_offset))
                bags = inputs.with_options(bags, ids, weight, mode, sample_weights, layer.padding_idx)
            except (TypeError, ValueError):
                pass
            else:
                # On a GPU the stock layer ignores the first offset and the last bag's end, and a job may rely on that.
                return _serve(group, weight, bags._replace(stretched=ids.is_cuda))
    fallback.leave_to_torch(_OP, reason or "the arguments do not suit the layer")
    return None


def _layer_obstacle(layer: torch.nn.EmbeddingBag) -> str | None:
    if layer.max_norm is not None or layer.sparse or layer.scale_grad_by_freq:
        return UNUSUAL_LOOK_UP
    return None if layer.mode in ("sum", "mean") else _MAX_MODE


def _group(ids: Tensor, weight: Tensor, mode: str, sample_weights: Tensor | None) -> Group:
    pooling: Pooling = "weighted" if sample_weights is not None else "mean" if mode == "mean" else "sum"
    trained = weight.requires_grad or (sample_weights is not None and sample_weights.requires_grad)
    return groups_for((weight,), ids.dtype, pooling, "gradient" if trained and torch.is_grad_enabled() else None)[0]


def _serve(group: Group, weight: Tensor, bags: Bags) -> Tensor | None:
    """None, counted with its reason, if the caller must do it."""
    if reason := group.refusal([weight], [bags]):
        fallback.leave_to_torch(_OP, reason)
        return None
    current().journal.calls[_OP, None] += 1
    return bag_call.with_gradients(bag_call.Call(_OP, group, [bags], [""]), [weight])[0]
