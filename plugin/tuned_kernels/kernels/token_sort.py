"""Sort tokens by the table row that they hit, so that equal ids become runs.

An entry is one int64: the row above, the token's position below. Entries are therefore all different, the sort
is stable for free, and an entry's place is the number of smaller ones, which every entry can count on its own.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from tuned_kernels.kernels.chain import admit_next, await_previous

NO_ROW = tl.constexpr(2**31 - 1)  # of padding, other shards' tokens and ids outside the table: it sorts last
PAST_THE_END = tl.constexpr(2**63 - 1)


@dataclass(frozen=True)
class SortSpec:
    tile: int  # entries that one program places
    fan_in: int  # sorted blocks that become one; for `sort_blocks`, tokens
    chained: bool


@triton.jit
def _read_entries(ids: tl.tensor, positions: tl.tensor, count: tl.int64, first_id: tl.int64, table_rows: tl.int64, padding_id: tl.int64) -> tl.tensor:
    token = tl.load(ids + positions, positions < count, 0).to(tl.int64)
    counts = (positions < count) & (token >= first_id) & (token - first_id < table_rows) & (token != padding_id)
    return tl.where(counts, token - first_id, NO_ROW) << 32 | positions


@triton.jit
def sort_blocks(ids: tl.tensor, entries: tl.tensor, count: tl.int64, first_id: tl.int64, table_rows: tl.int64, padding_id: tl.int64, spec: tl.constexpr) -> None:
    """Turn ids into entries, sorted within each block of `fan_in` tokens.

    A program owns `tile` tokens, reads their whole block, and writes each token's entry to its place.
    """
    admit_next(spec.chained)
    first = tl.program_id(0).to(tl.int64) * spec.tile
    block = first // spec.fan_in * spec.fan_in
    positions = first + tl.arange(0, spec.tile)[:, None]
    own = _read_entries(ids, positions, count, first_id, table_rows, padding_id)
    others = _read_entries(ids, block + tl.arange(0, spec.fan_in)[None, :], count, first_id, table_rows, padding_id)
    smaller = tl.sum((others < own).to(tl.int32), 1, keep_dims=True)
    tl.store(entries + block + smaller, own, positions < count)


@triton.jit
def merge_blocks(entries: tl.tensor, merged: tl.tensor, count: tl.int64, block_size: tl.int64, spec: tl.constexpr) -> None:
    """Merge each `fan_in` sorted blocks of `block_size`, a power of two, into one.

    A program owns `tile` entries, bisects all the blocks of their group at once, and writes each entry to its place.
    """
    admit_next(spec.chained)
    await_previous(spec.chained)
    first = tl.program_id(0).to(tl.int64) * spec.tile
    group = first & -(block_size * spec.fan_in)
    positions = first + tl.arange(0, spec.tile)[None, :]
    own = tl.load(entries + positions, positions < count, 0)
    blocks = group + tl.arange(0, spec.fan_in)[:, None].to(tl.int64) * block_size
    lengths = tl.maximum(tl.minimum(count - blocks, block_size), 0).to(tl.int32)
    before_blocks = entries + blocks - 1
    smaller = tl.zeros((blocks + positions).shape, tl.int32)
    step = block_size.to(tl.int32)
    while step > 0:
        probe = smaller + step
        smaller = tl.where(tl.load(before_blocks + probe, probe <= lengths, PAST_THE_END) < own, probe, smaller)
        step >>= 1
    tl.store(merged + group + tl.sum(smaller, 0, keep_dims=True), own, positions < count)
