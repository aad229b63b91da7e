"""Pool the bags of many tables, from the ids that `list_ids` listed."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from tuned_kernels.ops.bags.batches import Tile
from tuned_kernels.ops.bags.kernels.records import Column, read_record
from tuned_kernels.runtime.dependent_launch import await_previous
from tuned_kernels.runtime.rows import at


@dataclass(frozen=True)
class PoolSpec:
    tiles: tuple[Tile, ...]
    table: tl.dtype
    mean: bool
    weighted: bool
    unroll: int  # ids of a bag whose rows are in flight together
    pdl: bool


class PoolRecord(NamedTuple):
    """Tensors are given by their addresses."""

    first_program: Column
    kind: Column  # its tile's place in the spec
    table: Column
    rows: Column
    width: Column
    first_key: Column
    pooled: Column
    bag_count: Column
    first_bag: Column


_FIELDS = tl.constexpr(len(PoolRecord._fields))


@triton.jit
def pool_bags(
    records: tl.tensor,
    keys: tl.tensor,
    scales: tl.tensor,
    bounds: tl.tensor,
    record_count: tl.int64,
    spec: tl.constexpr,
) -> None:
    """pooled[bag] = the fp32 sum, weighted sum or mean of table[id] over the bag's ids, rounded once.

    A program owns the whole rows of a few bags of one table, in the tile that suits its width. It reads a table row
    for each id, and writes each bag once. `scales` has a weight for each id, or gets one over the size of each bag.
    """
    await_previous(spec.pdl)
    record = read_record(records, record_count, _FIELDS)
    for kind in tl.static_range(len(spec.tiles)):
        if record[1] == kind:
            _pool_tile(record, keys, scales, bounds, spec, kind)


@triton.jit
def _pool_tile(
    record: tl.tuple, keys: tl.tensor, scales: tl.tensor, bounds: tl.tensor, spec: tl.constexpr, kind: tl.constexpr
) -> None:
    tile: tl.constexpr = spec.tiles[kind]
    program, _, table, rows, width, first_key, pooled, bag_count, first_bag = record
    table, pooled = at(table, spec.table, tile.vector), at(pooled, spec.table, tile.vector)
    width = width.to(tl.int32) // tile.vector * tile.vector  # which tells the compiler that rows are aligned
    first_key, rows = first_key.to(tl.int32), rows.to(tl.int32)
    unroll: tl.constexpr = spec.unroll
    columns = tl.arange(0, tile.columns)[None, :]
    inside = columns < width
    bags = program.to(tl.int64) * tile.rows + tl.arange(0, tile.rows)[:, None]
    present = bags < bag_count
    begin = tl.load(bounds + 2 * (first_bag + bags), present, 0)
    length = tl.load(bounds + 2 * (first_bag + bags) + 1, present, 0) - begin
    longest = tl.max(length)

    total = tl.zeros((bags + columns).shape, tl.float32)
    for step in range(0, longest, unroll):
        loaded = ()
        for index in tl.static_range(unroll):
            row = tl.load(keys + begin + step + index, step + index < length, first_key + rows) - first_key
            addend = tl.load(table + columns + row.to(tl.int64) * width, (row < rows) & inside, 0.0)
            loaded += (
                (addend, tl.load(scales + begin + step + index, step + index < length, 0.0) if spec.weighted else 1.0),
            )
        for index in tl.static_range(unroll):
            addend, scale = loaded[index]
            total += addend.to(tl.float32) * scale if spec.weighted else addend.to(tl.float32)
    if spec.mean:
        # Padding does not count. In the loop above, counting would load each key a second time for other threads.
        counted = tl.zeros(total.shape, tl.int32)
        for step in range(0, longest, tile.columns):
            listed = tl.load(keys + begin + step + columns, step + columns < length, first_key + rows)
            counted += (listed - first_key < rows).to(tl.int32)
        share = 1.0 / tl.maximum(tl.sum(counted, 1, keep_dims=True), 1).to(tl.float32)
        total *= share
        tl.store(scales + first_bag + bags, share, present)
    tl.store(pooled + bags * width + columns, total, present & inside)
