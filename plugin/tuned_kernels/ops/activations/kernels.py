"""The kernels of the gated activations."""

from dataclasses import dataclass

import triton
import triton.language as tl

from tuned_kernels.runtime.dependent_launch import await_previous
from tuned_kernels.runtime.rows import row_starts


@dataclass(frozen=True)
class GatingSpec:
    """All that a kernel knows at compile time."""

    activation: str
    width: int  # of a row of the result
    input_width: int  # twice that if one tensor packs gate and up; the kernel is then given it for both
    gate_at: int  # the first column in its tensor
    up_at: int
    has_bias: bool
    has_weights: bool
    vector: int  # elements that one aligned load takes
    tile: int  # vectors that one program takes at a time
    chunk: int  # columns that it takes at a time, where it owns whole rows
    flat: bool  # dense operands are cut into rows of one vector, whatever their width, and the last may be partial
    pdl: bool


@triton.jit
def _activate(x: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """The activation and its slope. The compiler drops a slope that is not used."""
    if spec.activation == "relu":
        value, slope = tl.where(x <= 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)
    elif spec.activation == "gelu":
        opening = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        value, slope = x * opening, opening + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif spec.activation == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel where x is negative.
        opening = 1 / (1 + tl.exp(x * (-1.5957691216057308 - 0.07135481627260025 * x * x)))
        steepness = 1.5957691216057308 + 0.21406444881780073 * x * x
        value, slope = x * opening, opening + opening * (1 - opening) * x * steepness
    else:
        opening = 1 / (1 + tl.exp(-x))
        value, slope = x * opening, opening * (1 + x * (1 - opening))
    return value, slope


@triton.jit
def _own_vectors(row_count: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """The rows, columns and mask of a tile of consecutive vectors. It runs on from row to row, so no lane is idle."""
    in_row: tl.constexpr = spec.width // spec.vector
    vectors = tl.program_id(0).to(tl.int64) * spec.tile + tl.arange(0, spec.tile)[:, None]
    rows = (vectors.to(tl.uint64) // in_row).to(tl.int64)
    columns = (vectors - rows * in_row).to(tl.int32) * spec.vector + tl.arange(0, spec.vector)[None, :]
    return rows, columns, rows < row_count


@triton.jit
def _last_elements(count: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """The last tile of a flat launch. Its mask differs within a vector, so each of its accesses takes one element."""
    rows, columns, _ = _own_vectors(count, spec)
    return rows, columns, rows * spec.vector + columns < count


@triton.jit
def _load(tensor: tl.tensor, layout: tl.tuple, where: tl.tuple, spec: tl.constexpr) -> tl.tensor:
    rows, columns, live = where
    return tl.load(tensor + row_starts(rows, layout, spec.vector) + columns, live).to(tl.float32)


@triton.jit
def _load_inputs(inputs: tl.tuple, where: tl.tuple, spec: tl.constexpr) -> tl.tuple:
    gate, gate_layout, up, up_layout, bias = inputs
    _, columns, live = where
    gates, ups = _load(gate + spec.gate_at, gate_layout, where, spec), _load(up + spec.up_at, up_layout, where, spec)
    if spec.has_bias:
        at, mask = tl.broadcast(bias + columns, live)
        gates += tl.load(at + spec.gate_at, mask).to(tl.float32)
        ups += tl.load(at + spec.up_at, mask).to(tl.float32)
    return gates, ups


@triton.jit
def _store_gradients(
    grads: tl.tuple, upstream: tl.tensor, gates: tl.tensor, ups: tl.tensor, where: tl.tuple, spec: tl.constexpr
) -> tl.tensor:
    """Returns the activated gates."""
    rows, columns, live = where
    activated, slope = _activate(gates, spec)
    through = upstream * ups * slope
    if spec.activation == "relu":  # as in PyTorch, a closed gate stops an infinite gradient too
        through = tl.where(gates <= 0, 0.0, through)
    at = rows * spec.input_width + columns
    tl.store(grads[0] + spec.gate_at + at, through, live)
    tl.store(grads[1] + spec.up_at + at, upstream * activated, live)
    return activated


@triton.jit
def _forward_tile(inputs: tl.tuple, weights: tl.tensor, y: tl.tensor, where: tl.tuple, spec: tl.constexpr) -> None:
    rows, columns, live = where
    await_previous(spec.pdl)
    gates, ups = _load_inputs(inputs, where, spec)
    values = _activate(gates, spec)[0] * ups
    if spec.has_weights:
        values *= tl.load(weights + rows, live).to(tl.float32)
    tl.store(y + rows * spec.width + columns, values, live)


@triton.jit
def _backward_tile(
    inputs: tl.tuple, grad_y: tl.tensor, layout: tl.tuple, grads: tl.tuple, where: tl.tuple, spec: tl.constexpr
) -> None:
    gates, ups = _load_inputs(inputs, where, spec)
    _store_gradients(grads, _load(grad_y, layout, where, spec), gates, ups, where, spec)


@triton.jit
def gating_forward(
    gate: tl.tensor,
    up: tl.tensor,
    bias: tl.tensor,
    weights: tl.tensor,
    y: tl.tensor,
    gate_layout: tl.tuple,
    up_layout: tl.tuple,
    row_count: tl.int64,
    spec: tl.constexpr,
) -> None:
    """y = activation(gate + bias) * (up + bias) * weights, with a bias for each column and a weight for each row.

    A program owns a tile of consecutive vectors of y. Each input is read once and y is written once. In a flat launch,
    here and in the backward, `row_count` counts elements.
    """
    inputs = (gate, gate_layout, up, up_layout, bias)
    if spec.flat and tl.program_id(0) == tl.num_programs(0) - 1:
        _forward_tile(inputs, weights, y, _last_elements(row_count, spec), spec)
    else:
        _forward_tile(inputs, weights, y, _own_vectors(row_count, spec), spec)


@triton.jit
def gating_backward(
    gate: tl.tensor,
    up: tl.tensor,
    bias: tl.tensor,
    weights: tl.tensor,
    grad_y: tl.tensor,
    grad_gate: tl.tensor,
    grad_up: tl.tensor,
    grad_weights: tl.tensor,
    gate_layout: tl.tuple,
    up_layout: tl.tuple,
    grad_y_layout: tl.tuple,
    row_count: tl.int64,
    spec: tl.constexpr,
) -> None:
    """The gradients of gate, up and weights, with the activation computed again.

    A program owns a tile of consecutive vectors. With weights it owns whole rows instead, since a weight's gradient is
    a sum over its row. Each input is read once and each gradient written once.
    """
    inputs, grads = (gate, gate_layout, up, up_layout, bias), (grad_gate, grad_up)
    await_previous(spec.pdl)
    if spec.has_weights:
        tile_rows: tl.constexpr = spec.tile * spec.vector // spec.chunk
        rows = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[:, None]
        factors = tl.load(weights + rows, rows < row_count).to(tl.float32)
        sums = tl.full((tile_rows, spec.chunk), 0.0, tl.float32)
        for first in range(0, spec.width, spec.chunk):
            columns = first + tl.arange(0, spec.chunk)[None, :]
            where = (rows, columns, (rows < row_count) & (columns < spec.width))
            gates, ups = _load_inputs(inputs, where, spec)
            upstream = _load(grad_y, grad_y_layout, where, spec)
            activated = _store_gradients(grads, upstream * factors, gates, ups, where, spec)
            sums += tl.where(where[2], upstream * activated * ups, 0.0)
        tl.store(grad_weights + rows, tl.sum(sums, 1, keep_dims=True), rows < row_count)
    elif spec.flat and tl.program_id(0) == tl.num_programs(0) - 1:
        _backward_tile(inputs, grad_y, grad_y_layout, grads, _last_elements(row_count, spec), spec)
    else:
        _backward_tile(inputs, grad_y, grad_y_layout, grads, _own_vectors(row_count, spec), spec)
