"""Sum the gradient rows of each run of equal ids into the run's table row."""

from dataclasses import dataclass

import triton
import triton.language as tl

from tuned_kernels.ops.embeddings.kernels.token_sort import NO_ROW, PAST_THE_END
from tuned_kernels.runtime.dependent_launch import admit_next, await_previous
from tuned_kernels.runtime.rows import row_starts

NO_SOURCE = tl.constexpr(2**32 - 1)  # an entry that only keeps its run in one piece; as int32 it is negative


@dataclass(frozen=True)
class RunSumSpec:
    width: int  # or a bound on it, where it is a run-time value
    grad_vector: int  # elements that one aligned load takes
    table_vector: int
    accumulate: bool  # else the table holds zeros, and is not read
    chunk: int  # entries that are summed in sequence
    unroll: int  # entries whose loads are in flight together
    tile_chunks: int
    tile_columns: int
    pdl: bool
    burst: int = 0  # the unroll of a plainer loop, for a program whose entries all lie within one run
    scaled: bool = False  # each entry's gradient has a factor of its own
    descend: bool = False  # the table takes a step against the sum
    adaptive: bool = False  # whose size is row-wise Adagrad's, for which a tile must hold whole rows
    stochastic: bool = False  # a 16-bit row is rounded up or down at random, so that small steps add up


@triton.jit
def _read_entry(entries: tl.tensor, index: tl.tensor, count: tl.int64) -> tl.tuple:
    entry = tl.load(entries + index, (index >= 0) & (index < count), PAST_THE_END)
    return (entry >> 32).to(tl.int32), entry.to(tl.int32)


@triton.jit
def scramble(bits: tl.tensor) -> tl.tensor:
    """Hash a uint32, with MurmurHash3's finalizer."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _round_at_random(exact: tl.tensor, noise: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Move each fp32 value to one of its two neighbours in `dtype`, with the chances that keep its expected value.

    The top bits of the uint32 `noise` are added to the bits that `dtype` lacks, which are then dropped.
    """
    dropped: tl.constexpr = 13 if dtype == tl.float16 else 16
    lift = 0.0
    if dtype == tl.float16:  # its subnormal numbers are spaced as those just above 2^-14 are
        lift = tl.where(tl.abs(exact) < 2.0**-14, tl.where(exact < 0, -(2.0**-14), 2.0**-14), 0.0)
        exact += lift
    bits = (exact.to(tl.uint32, bitcast=True) + (noise >> (32 - dropped))) >> dropped << dropped
    return tl.where(exact == exact, bits.to(tl.float32, bitcast=True) - lift, exact)  # a NaN's bits would overflow


@triton.jit
def _store_per_row(
    target: tl.tensor, numbers: tl.tensor, values: tl.tensor, mask: tl.tensor, columns: tl.tensor, vector: tl.constexpr
) -> None:
    """target[number] = value for each row of a tile, where `target` is aligned to the tile's `vector`.

    The store has the tile's shape and alignment, so the compiler deals it to the threads as it does the tile. One of
    a single column would be dealt otherwise, and its values would travel through shared memory.
    """
    places = numbers // vector * vector + columns
    tl.store(target + places, values, mask & (places == numbers))


