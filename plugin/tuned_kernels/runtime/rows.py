"""Where a kernel finds its data: a row of a strided tensor, or an address that it has loaded."""

import triton
import triton.language as tl


@triton.jit
def _quotient(rows: tl.tensor, reciprocal: tl.tensor) -> tl.tensor:
    """rows // n, given ceil(2**63 / n). A GPU has no integer divider, and this is a tenth of its emulation."""
    return tl.umulhi((2 * rows).to(tl.uint64), reciprocal.to(tl.uint64)).to(tl.int64)


@triton.jit
def row_starts(rows: tl.tensor, layout: tl.tuple, vector: tl.constexpr) -> tl.tensor:
    """The element offset of each of `rows` (int64), under up to three levels of strides.

    `layout` counts in vectors, which is how the compiler learns that wide loads are safe. It is a run-time
    value, because a batch of one collapses levels, and that must not compile another kernel.
    """
    stride, inner_reciprocal, inner_jump, outer_reciprocal, outer_jump = layout
    starts = rows * stride
    if inner_reciprocal != 0:
        starts += _quotient(rows, inner_reciprocal) * inner_jump + _quotient(rows, outer_reciprocal) * outer_jump
    return starts * vector


@triton.jit
def at(address: tl.tensor, dtype: tl.constexpr, vector: tl.constexpr = 1) -> tl.tensor:
    """A pointer from an address in an int64, which the host has aligned to `vector` elements."""
    return tl.multiple_of(address.to(tl.pointer_type(dtype)), vector * dtype.primitive_bitwidth // 8)
