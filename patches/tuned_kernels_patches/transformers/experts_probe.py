"""Check that the installed `grouped_mm` experts compute what ours do, on a small stand-in layer."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuned_kernels.patching.registry import Declined
from tuned_kernels_patches.recognition import probing

Forward = Callable[[Any, Tensor, Tensor, Tensor], Tensor]

_EXPERTS, _TOKENS, _TOP_K, _WIDTH, _INNER = 4, 7, 3, 16, 8
_TOLERANCE = 1e-4


class Flags(NamedTuple):
    """What the stock function reads of a layer to choose its path. The defaults hold in releases that do not ask."""

    has_gate: bool = True
    has_bias: bool = False
    is_transposed: bool = False
    has_post_expert_norm: bool = False
    is_parallel: bool = True  # it may be given sentinel ids


# The layer's attribute for each flag.
ATTRIBUTES = {name: "_is_expert_parallel" if name == "is_parallel" else name for name in Flags._fields}


def difference(stock: Forward, ours: Forward, flags: Flags) -> str | None:
    """The fallback reason, unless both give the same values and gradients for a layer with these flags."""
    try:
        probing.in_isolation(functools.partial(_compare, stock, ours, flags))
    except Declined as declined:
        return f"the stock experts are not those that we know: {declined}"
    return None


class _StandIn:
    """It has the attributes that we know, and no other. Its gate and its norm are unlike any model's."""

    def __init__(self, flags: Flags, normal: Callable[..., Tensor]) -> None:
        vars(self).update(zip(ATTRIBUTES.values(), flags, strict=True))
        self.num_experts = _EXPERTS
        first = ("gate_up_proj", _WIDTH, 2 * _INNER) if flags.has_gate else ("up_proj", _WIDTH, _INNER)
        for name, inputs, outputs in (first, ("down_proj", _INNER, _WIDTH)):
            setattr(self, name, normal(_EXPERTS, *((inputs, outputs) if flags.is_transposed else (outputs, inputs))))
            if flags.has_bias:
                setattr(self, f"{name}_bias", normal(_EXPERTS, outputs))

    def __getattr__(self, name: str) -> Any:
        raise Declined(f"they read {name}")

    def act_fn(self, rows: Tensor) -> Tensor:
        return rows.cos() + rows

    def _apply_gate(self, rows: Tensor) -> Tensor:
        return rows[:, ::2].cos() * rows[:, 1::2] + 1

    def _apply_post_expert_norm(self, rows: Tensor, row_experts: Tensor) -> Tensor:
        return rows.sin() + rows * row_experts[:, None]


def _compare(stock: Forward, ours: Forward, flags: Flags) -> None:
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").requires_grad_()

    layer, tokens, weights = _StandIn(flags, normal), normal(_TOKENS, _WIDTH), normal(_TOKENS, _TOP_K)
    upstream = normal(_TOKENS, _WIDTH).detach()
    choices = _EXPERTS + 1 if flags.is_parallel else _EXPERTS
    ids = torch.randperm(_TOKENS * _TOP_K, generator=generator, device="cpu").view(_TOKENS, _TOP_K) % choices
    leaves = [tokens, weights, *(each for each in vars(layer).values() if isinstance(each, Tensor))]

    def results(forward: Forward) -> list[Tensor]:
        with torch.no_grad():
            inferred = forward(layer, tokens, ids, weights)
        trained = forward(layer, tokens, ids, weights)
        return [inferred, trained, *torch.autograd.grad((trained * upstream).sum(), leaves)]

    for theirs, mine in zip(results(stock), results(ours), strict=True):
        is_alike = (theirs.shape, theirs.dtype) == (mine.shape, mine.dtype)
        if not (is_alike and (theirs - mine).norm() <= _TOLERANCE * mine.norm()):
            raise Declined("their values or gradients differ from ours")
