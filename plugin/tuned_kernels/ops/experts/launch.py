"""Launch the experts' kernels."""

import math

import torch
from torch import Tensor

from tuned_kernels.ops.experts.kernels import MixtureSpec, PlacingSpec, combine_rows, place_slots, spread_tokens
from tuned_kernels.ops.experts.keys import CombineKey, Mixture, MixtureConfig, SortKey, SpreadKey
from tuned_kernels.runtime import torch_internals
from tuned_kernels.runtime.build import Launch, Variant
from tuned_kernels.runtime.device import Device
from tuned_kernels.runtime.layout import VECTOR_BYTES, RowReader, aligned, itemsize, pointer

_PLACING_WARPS, _PLACING_TILE = 16, 4096
_INT32, _INT64 = pointer("int32", 1), pointer("int64", 1)


def vector_of(mixture: Mixture) -> int:
    """The elements in one access. Both dtypes take as many, so that no thread must hand values to another."""
    return math.gcd(mixture.width, VECTOR_BYTES // max(itemsize(mixture.tokens), itemsize(mixture.rows)))


def _spec(mixture: Mixture, dots: bool, config: MixtureConfig, device: Device) -> MixtureSpec:
    return MixtureSpec(
        width=mixture.width,
        top_k=mixture.top_k,
        has_weights=mixture.weights is not None,
        has_dots=dots,
        vector=vector_of(mixture),
        slots=config.slots,
        chunk=config.chunk,
        pdl=device.has_pdl,
    )


def _pointers(mixture: Mixture) -> tuple[tuple[str, int], ...]:
    """Those of tokens, rows and weights."""
    vector = vector_of(mixture)
    return pointer(mixture.tokens, vector), pointer(mixture.rows, vector), pointer(mixture.weights or "float32", 1)


def _spreading(mixture: Mixture, dots: bool, config: MixtureConfig, device: Device) -> Variant:
    (tokens, rows, weights), spec = _pointers(mixture), _spec(mixture, dots, config, device)
    return Variant(spread_tokens, (tokens, _INT32, weights, rows, rows, weights), spec, config.warps, spec.pdl)


class _MixtureLauncher:
    """What all three have."""

    def __init__(
        self, key: SortKey | SpreadKey | CombineKey, config: MixtureConfig, device: Device, launches: dict[str, Launch]
    ) -> None:
        mixture = key.mixture
        self._launches, self._empty = launches, torch_internals.allocator(device.place)
        self._width, self._top_k, self._chunks = mixture.width, mixture.top_k, -(-mixture.width // config.chunk)
        self._tokens_dtype, self._rows_dtype = getattr(torch, mixture.tokens), getattr(torch, mixture.rows)
        self._read_tokens = RowReader(mixture.width, mixture.tokens, vector_of(mixture)).read


class Sort(_MixtureLauncher):
    @staticmethod
    def variants(key: SortKey, config: MixtureConfig, device: Device) -> dict[str, Variant]:
        pointers, spec = (pointer(key.ids, 1), _INT32, _INT32, _INT64), PlacingSpec(_PLACING_TILE, device.has_pdl)
        return {
            "place": Variant(place_slots, pointers, spec, _PLACING_WARPS, spec.pdl),
            "spread": _spreading(key.mixture, False, config, device),
        }

    def run(self, tokens: Tensor, ids: Tensor, expert_count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The rows, the places, the end of each expert's rows, and each row's expert, or `expert_count` for none."""
        token_count, empty = tokens.shape[0], self._empty
        count = token_count * self._top_k
        places = empty((token_count, self._top_k), (self._top_k, 1), torch.int32)
        ends, row_experts = empty((expert_count,), (1,), torch.int32), empty((count,), (1,), torch.int64)
        rows = empty((count, self._width), (self._width, 1), self._rows_dtype)
        tokens, layout = self._read_tokens(tokens)
        self._launches["place"](expert_count + 1, 1, (ids.contiguous(), places, ends, row_experts), count, expert_count)
        self._launches["spread"](token_count, 1, (tokens, places, None, None, rows, None), layout)
        return rows, places, ends, row_experts


class Spread(_MixtureLauncher):
    @staticmethod
    def variants(key: SpreadKey, config: MixtureConfig, device: Device) -> dict[str, Variant]:
        return {"spread": _spreading(key.mixture, key.dots, config, device)}

    def run(
        self, tokens: Tensor, places: Tensor, weights: Tensor, saved: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The weighted rows and, given `saved` rows, the dot product of each with its token."""
        token_count = tokens.shape[0]
        rows = self._empty((token_count * self._top_k, self._width), (self._width, 1), self._rows_dtype)
        dots = None if saved is None else self._empty((token_count, self._top_k), (self._top_k, 1), weights.dtype)
        tokens, layout = self._read_tokens(tokens)
        tensors = (tokens, places.contiguous(), weights.contiguous(), aligned(saved), rows, dots)
        self._launches["spread"](token_count, 1, tensors, layout)
        return rows, dots


class Combine(_MixtureLauncher):
    @staticmethod
    def variants(key: CombineKey, config: MixtureConfig, device: Device) -> dict[str, Variant]:
        (tokens, rows, weights), spec = _pointers(key.mixture), _spec(key.mixture, False, config, device)
        return {"combine": Variant(combine_rows, (rows, _INT32, weights, tokens), spec, config.warps, spec.pdl)}

    def run(self, rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
        token_count = places.shape[0]
        tokens = self._empty((token_count, self._width), (self._width, 1), self._tokens_dtype)
        tensors = (aligned(rows), places.contiguous(), None if weights is None else weights.contiguous(), tokens)
        self._launches["combine"](token_count, self._chunks, tensors)
        return tokens