@triton.jit
def _sum_within_run(
    total: tl.tensor,
    entries: tl.tensor,
    start: tl.tensor,
    grad: tl.tensor,
    grad_layout: tl.tuple,
    columns: tl.tensor,
    inside: tl.tensor,
    scales: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """The sum of whole chunks in which no run ends, as most are when ids are skewed."""
    burst: tl.constexpr = spec.burst
    for offset in range(0, spec.chunk, burst):
        loaded = ()
        for index in tl.static_range(burst):
            source = tl.load(entries + start + offset + index).to(tl.int32)
            sources = grad + row_starts(source.to(tl.int64), grad_layout, spec.grad_vector) + columns
            scale = tl.load(scales + start + offset + index) if spec.scaled else 1.0
            loaded += ((tl.load(sources, (source >= 0) & inside, 0.0), scale),)
        for index in tl.static_range(burst):
            addend, scale = loaded[index]
            total += addend.to(tl.float32) * scale if spec.scaled else addend.to(tl.float32)
    return total


@triton.jit
def sum_runs(
    entries: tl.tensor,
    grad: tl.tensor,
    table: tl.tensor,
    next_entries: tl.tensor,
    partials: tl.tensor,
    grad_layout: tl.tuple,
    table_stride: tl.int64,
    count: tl.int64,
    spec: tl.constexpr,
) -> None:
    """`sum_tile` over the entries of one table."""
    admit_next(spec.pdl)
    await_previous(spec.pdl)
    sum_tile(
        tl.program_id(0),
        entries,
        grad,
        table,
        next_entries,
        partials,
        grad_layout,
        table_stride,
        count,
        spec.width,
        spec,
    )


@triton.jit
def sum_tile(
    program: tl.tensor,
    entries: tl.tensor,
    grad: tl.tensor,
    table: tl.tensor,
    next_entries: tl.tensor,
    partials: tl.tensor,
    grad_layout: tl.tuple,
    table_stride: tl.int64,
    count: tl.int64,
    width: tl.int32,
    spec: tl.constexpr,
    scales: tl.tensor = None,
    state: tl.tensor = None,
    lr: tl.float32 = None,
    eps: tl.float32 = None,
    salt: tl.uint32 = None,
) -> None:
    """table[row] += the fp32 sum of grad[position] over the sorted entries of that row, rounded once.

    With `descend` the row gets -lr * sum instead. With `adaptive`, state[row] += mean(sum²), and the row gets
    -lr * sum / (sqrt(state[row]) + eps). With `stochastic`, the rounding depends on `salt`, the row and the column.

    A program owns some columns of a few chunks of entries, however many runs they hold, so skewed ids cost the
    same as uniform ones. It reads each gradient row once, and reads and writes the table row of each run that lies
    within a chunk. A run that crosses the boundary b between chunks leaves its two sides in rows 2b and 2b + 1 of
    `partials`. With `next_entries` these are the same problem at a fraction of the size, for the next launch.
    """
    unroll: tl.constexpr = spec.unroll
    column_tiles: tl.constexpr = (spec.width + spec.tile_columns - 1) // spec.tile_columns
    column_tile = program % column_tiles
    columns = column_tile * spec.tile_columns + tl.arange(0, spec.tile_columns)[None, :]
    inside = columns < width
    chunks = (program // column_tiles).to(tl.int64) * spec.tile_chunks + tl.arange(0, spec.tile_chunks)[:, None]
    start, end = chunks * spec.chunk, chunks * spec.chunk + spec.chunk

    first_row, last_row = _read_entry(entries, start, count)[0], _read_entry(entries, end - 1, count)[0]
    entering = tl.where(_read_entry(entries, start - 1, count)[0] == first_row, first_row, NO_ROW)
    leaving = tl.where(_read_entry(entries, end, count)[0] == last_row, last_row, NO_ROW)
    entering_slot, leaving_slot = 2 * chunks - 1, 2 * chunks

    total = tl.zeros((chunks + columns).shape, tl.float32)
    entering_total = total
    length = tl.minimum(count, spec.chunk)
    if spec.burst:
        first = (program // column_tiles).to(tl.int64) * (spec.tile_chunks * spec.chunk)
        before = _read_entry(entries, first - 1, count)[0]
        if (before == _read_entry(entries, first + spec.tile_chunks * spec.chunk, count)[0]) & (before != NO_ROW):
            total = _sum_within_run(total, entries, start, grad, grad_layout, columns, inside, scales, spec)
            length *= 0
    for offset in range(0, length, spec.unroll):
        read = ()
        for index in tl.static_range(unroll + 1):
            read += (_read_entry(entries, start + offset + index, count),)
        # All loads come before the first store: the compiler cannot know that the rows differ.
        loaded = ()
        for index in tl.static_range(unroll):
            row, source = read[index]
            ends = (row != read[index + 1][0]) & (row != NO_ROW)
            sources = grad + row_starts(source.to(tl.int64), grad_layout, spec.grad_vector) + columns
            addend = tl.load(sources, (row != NO_ROW) & (source >= 0) & inside, 0.0)
            targets = table + row.to(tl.int64) * table_stride * spec.table_vector + columns
            whole = ends & (row != entering) & inside
            previous = tl.load(targets, whole, 0.0) if spec.accumulate else addend
            scale, squares = 1.0, 0.0
            if spec.scaled:
                scale = tl.load(scales + start + offset + index, row != NO_ROW, 0.0)
            if spec.adaptive:
                squares = tl.load(state + row, ends & (row != entering), 0.0)
            loaded += ((addend, previous, targets, ends, whole, scale, squares),)
        for index in tl.static_range(unroll):
            addend, previous, targets, ends, whole, scale, squares = loaded[index]
            total += addend.to(tl.float32) * scale if spec.scaled else addend.to(tl.float32)
            change = total
            if spec.adaptive:
                squares += tl.sum(tl.where(inside, total * total, 0.0), 1, keep_dims=True) / width
                _store_per_row(state, read[index][0], squares, whole, columns, spec.table_vector)
                change = total * (-lr / (tl.sqrt(squares) + eps))
            elif spec.descend:
                change = total * -lr
            updated = previous.to(tl.float32) + change if spec.accumulate else change
            if spec.stochastic:
                # One hash serves a row. Steps of the golden ratio spread it evenly over the columns.
                noise = scramble(salt + read[index][0].to(tl.uint32)) + columns.to(tl.uint32) * 0x9E3779B9
                updated = _round_at_random(updated, noise, previous.dtype)
            tl.store(targets, updated, whole)
            entering_total = tl.where(ends & (read[index][0] == entering), total, entering_total)
            total = tl.where(ends, 0.0, total)
    tl.store(
        partials + entering_slot * width + columns,
        entering_total,
        (entering != NO_ROW) & (entering != leaving) & inside,
    )
    tl.store(partials + leaving_slot * width + columns, total, (leaving != NO_ROW) & inside)

    if column_tile == 0:
        # A run that passes right through the chunk has its whole sum in the leaving slot.
        entering_source = tl.where(entering == leaving, NO_SOURCE, entering_slot)
        tl.store(
            next_entries + entering_slot, entering.to(tl.int64) << 32 | entering_source, (chunks > 0) & (start < count)
        )
        tl.store(next_entries + leaving_slot, leaving.to(tl.int64) << 32 | leaving_slot, end < count)
