"""Sort tokens by the table row that they hit, so that equal ids become runs.

An entry is one int64: the row above, the token's position below. Entries are therefore all different, the sort
is stable for free, and an entry's place is the number of smaller ones, which every entry can count on its own.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from tuned_kernels.runtime.dependent_launch import admit_next, await_previous

NO_ROW = tl.constexpr(2**31 - 1)  # of padding, other shards' tokens and ids outside the table: it sorts last
PAST_THE_END = tl.constexpr(2**63 - 1)


@dataclass(frozen=True)
class SortSpec:
    tile: int  # entries that one program places
    fan_in: int  # sorted blocks that a merge makes one
    pdl: bool


@triton.jit
def sort_blocks(
    ids: tl.tensor,
    entries: tl.tensor,
    count: tl.int64,
    first_id: tl.int64,
    table_rows: tl.int64,
    padding_id: tl.int64,
    spec: tl.constexpr,
) -> None:
    """Turn ids into entries, sorted within each block of `tile` tokens.

    A program owns a block, and a thread one token, which it compares with all the others. At this size that is
    as quick as `tl.sort`, which takes seconds to compile.
    """
    admit_next(spec.pdl)
    first = tl.program_id(0).to(tl.int64) * spec.tile
    slots = tl.arange(0, spec.tile)
    present = first + slots < count
    token = tl.load(ids + first + slots, present, 0).to(tl.int64)
    held = present & (token >= first_id) & (token - first_id < table_rows) & (token != padding_id)
    own = tl.where(held, token - first_id, NO_ROW) << 32 | first + slots
    smaller = tl.sum((own[:, None] < own[None, :]).to(tl.int32), 0)
    tl.store(entries + first + smaller, own, present)


@triton.jit
def merge_blocks(
    entries: tl.tensor, merged: tl.tensor, count: tl.int64, block_size: tl.int64, spec: tl.constexpr
) -> None:
    """Merge each `fan_in` sorted blocks of `block_size`, a power of two, into one.

    A program owns `tile` entries, bisects all the blocks of their group at once, and writes each entry to its place.
    """
    admit_next(spec.pdl)
    await_previous(spec.pdl)
    first = tl.program_id(0).to(tl.int64) * spec.tile
    group = first & -(block_size * spec.fan_in)
    # Flat, so that the lanes of a warp bisect one block for neighbouring entries, and meet in the same cache lines.
    searches = tl.arange(0, spec.fan_in * spec.tile)
    positions = first + searches % spec.tile
    own = tl.load(entries + positions, positions < count, 0)
    blocks = group + (searches // spec.tile).to(tl.int64) * block_size
    lengths = tl.maximum(tl.minimum(count - blocks, block_size), 0).to(tl.int32)
    before_blocks = entries + blocks - 1
    smaller = tl.zeros(searches.shape, tl.int32)
    step = block_size.to(tl.int32)
    while step > 0:
        probe = smaller + step
        smaller = tl.where(tl.load(before_blocks + probe, probe <= lengths, PAST_THE_END) < own, probe, smaller)
        step >>= 1
    places = group + tl.sum(tl.reshape(smaller, (tl.constexpr(spec.fan_in), tl.constexpr(spec.tile))), 0)
    placed = first + tl.arange(0, spec.tile)
    tl.store(merged + places, tl.load(entries + placed, placed < count), placed < count)
