"""The sum of the programs' partial weight and bias gradients."""

from dataclasses import dataclass

import triton
import triton.language as tl

from tuned_kernels.kernels.chain import await_previous


@dataclass(frozen=True)
class FoldSpec:
    width: int
    tile_rows: int
    tile_columns: int
    chained: bool


@triton.jit
def fold(
    partials: tl.tensor, first_sum: tl.tensor, second_sum: tl.tensor, row_count: tl.int64, spec: tl.constexpr
) -> None:
    """Sum each of the one or two planes of `partials` over its rows, in a fixed order, and round once.

    A program owns a few columns of one plane. It reads them once, from L2, where backward has just left them.
    """
    await_previous(spec.chained)
    plane = tl.program_id(1)
    columns = tl.program_id(0) * spec.tile_columns + tl.arange(0, spec.tile_columns)
    inside = columns < spec.width
    sums = tl.zeros((tl.constexpr(spec.tile_rows), tl.constexpr(spec.tile_columns)), tl.float32)
    for first_row in range(0, row_count, spec.tile_rows):
        rows = first_row + tl.arange(0, spec.tile_rows)[:, None].to(tl.int64)
        offsets = (plane * row_count + rows) * spec.width + columns[None, :]
        sums += tl.load(partials + offsets, (rows < row_count) & inside[None, :], 0.0)
    total = tl.sum(sums, 0)
    if plane == 0:
        tl.store(first_sum + columns, total, inside)
    else:
        tl.store(second_sum + columns, total, inside)
