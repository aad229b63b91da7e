"""The backward of every norm."""

import triton
import triton.language as tl

from tuned_kernels.kernels.chain import admit_next
from tuned_kernels.kernels.norm_pieces import (
    activate,
    activation_slope,
    cut_row,
    dense,
    inverse_norm,
    load_rows,
    load_vector,
    mean_of,
    multiply,
    program_pieces,
    row_sum,
    row_sums,
    scale_from,
    store_piece,
    strided,
    subtract_mean,
    widen,
)


@triton.jit
def _load_stored(inputs: tl.tuple, weights: tl.tuple, rows: tl.tensor, live: tl.tensor, pieces: tl.tuple, first: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """The pieces of x, other, grad_y and the weight, in the dtypes that they are stored in."""
    x, x_layout, other, other_layout, grad_y, grad_y_layout = inputs
    xs = load_rows(strided(x, x_layout, rows, first, spec), live, pieces)
    grad_ys = load_rows(strided(grad_y, grad_y_layout, rows, first, spec), live, pieces)
    others = xs
    if spec.adds or spec.gate_before or spec.gate_after:
        others = load_rows(strided(other, other_layout, rows, first, spec), live, pieces)
    return xs, others, grad_ys, weights


@triton.jit
def _forget(stored: tl.tuple, never_negative: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """The same values, which the compiler must widen again once it knows `never_negative`.

    Left alone it keeps the fp32 form of a 16-bit row across each row sum, and a wide row then spills.
    """
    if spec.lean:
        zero = (never_negative == -1).to(tl.int16)
        stored = [[_veil(piece, zero) for piece in pieces] for pieces in stored]
    return stored


@triton.jit
def _veil(piece: tl.tensor, zero: tl.tensor) -> tl.tensor:
    if piece.dtype.primitive_bitwidth == 16:
        piece = tl.inline_asm_elementwise("xor.b32 $0, $1, $2;", "=r,r,r", [piece, zero], piece.dtype, True, 2)
    return piece


@triton.jit
def _terms(stored: tl.tuple, spec: tl.constexpr) -> tl.tuple:
    """What was normalised, the gradient of the scaled result, and the scale."""
    values, upstream = widen(stored[0]), widen(stored[2])
    if spec.gate_before:
        values = multiply(values, activate(widen(stored[1]), spec))
    if spec.gate_after:
        upstream = multiply(upstream, activate(widen(stored[1]), spec))
    return values, upstream, scale_from(stored[3], spec)


@triton.jit
def _square_and_project(values: tl.tuple, upstream: tl.tuple, scale: tl.tuple, spec: tl.constexpr) -> tl.tuple:
    return row_sums(multiply(values, values), multiply(multiply(values, scale), upstream), spec)


@triton.jit
def _column_sums(tile: tl.tensor) -> tl.tensor:
    """The sum over a tile's rows, by halving. Across warps `tl.sum` takes microseconds for a tile of many columns."""
    if tile.shape[0] > 1:
        upper, lower = tl.split(tl.permute(tl.reshape(tile, (2, tile.shape[0] // 2, tile.shape[1])), (1, 2, 0)))
        return _column_sums(upper + lower)
    else:
        return tile


@triton.jit
def _store_partial(partials: tl.tensor, plane: tl.constexpr, sums: tl.tuple, pieces: tl.tuple, first: tl.tensor, spec: tl.constexpr) -> None:
    row = (plane * tl.num_programs(0) + tl.program_id(0)).to(tl.int64)
    start = partials + (row * (spec.groups * spec.width) + first)
    for index in tl.static_range(len(pieces)):
        tl.store(start + pieces[index][0], _column_sums(sums[index]), pieces[index][1])


@triton.jit
def norm_backward(
    x: tl.tensor,
    other: tl.tensor,
    weight: tl.tensor,
    grad_y: tl.tensor,
    grad_x: tl.tensor,
    grad_other: tl.tensor,
    partials: tl.tensor,
    moments: tl.tensor,
    x_layout: tl.tuple,
    other_layout: tl.tuple,
    grad_y_layout: tl.tuple,
    row_count: tl.int64,
    eps: tl.float32,
    spec: tl.constexpr,
) -> None:
    """grad_h = (g - mean(g) - n * sum(g * n) / divisor) * inverse, for the normalised row n and g = grad_y * scale.

    After a fused add, `x` is the saved sum and `other` is that sum's own gradient; otherwise `other` is the gate.
    A program owns every `num_programs`-th tile of rows. It reads each input once, writes each gradient once, and
    sums its share of the weight and bias gradients in registers, for `fold` to add up: there are no atomics.
    """
    admit_next(spec.chained)
    inputs = (x, x_layout, other, other_layout, grad_y, grad_y_layout)
    pieces, first = program_pieces(spec)
    weights = load_vector(weight, first, pieces, spec.has_weight, 1.0, spec)
    tile_rows: tl.constexpr = spec.tile_rows
    weight_sums = [tl.zeros((tile_rows, piece[0].shape[1]), tl.float32) for piece in pieces]
    bias_sums = weight_sums

    start = tl.program_id(0).to(tl.int64) * spec.tile_rows
    for first_row in tl.range(start, row_count, tl.num_programs(0) * spec.tile_rows, num_stages=spec.stages):
        rows = first_row + tl.arange(0, spec.tile_rows)[:, None].to(tl.int64)
        live = rows < row_count
        stored = _load_stored(inputs, weights, rows, live, pieces, first, spec)
        values, upstream, scale = _terms(_forget(stored, first_row, spec), spec)
        mean = 0.0
        if spec.segments > 1:
            known = moments + (rows * spec.groups + tl.program_id(1) // spec.segments) * 4
            mean = tl.load(known, live, 0.0)
            squares, projection, drift = tl.load(known + 1, live, 0.0), tl.load(known + 2, live, 0.0), tl.load(known + 3, live, 0.0)
        else:
            if spec.centered:
                total, drift = row_sums(values, multiply(upstream, scale), spec)
                mean = mean_of(total, spec)
                values, upstream, scale = _terms(_forget(stored, tl.abs(mean), spec), spec)
                values = subtract_mean(values, mean, pieces)
            squares, projection = _square_and_project(values, upstream, scale, spec)
        # With eps of zero a row past the end is 0 * inf, which would reach the weight's gradient.
        inverse = tl.where(live, inverse_norm(squares, eps, spec), 0.0)
        slope = projection * inverse * (1.0 / spec.divisor)

        stored = _forget(stored, inverse, spec)
        values, upstream, scale = _terms(stored, spec)
        if spec.centered:
            values = subtract_mean(values, mean, pieces)
        xs, others, grad_ys = widen(stored[0]), widen(stored[1]), widen(stored[2])
        new_weight_sums, new_bias_sums = (), ()
        for index in tl.static_range(len(pieces)):
            normed = values[index] * inverse
            grad = upstream[index] * scale[index] - normed * slope
            if spec.centered:
                grad -= drift * (1.0 / spec.width)
            grad *= inverse
            if spec.adds:
                grad += others[index]
                if spec.residual_grad:
                    store_piece(dense(grad_other, rows, first, spec), live, pieces[index], grad)
            if spec.gate_before or spec.gate_after:
                grad_gate = grad * xs[index] if spec.gate_before else grad_ys[index] * normed * scale[index]
                grad_gate *= activation_slope(others[index], spec)
                store_piece(dense(grad_other, rows, first, spec), live, pieces[index], grad_gate)
            if spec.gate_before:
                grad *= activate((others[index],), spec)[0]
            store_piece(dense(grad_x, rows, first, spec), live, pieces[index], grad)
            new_weight_sums += (weight_sums[index] + upstream[index] * normed,)
            new_bias_sums += (bias_sums[index] + upstream[index],)
        if spec.weight_grad:
            weight_sums = new_weight_sums
        if spec.bias_grad:
            bias_sums = new_bias_sums

    if spec.weight_grad:
        _store_partial(partials, 0, weight_sums, pieces, first, spec)
    if spec.bias_grad:
        _store_partial(partials, 1 if spec.weight_grad else 0, bias_sums, pieces, first, spec)


@triton.jit
def norm_backward_moments(
    x: tl.tensor,
    other: tl.tensor,
    weight: tl.tensor,
    grad_y: tl.tensor,
    grad_x: tl.tensor,
    grad_other: tl.tensor,
    partials: tl.tensor,
    moments: tl.tensor,
    x_layout: tl.tuple,
    other_layout: tl.tuple,
    grad_y_layout: tl.tuple,
    row_count: tl.int64,
    eps: tl.float32,
    spec: tl.constexpr,
) -> None:
    """Write the four row sums that `norm_backward` needs, for rows too wide for registers.

    A program owns a tile of rows of one group and loops over its segments, twice if it needs the mean.
    """
    inputs = (x, x_layout, other, other_layout, grad_y, grad_y_layout)
    rows = tl.program_id(0).to(tl.int64) * spec.tile_rows + tl.arange(0, spec.tile_rows)[:, None]
    live = rows < row_count
    group = tl.program_id(1)
    mean = tl.zeros(rows.shape, tl.float32)
    squares, projection, drift = mean, mean, mean
    if spec.centered:
        for segment in range(spec.segments):
            pieces, first = cut_row(segment, spec)
            mean += row_sum(widen(load_rows(strided(x, x_layout, rows, group * spec.width + first, spec), live, pieces)), spec)
        mean = mean_of(mean, spec)
    for segment in range(spec.segments):
        pieces, first = cut_row(segment, spec)
        first += group * spec.width
        weights = load_vector(weight, first, pieces, spec.has_weight, 1.0, spec)
        values, upstream, scale = _terms(_load_stored(inputs, weights, rows, live, pieces, first, spec), spec)
        sums = _square_and_project(subtract_mean(values, mean, pieces), upstream, scale, spec)
        squares += sums[0]
        projection += sums[1]
        if spec.centered:
            drift += row_sum(multiply(upstream, scale), spec)
    known = moments + (rows * spec.groups + group) * 4
    tl.store(known, mean, live)
    tl.store(known + 1, squares, live)
    tl.store(known + 2, projection, live)
    tl.store(known + 3, drift, live)
