"""What a patch's forward leaves for its backward, against a write to an operand that autograd does not count.

The record starts with a copy of the weight, which backward reads in its place. Then comes a checksum for each group of
each row. Bit i of `watched` says whether operand i counts, of x, weight, bias and other.
"""

import triton
import triton.language as tl

from tuned_kernels.runtime.checksums import checksum_terms

X, WEIGHT, GATE = tl.constexpr(1), tl.constexpr(2), tl.constexpr(8)
ROWS = tl.constexpr(X.value | GATE.value)
_ROW_FACTOR = tl.constexpr(0x2545F491)  # so that no two elements nearby have the same place


@triton.jit
def copy_weight(
    record: tl.tensor, weight: tl.tensor, watched: tl.int64, pieces: tl.tuple, first: tl.tensor, spec: tl.constexpr
) -> None:
    if spec.verifies and spec.has_weight and (watched & WEIGHT != 0) & (tl.program_id(0) == 0):
        for index in tl.static_range(len(pieces)):
            columns, inside = pieces[index]
            tl.store(record.to(weight.dtype) + first + columns, tl.load(weight + first + columns, inside), inside)


@triton.jit
def forwards_weight(record: tl.tensor, weight: tl.tensor, watched: tl.int64, spec: tl.constexpr) -> tl.tensor:
    if spec.verifies and spec.has_weight and watched & WEIGHT != 0:
        weight = record.to(weight.dtype)
    return weight


@triton.jit
def checksums_at(record: tl.tensor, rows: tl.tensor, group: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    return record + (spec.partial_stride + rows * spec.groups + group)


@triton.jit
def no_checks(spec: tl.constexpr) -> tl.tensor:
    return tl.zeros((tl.constexpr(spec.tile_rows), tl.constexpr(spec.chunk // spec.checksum_run)), tl.int32)


@triton.jit
def row_checks(
    xs: tl.tuple,
    gates: tl.tuple,
    watched: tl.int64,
    rows: tl.tensor,
    first: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """A tile whose row sums are the checksums of these pieces, which are in the dtypes that they are stored in."""
    run: tl.constexpr = spec.checksum_run
    checks = no_checks(spec)
    for index in tl.static_range(len(xs)):
        columns = index * spec.chunk + tl.arange(0, spec.chunk // run)[None, :] * run
        places = rows.to(tl.int32) * _ROW_FACTOR + first + columns
        own = checksum_terms(xs[index], places, run, spec.ptx)
        if spec.gate_before or spec.gate_after:
            own = tl.where(watched & X != 0, own, 0)
            own += tl.where(watched & GATE != 0, checksum_terms(gates[index], ~places, run, spec.ptx), 0)
        checks += own
    return checks
