"""The forward of every norm."""

import triton
import triton.language as tl

from tuned_kernels.ops.norms.kernels.pieces import (
    activate,
    cut_row,
    dense,
    inverse_norm,
    load_pairs,
    load_rows,
    load_vector,
    mean_of,
    pairs_at,
    program_pieces,
    row_sum,
    scale_from,
    store_pairs,
    store_piece,
    strided,
    widen,
)
from tuned_kernels.ops.norms.kernels.record import ROWS, checksums_at, copy_weight, no_checks, row_checks
from tuned_kernels.runtime.dependent_launch import await_previous


@triton.jit
def _load_stored(
    inputs: tl.tuple, rows: tl.tensor, live: tl.tensor, pieces: tl.tuple, first: tl.tensor, spec: tl.constexpr
) -> tl.tuple:
    """The pieces of x and of other, in the dtypes that they are stored in."""
    x, x_layout, other, other_layout = inputs
    xs = load_rows(strided(x, x_layout, rows, first, spec), live, pieces)
    others = xs
    if spec.adds or spec.gate_before or spec.gate_after:
        others = load_rows(strided(other, other_layout, rows, first, spec), live, pieces)
    return xs, others


@triton.jit
def _input(stored: tl.tuple, total: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """What is normalised, and the activated gate if it applies afterwards."""
    values, others = widen(stored[0]), widen(stored[1])
    if spec.adds:
        sums = ()
        for index in tl.static_range(len(values)):
            # Rounded as it is stored: backward sees only the stored sum.
            sums += ((values[index] + others[index]).to(total.dtype.element_ty).to(tl.float32),)
        values = sums
    if spec.gate_before or spec.gate_after:
        others = [activate(gate, spec) for gate in others]
    if spec.gate_before:
        values = _multiply(values, others)
    return values, others


@triton.jit
def _multiply(left: tl.tuple, right: tl.tuple) -> tl.tuple:
    products = ()
    for index in tl.static_range(len(left)):
        products += (left[index] * right[index],)
    return products


@triton.jit
def _subtract_mean(values: tl.tuple, mean: tl.tensor, pieces: tl.tuple) -> tl.tuple:
    deviations = ()
    for index in tl.static_range(len(values)):
        deviations += (tl.where(pieces[index][1], values[index] - mean, 0.0),)
    return deviations


@triton.jit
def norm_forward(
    x: tl.tensor,
    other: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    total: tl.tensor,
    moments: tl.tensor,
    record: tl.tensor,
    x_layout: tl.tuple,
    other_layout: tl.tuple,
    row_count: tl.int64,
    eps: tl.float32,
    watched: tl.int64,
    spec: tl.constexpr,
) -> None:
    """y = (h - mean) / sqrt(sum((h - mean)²) / divisor + eps) * scale + bias, times the gate if it comes after.

    h is x, x + other (also written to `total`), or x * activation(other). A program owns a tile of rows.
    Each input is read once and each output written once. LayerNorm writes each row's mean and inverse norm to
    `moments`, which spares its backward a round of row sums. What is `watched` goes into `record`.
    """
    await_previous(spec.pdl)
    inputs = (x, x_layout, other, other_layout)
    pieces, first = program_pieces(spec)
    rows = tl.program_id(0).to(tl.int64) * spec.tile_rows + tl.arange(0, spec.tile_rows)[:, None]
    live = rows < row_count
    stored = _load_stored(inputs, rows, live, pieces, first, spec)
    # After the rows' loads, so that the waits overlap. At an odd width each takes twice its registers while it loads.
    early_bias: tl.constexpr = not (spec.saves_registers or (spec.edges and spec.width % 2))
    if not spec.saves_registers:
        weights = load_vector(weight, first, pieces, spec.has_weight, 1.0, spec)
    if early_bias:
        biases = load_vector(bias, first, pieces, spec.has_bias, 0.0, spec)
    checks = no_checks(spec)
    if spec.verifies and spec.segments == 1 and watched & ROWS != 0:
        checks += row_checks(stored[0], stored[1], watched, rows, first, spec)
    values, gates = _input(stored, total, spec)
    if spec.adds:
        for index in tl.static_range(len(pieces)):
            store_piece(dense(total, rows, first, spec), live, pieces[index], values[index])

    moments = pairs_at(moments, rows, tl.program_id(1) // spec.segments, spec)
    if spec.segments > 1:
        mean, inverse = load_pairs(moments, live)
        values = _subtract_mean(values, mean, pieces)
    else:
        if spec.centered:
            mean = mean_of(row_sum(values, spec), spec)
            values = _subtract_mean(values, mean, pieces)
        inverse = inverse_norm(row_sum(_multiply(values, values), spec), eps, spec)

    outputs = dense(y, rows, first, spec)
    for index in tl.static_range(len(pieces)):
        piece = (pieces[index],)
        factor = (
            load_vector(weight, first, piece, spec.has_weight, 1.0, spec)[0] if spec.saves_registers else weights[index]
        )
        result = values[index] * inverse * scale_from(factor, spec)
        if spec.has_bias:
            shift = biases[index] if early_bias else load_vector(bias, first, piece, True, 0.0, spec)[0]
            result += shift.to(tl.float32)
        if spec.gate_after:
            result *= gates[index]
        store_piece(outputs, live, pieces[index], result)
    if spec.centered and spec.segments == 1:
        store_pairs(moments, live, mean, inverse)
    if spec.verifies and spec.segments == 1 and watched & ROWS != 0:
        tl.store(checksums_at(record, rows, tl.program_id(1), spec), tl.sum(checks, 1, keep_dims=True), live)
    copy_weight(record, weight, watched, pieces, first, spec)


@triton.jit
def norm_forward_moments(
    x: tl.tensor,
    other: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    total: tl.tensor,
    moments: tl.tensor,
    record: tl.tensor,
    x_layout: tl.tuple,
    other_layout: tl.tuple,
    row_count: tl.int64,
    eps: tl.float32,
    watched: tl.int64,
    spec: tl.constexpr,
) -> None:
    """Write the mean, the inverse norm and the checksum of rows too wide for registers, for `norm_forward`.

    A program owns a tile of rows of one group and loops over its segments, twice if it needs the mean.
    """
    inputs = (x, x_layout, other, other_layout)
    rows = tl.program_id(0).to(tl.int64) * spec.tile_rows + tl.arange(0, spec.tile_rows)[:, None]
    live = rows < row_count
    group = tl.program_id(1)
    mean = tl.zeros(rows.shape, tl.float32)
    if spec.centered:
        for segment in range(spec.segments):
            pieces, first = cut_row(segment, spec)
            stored = _load_stored(inputs, rows, live, pieces, group * spec.width + first, spec)
            mean += row_sum(_input(stored, total, spec)[0], spec)
        mean = mean_of(mean, spec)
    squares, checks = tl.zeros(rows.shape, tl.float32), no_checks(spec)
    for segment in range(spec.segments):
        pieces, first = cut_row(segment, spec)
        first += group * spec.width
        stored = _load_stored(inputs, rows, live, pieces, first, spec)
        if spec.verifies and watched & ROWS != 0:
            checks += row_checks(stored[0], stored[1], watched, rows, first, spec)
        values = _subtract_mean(_input(stored, total, spec)[0], mean, pieces)
        squares += row_sum(_multiply(values, values), spec)
    store_pairs(pairs_at(moments, rows, group, spec), live, mean, inverse_norm(squares, eps, spec))
    if spec.verifies and watched & ROWS != 0:
        tl.store(checksums_at(record, rows, group, spec), tl.sum(checks, 1, keep_dims=True), live)
