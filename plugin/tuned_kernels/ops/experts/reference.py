"""The experts' kernels in plain PyTorch, in operators that autograd can follow."""

import torch
from torch import Tensor

from tuned_kernels.ops.experts.keys import CombineKey, SortKey, SpreadKey


def sort(key: SortKey | None, tokens: Tensor, ids: Tensor, expert_count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """What `Sort.run` returns."""
    experts = torch.where((ids < 0) | (ids > expert_count), expert_count, ids).long()
    row_experts, order = experts.flatten().sort(stable=True)
    indices = order.argsort().view(ids.shape).int()
    places = torch.where(experts < expert_count, indices, ~indices)
    ends = torch.searchsorted(row_experts, torch.arange(expert_count, device=ids.device), right=True, out_int32=True)
    return _in_rows(tokens[:, None], places), places, ends, row_experts


def spread(
    key: SpreadKey, tokens: Tensor, places: Tensor, weights: Tensor, saved: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """What `Spread.run` returns."""
    wide = _widened(tokens)[:, None]
    rows = _in_rows((wide * weights[..., None]).to(getattr(torch, key.mixture.rows)), places)
    return rows, None if saved is None else (wide * _in_slots(saved, places)).sum(-1).to(weights.dtype)


def combine(key: CombineKey, rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    """What `Combine.run` returns."""
    return weighted_sum(rows, places, weights, getattr(torch, key.mixture.tokens))


def weighted_sum(rows: Tensor, places: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    wide = _widened(_in_slots(rows, places))
    return (wide if weights is None else wide * weights[..., None]).sum(1).to(dtype)


def _widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype is torch.float64 else tensor.float()


def _indices(places: Tensor) -> Tensor:
    return torch.where(places < 0, ~places, places)


def _in_rows(slots: Tensor, places: Tensor) -> Tensor:
    """From [tokens, top_k, width] to the sorted rows."""
    return torch.where(places[..., None] < 0, 0, slots).reshape(places.numel(), -1)[
        _indices(places).flatten().argsort()
    ]


def _in_slots(rows: Tensor, places: Tensor) -> Tensor:
    """From the sorted rows to [tokens, top_k, width]."""
    return torch.where(places[..., None] < 0, 0, rows[_indices(places)])
