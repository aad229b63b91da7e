"""The kernels that sort slots by expert, spread tokens into rows, and combine rows into tokens."""

from dataclasses import dataclass

import triton
import triton.language as tl

from tuned_kernels.runtime.dependent_launch import admit_next, await_previous
from tuned_kernels.runtime.rows import row_starts


@dataclass(frozen=True)
class PlacingSpec:
    tile: int  # ids that a program reads at a time
    pdl: bool


@dataclass(frozen=True)
class MixtureSpec:
    """All that a row kernel knows at compile time."""

    width: int
    top_k: int
    has_weights: bool
    has_dots: bool
    vector: int  # elements that one aligned load takes
    slots: int
    chunk: int
    pdl: bool


@triton.jit
def _load_experts(ids: tl.tensor, slots: tl.tensor, count: tl.tensor, expert_count: tl.tensor) -> tl.tensor:
    """Every id that is not an expert's becomes `expert_count`."""
    given = tl.load(ids + slots, slots < count, -1).to(tl.int64)
    return tl.minimum(given.to(tl.uint64), expert_count.to(tl.uint64)).to(tl.int32)


@triton.jit
def place_slots(
    ids: tl.tensor,
    places: tl.tensor,
    ends: tl.tensor,
    row_experts: tl.tensor,
    count: tl.int64,
    expert_count: tl.int64,
    spec: tl.constexpr,
) -> None:
    """A stable counting sort: the place of each slot, the end of each expert's rows, and the expert of each row.

    A program owns one expert, and the last one the slots that have none. It reads all the ids twice, from the cache: to
    count the rows before its own, and to number those. So one launch does it, and no program waits for another.
    """
    admit_next(spec.pdl)
    await_previous(spec.pdl)
    expert = tl.program_id(0)
    earlier = tl.full((spec.tile,), 0, tl.int32)
    for first in range(0, count, spec.tile):
        slots = first + tl.arange(0, spec.tile)
        earlier += (_load_experts(ids, slots, count, expert_count) < expert).to(tl.int32)
    end = tl.sum(earlier, 0)
    for first in range(0, count, spec.tile):
        slots = first + tl.arange(0, spec.tile)
        own = (_load_experts(ids, slots, count, expert_count) == expert) & (slots < count)
        rows = end + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(places + slots, tl.where(expert < expert_count, rows, -1 - rows), own)
        tl.store(row_experts + rows, expert, own)
        end += tl.sum(own.to(tl.int32), 0)
    tl.store(ends + expert, end, expert < expert_count)


@triton.jit
def _load_slots(places: tl.tensor, weights: tl.tensor, first: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """Of some of the program's slots: their indices, which exist, which have an expert, their rows, their factors."""
    choices = first + tl.arange(0, spec.slots)[:, None]
    slots, present = tl.program_id(0).to(tl.int64) * spec.top_k + choices, choices < spec.top_k
    place = tl.load(places + slots, present, -1)
    factors = 1.0
    if spec.has_weights:
        factors = tl.load(weights + slots, present, 0.0).to(tl.float32)
    starts = tl.where(place < 0, -1 - place, place).to(tl.int64) * spec.width
    return slots, present, place >= 0, starts, factors


@triton.jit
def spread_tokens(
    tokens: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    saved: tl.tensor,
    rows: tl.tensor,
    dots: tl.tensor,
    layout: tl.tuple,
    spec: tl.constexpr,
) -> None:
    """rows[places[t, k]] = weights[t, k] * tokens[t], and dots[t, k] = tokens[t] . saved[places[t, k]].

    A program owns a token. It reads that once for each `slots` rows. Each row is read once and written once.
    """
    await_previous(spec.pdl)
    token = tokens + row_starts(tl.program_id(0).to(tl.int64), layout, spec.vector)
    for first_slot in range(0, spec.top_k, spec.slots):
        slots, present, live, starts, factors = _load_slots(places, weights, first_slot, spec)
        sums = tl.full((spec.slots, spec.chunk), 0.0, tl.float32)
        for first in range(0, spec.width, spec.chunk):
            columns = first + tl.arange(0, spec.chunk)[None, :]
            inside = columns < spec.width
            values = tl.load(token + columns, inside, 0.0).to(tl.float32)
            if spec.has_dots:
                sums += values * tl.load(saved + starts + columns, live & inside, 0.0).to(tl.float32)
            tl.store(rows + starts + columns, tl.where(live, values * factors, 0.0), present & inside)
        if spec.has_dots:
            tl.store(dots + slots, tl.sum(sums, 1, keep_dims=True), present)


@triton.jit
def combine_rows(rows: tl.tensor, places: tl.tensor, weights: tl.tensor, tokens: tl.tensor, spec: tl.constexpr) -> None:
    """tokens[t] = the sum over k of weights[t, k] * rows[places[t, k]], in fp32.

    A program owns `chunk` columns of a token. Each row is read once, and each token written once.
    """
    await_previous(spec.pdl)
    columns = tl.program_id(1) * spec.chunk + tl.arange(0, spec.chunk)[None, :]
    inside = columns < spec.width
    sums = tl.full((1, spec.chunk), 0.0, tl.float32)
    for first_slot in range(0, spec.top_k, spec.slots):
        _, _, live, starts, factors = _load_slots(places, weights, first_slot, spec)
        values = tl.load(rows + starts + columns, live & inside, 0.0).to(tl.float32)
        sums += tl.sum(values * factors, 0, keep_dims=True)
    tl.store(tokens + tl.program_id(0).to(tl.int64) * spec.width + columns, sums, inside)
