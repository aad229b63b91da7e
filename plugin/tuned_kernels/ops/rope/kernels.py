"""The kernel that turns queries and keys, and their gradients."""

from dataclasses import dataclass

import triton
import triton.language as tl

from tuned_kernels.runtime.dependent_launch import await_previous
from tuned_kernels.runtime.rows import row_starts


@dataclass(frozen=True)
class RotarySpec:
    """All that the kernel knows at compile time. A row is one head of one token."""

    turned: int  # columns of a row
    turned_at: int  # the first of them
    kept: int  # columns that pass through
    kept_at: int
    source_interleaved: bool
    target_interleaved: bool
    angles_interleaved: bool
    angles_shared: bool  # by both results of a pair
    negated: bool  # sin has the other sign
    transposed: bool  # the two sines of a pair change places, as they do in backward
    vector: int  # every row starts at a multiple of this many elements
    table_vector: int  # and every row of angles at a multiple of this many
    pairs: int  # that one unit turns
    turning_units: int  # of a row
    copying_units: int  # of a row; each copies two vectors of the columns that pass through
    tile: int  # units that one program owns
    pdl: bool


@triton.jit
def _load_pairs(
    start: tl.tensor,
    unit: tl.tensor,
    live: tl.tensor,
    interleaved: tl.constexpr,
    eviction: tl.constexpr,
    spec: tl.constexpr,
) -> tl.tuple:
    if interleaved:
        at = start + unit * (2 * spec.pairs) + tl.arange(0, 2 * spec.pairs)[None, :]
        both = tl.load(at, live, eviction_policy=eviction).to(tl.float32)
        first, second = tl.split(tl.reshape(both, (spec.tile, spec.pairs, 2)))
    else:
        at = start + unit * spec.pairs + tl.arange(0, spec.pairs)[None, :]
        first = tl.load(at, live, eviction_policy=eviction).to(tl.float32)
        second = tl.load(at + spec.turned // 2, live, eviction_policy=eviction).to(tl.float32)
    return first, second


@triton.jit
def _load_angles(start: tl.tensor, unit: tl.tensor, live: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """The cache is asked to keep them, or the heads that stream past would push them out before the next sample."""
    if spec.angles_shared:
        at = start + unit * spec.pairs + tl.arange(0, spec.pairs)[None, :]
        first = tl.load(at, live, eviction_policy="evict_last").to(tl.float32)
        second = first
    else:
        first, second = _load_pairs(start, unit, live, spec.angles_interleaved, "evict_last", spec)
    return first, second


@triton.jit
def _store_pairs(
    start: tl.tensor, unit: tl.tensor, live: tl.tensor, first: tl.tensor, second: tl.tensor, spec: tl.constexpr
) -> None:
    if spec.target_interleaved:
        both = tl.reshape(tl.join(first, second), (spec.tile, 2 * spec.pairs))
        tl.store(start + unit * (2 * spec.pairs) + tl.arange(0, 2 * spec.pairs)[None, :], both, live)
    else:
        at = start + unit * spec.pairs + tl.arange(0, spec.pairs)[None, :]
        tl.store(at, first, live)
        tl.store(at + spec.turned // 2, second, live)


@triton.jit
def _rotate_tile(
    tensors: tl.tuple, layouts: tl.tuple, row_count: tl.tensor, tile: tl.tensor, spec: tl.constexpr
) -> None:
    x, y, cos, sin = tensors
    x_layout, y_layout, table_layout = layouts
    units_in_row: tl.constexpr = spec.turning_units + spec.copying_units
    units = tile.to(tl.int64) * spec.tile + tl.arange(0, spec.tile)[:, None]
    rows = (units.to(tl.uint64) // units_in_row).to(tl.int64)
    unit = (units - rows * units_in_row).to(tl.int32)
    x += row_starts(rows, x_layout, spec.vector)
    y += row_starts(rows, y_layout, spec.vector)
    angles_at = row_starts(rows, table_layout, spec.table_vector)
    live = rows < row_count
    turns = live & (unit < spec.turning_units)

    await_previous(spec.pdl)
    a, b = _load_pairs(x + spec.turned_at, unit, turns, spec.source_interleaved, "", spec)
    if spec.kept:
        # Loaded before any store, behind which the compiler would have to leave them.
        low = (unit - spec.turning_units) * spec.vector
        high = low + spec.copying_units * spec.vector
        copies_low, copies_high = live & (low >= 0), live & (low >= 0) & (high < spec.kept)
        columns = spec.kept_at + tl.arange(0, spec.vector)[None, :]
        kept_low = tl.load(x + low + columns, copies_low).to(tl.float32)
        kept_high = tl.load(x + high + columns, copies_high).to(tl.float32)
    cos_a, cos_b = _load_angles(cos + angles_at, unit, turns, spec)
    sin_a, sin_b = _load_angles(sin + angles_at, unit, turns, spec)
    if spec.transposed:
        sin_a, sin_b = sin_b, sin_a
    if spec.negated:
        first, second = a * cos_a + b * sin_a, b * cos_b - a * sin_b
    else:
        first, second = a * cos_a - b * sin_a, b * cos_b + a * sin_b
    _store_pairs(y + spec.turned_at, unit, turns, first, second, spec)
    if spec.kept:
        tl.store(y + low + columns, kept_low, copies_low)
        tl.store(y + high + columns, kept_high, copies_high)


@triton.jit
def rotate(
    q: tl.tensor,
    k: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    q_layout: tl.tuple,
    q_out_layout: tl.tuple,
    q_table_layout: tl.tuple,
    k_layout: tl.tuple,
    k_out_layout: tl.tuple,
    k_table_layout: tl.tuple,
    q_rows: tl.int64,
    k_rows: tl.int64,
    q_share: tl.int64,
    k_share: tl.int64,
    spec: tl.constexpr,
) -> None:
    """Each pair (a, b) of q and of k becomes (a * cos - b * sin, b * cos + a * sin).

    Rows are cut into units of one vector of pairs, and a program owns a tile of consecutive units of one input. So no
    lane is idle at any head width or head count. Of every `q_share + k_share` programs the first take q and the others
    k, which keeps both at the same tokens, whose angles then come from the cache. Each input is read once and each
    result written once. An input that is absent has no rows and no share.
    """
    q_share, k_share = q_share.to(tl.int32), k_share.to(tl.int32)
    group, place = tl.program_id(0) // (q_share + k_share), tl.program_id(0) % (q_share + k_share)
    if place < q_share:
        tile = group * q_share + place
        _rotate_tile((q, q_out, cos, sin), (q_layout, q_out_layout, q_table_layout), q_rows, tile, spec)
    else:
        tile = group * k_share + place - q_share
        _rotate_tile((k, k_out, cos, sin), (k_layout, k_out_layout, k_table_layout), k_rows, tile, spec)
