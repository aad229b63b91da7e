"""The backward of many tables' bags, from the ids that `list_ids` listed."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from tuned_kernels.ops.bags.kernels.listing import NO_BAG
from tuned_kernels.ops.bags.kernels.records import Column, read_record
from tuned_kernels.ops.embeddings.kernels.run_sum import RunSumSpec, scramble, sum_tile
from tuned_kernels.ops.embeddings.kernels.token_sort import NO_ROW
from tuned_kernels.runtime.dependent_launch import admit_next, await_previous
from tuned_kernels.runtime.rows import at


@dataclass(frozen=True)
class LineUpSpec:
    tile: int
    mean: bool
    weighted: bool


@dataclass(frozen=True)
class TableRunsSpec:
    tiles: tuple[RunSumSpec, ...]
    grad: tl.dtype
    table: tl.dtype


class RunsRecord(NamedTuple):
    """What is left to sum of one table. Tensors are given by their addresses.

    Entries number the rows and the bags of the whole group, so `table`, `state` and `grad` are where number 0 would be.
    """

    first_program: Column
    kind: Column  # its tile's place in the spec
    table: Column
    state: Column
    width: Column
    entry_count: Column
    entries: Column
    scales: Column
    grad: Column
    grad_stride: Column  # in vectors
    next_entries: Column
    partials: Column


_FIELDS = tl.constexpr(len(RunsRecord._fields))


@triton.jit
def line_up(
    sorted_keys: tl.tensor,
    order: tl.tensor,
    owners: tl.tensor,
    scales: tl.tensor,
    entries: tl.tensor,
    sorted_scales: tl.tensor,
    count: tl.int64,
    spec: tl.constexpr,
) -> None:
    """Make the entries that `sum_tile` reads: the key above, and below it the bag, whose gradient is the id's.

    A program owns `tile` places of the sorted order, and fetches what was listed beside each key.
    """
    places = tl.program_id(0).to(tl.int64) * spec.tile + tl.arange(0, spec.tile)
    present = places < count
    positions = tl.load(order + places, present, 0)
    bags = tl.load(owners + positions, present, NO_BAG)
    keys = tl.load(sorted_keys + places, present, 0)
    tl.store(entries + places, tl.where(bags == NO_BAG, NO_ROW, keys).to(tl.int64) << 32 | tl.maximum(bags, 0), present)
    if spec.mean or spec.weighted:
        factors = tl.load(scales + (bags if spec.mean else positions), bags != NO_BAG, 0.0)
        tl.store(sorted_scales + places, factors, present)


@triton.jit
def sum_table_runs(
    records: tl.tensor, rates: tl.tensor, seed: tl.tensor, record_count: tl.int64, spec: tl.constexpr
) -> None:
    """`sum_tile` over the entries of many tables, each in the tile that suits its width. `rates` holds lr and eps."""
    first: tl.constexpr = spec.tiles[0]  # the tiles differ only in their shapes
    admit_next(first.pdl)
    await_previous(first.pdl)
    lr = tl.load(rates) if first.descend else 0.0
    eps = tl.load(rates + 1) if first.adaptive else 0.0
    salt = scramble(tl.load(seed).to(tl.uint32)) if first.stochastic else 0
    record = read_record(records, record_count, _FIELDS)
    for kind in tl.static_range(len(spec.tiles)):
        if record[1] == kind:
            _sum_table_tile(record, lr, eps, salt, spec, kind)


@triton.jit(noinline=True)  # or the time to compile would grow with the square of the number of tiles
def _sum_table_tile(
    record: tl.tuple, lr: tl.float32, eps: tl.float32, salt: tl.uint32, spec: tl.constexpr, kind: tl.constexpr
) -> None:
    tile: tl.constexpr = spec.tiles[kind]
    program, _, table, state, width, count, entries, scales, grad, grad_stride, next_entries, partials = record
    vectors = width.to(tl.int32) // tile.table_vector
    sum_tile(
        program,
        at(entries, tl.int64),
        at(grad, spec.grad, tile.grad_vector),
        at(table, spec.table, tile.table_vector),
        at(next_entries, tl.int64),
        at(partials, tl.float32, tile.table_vector),
        (grad_stride, 0, 0, 0, 0),
        vectors,
        count,
        vectors * tile.table_vector,  # which tells the compiler that rows are aligned
        tile,
        at(scales, tl.float32),
        at(state, tl.float32, tile.table_vector),
        lr,
        eps,
        salt,
    )


@triton.jit
def dot_rows(
    keys: tl.tensor,
    owners: tl.tensor,
    table: tl.tensor,
    grad: tl.tensor,
    dots: tl.tensor,
    row_vectors: tl.int64,
    grad_stride: tl.int64,
    count: tl.int64,
    spec: tl.constexpr,
) -> None:
    """dots[i] = table[id i] · grad[its bag] in fp32, which is the gradient of one table's per-sample weights.

    The spec is a `Tile`. A program owns as many ids as that has rows, and reads both rows of each once.
    """
    positions = tl.program_id(0).to(tl.int64) * spec.rows + tl.arange(0, spec.rows)[:, None]
    columns = tl.arange(0, spec.columns)[None, :]
    present = positions < count
    rows, bags = tl.load(keys + positions, present, 0), tl.load(owners + positions, present, NO_BAG)
    wanted = (bags != NO_BAG) & (columns < row_vectors * spec.vector)
    looked_up = tl.load(table + rows.to(tl.int64) * row_vectors * spec.vector + columns, wanted, 0.0)
    upstream = tl.load(grad + bags.to(tl.int64) * grad_stride * spec.vector + columns, wanted, 0.0)
    tl.store(dots + positions, tl.sum(looked_up.to(tl.float32) * upstream.to(tl.float32), 1, keep_dims=True), present)
