"""The sum of the programs' partial weight and bias gradients."""

from dataclasses import dataclass

import triton
import triton.language as tl

from tuned_kernels.runtime.dependent_launch import await_previous

LINE = tl.constexpr(32)  # floats in a line of the L2 cache


@dataclass(frozen=True)
class PartialsSpec:
    width: int
    stride: int  # of the partial sums: whole lines
    tile_rows: int
    tile_columns: int
    pdl: bool
    discards: bool  # only if the tile is one line wide


@triton.jit
def sum_partials(
    partials: tl.tensor, first_sum: tl.tensor, second_sum: tl.tensor, row_count: tl.int64, spec: tl.constexpr
) -> None:
    """Sum each of the one or two planes of `partials` over its rows, in a fixed order, and round once.

    A program owns a few columns of one plane. It reads them once, from L2, where backward has just left them.
    """
    await_previous(spec.pdl)
    plane = tl.program_id(1)
    columns = tl.program_id(0) * spec.tile_columns + tl.arange(0, spec.tile_columns)
    inside = columns < spec.width
    sums = tl.zeros((tl.constexpr(spec.tile_rows), tl.constexpr(spec.tile_columns)), tl.float32)
    for first_row in range(0, row_count, spec.tile_rows):
        rows = first_row + tl.arange(0, spec.tile_rows)[:, None].to(tl.int64)
        offsets = (plane * row_count + rows) * spec.stride + columns[None, :]
        # The padding was never written. It is read for the sake of whole vectors, and its sums are not stored.
        sums += tl.load(partials + offsets, (rows < row_count) & (columns < spec.stride)[None, :], 0.0)
    total = tl.sum(sums, 0)
    if plane == 0:
        tl.store(first_sum + columns, total, inside)
    else:
        tl.store(second_sum + columns, total, inside)
    if spec.discards:
        _discard(partials + (plane * row_count * spec.stride + tl.program_id(0) * LINE), row_count, spec)


@triton.jit
def _discard(first_line: tl.tensor, row_count: tl.int64, spec: tl.constexpr) -> None:
    """Drop the lines that this program has read from L2, which would otherwise write them back to memory."""
    tl.debug_barrier()
    if first_line.to(tl.int64) % (4 * LINE) == 0:  # as every allocator aligns them; else a line has other owners
        for first_row in range(0, row_count, spec.tile_rows):
            rows = first_row + tl.arange(0, spec.tile_rows).to(tl.int64)
            tl.inline_asm_elementwise(
                "{ .reg .pred live; setp.ne.b32 live, $2, 0; @live discard.global.L2 [$1], 128; mov.b32 $0, 0; }",
                "=r,l,r",
                [first_line + rows * spec.stride, (rows < row_count).to(tl.int32)],
                tl.int32,
                False,
                1,
            )
