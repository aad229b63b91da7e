"""The backward of every norm."""

import triton
import triton.language as tl

from tuned_kernels.ops.norms.kernels.pieces import (
    activate,
    activation_slope,
    cut_row,
    dense,
    inverse_norm,
    load_pairs,
    load_rows,
    load_vector,
    pairs_at,
    program_pieces,
    row_sums,
    scale_from,
    store_pairs,
    store_piece,
    strided,
    widen,
)
from tuned_kernels.ops.norms.kernels.record import ROWS, checksums_at, forwards_weight, no_checks, row_checks
from tuned_kernels.runtime.dependent_launch import admit_next, await_previous

# A program asks for the checksums of its first rows at its start, so that most need not wait for any at their end.
_EARLY_ROWS, _LATE_ROWS = tl.constexpr(256), tl.constexpr(2048)


@triton.jit
def _load_stored(
    inputs: tl.tuple, rows: tl.tensor, live: tl.tensor, pieces: tl.tuple, first: tl.tensor, spec: tl.constexpr
) -> tl.tuple:
    """For each piece, x, other and grad_y in the dtypes that they are stored in."""
    x, x_layout, other, other_layout, grad_y, grad_y_layout = inputs
    xs = load_rows(strided(x, x_layout, rows, first, spec), live, pieces)
    grad_ys = load_rows(strided(grad_y, grad_y_layout, rows, first, spec), live, pieces)
    others = xs
    if spec.adds or spec.gate_before or spec.gate_after:
        others = load_rows(strided(other, other_layout, rows, first, spec), live, pieces)
    stored = ()
    for index in tl.static_range(len(pieces)):
        stored += ((xs[index], others[index], grad_ys[index]),)
    return stored


@triton.jit
def _forget(piece: tl.tensor, never: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """The same values, which the compiler must widen again once it knows that `never` is false.

    Left alone it keeps the fp32 form of a 16-bit row across each row sum, and a wide row then spills.
    """
    if spec.saves_registers and piece.dtype.primitive_bitwidth == 16:
        piece = tl.inline_asm_elementwise(
            "xor.b32 $0, $1, $2;", "=r,r,r", [piece, never.to(tl.int16)], piece.dtype, True, 2
        )
    return piece


@triton.jit
def _terms(stored: tl.tuple, mean: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """Of one piece: what was normalised, and the gradient of the scaled result, which is 0 outside the row."""
    values, other, upstream = widen(stored)
    if spec.centered:
        values -= mean
    if spec.gate_before:
        values *= activate(other, spec)
    if spec.gate_after:
        upstream *= activate(other, spec)
    return values, upstream


@triton.jit
def _sum_terms(stored: tl.tuple, weights: tl.tuple, mean: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """sum(g * h), and sum(g) for LayerNorm or else sum(h * h).

    The second sum shares the first one's barriers, so RMSNorm gets its inverse norm for less than a load would cost.
    """
    projections, seconds = (), ()
    for index in tl.static_range(len(stored)):
        values, upstream = _terms(stored[index], mean, spec)
        scale = scale_from(weights[index], spec)
        if spec.centered:
            projections += (upstream * scale * values,)
            seconds += (upstream * scale,)
        else:
            projections += (values * scale * upstream,)  # with no product that would be kept for later
            seconds += (values * values,)
    return row_sums(projections, seconds, spec)


@triton.jit
def _column_sums(tile: tl.tensor) -> tl.tensor:
    """The sum over a tile's rows, by halving. Across warps `tl.sum` takes microseconds for a tile of many columns."""
    if tile.shape[0] > 1:
        upper, lower = tl.split(tl.permute(tl.reshape(tile, (2, tile.shape[0] // 2, tile.shape[1])), (1, 2, 0)))
        return _column_sums(upper + lower)
    else:
        return tile


@triton.jit
def _store_partial(
    partials: tl.tensor, plane: tl.constexpr, sums: tl.tuple, pieces: tl.tuple, first: tl.tensor, spec: tl.constexpr
) -> None:
    row = (plane * tl.num_programs(0) + tl.program_id(0)).to(tl.int64)
    start = partials + (row * spec.partial_stride + first)
    for index in tl.static_range(len(pieces)):
        tl.store(start + pieces[index][0], _column_sums(sums[index]), pieces[index][1])


@triton.jit
def _load_checksums(
    record: tl.tensor, skipped: tl.tensor, count: tl.constexpr, row_count: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """Those of `count` of this program's rows. A load in its loop would cost more."""
    own = skipped + tl.arange(0, count).to(tl.int64)
    rows = (own // spec.tile_rows * tl.num_programs(0) + tl.program_id(0)) * spec.tile_rows + own % spec.tile_rows
    return tl.load(checksums_at(record, rows, tl.program_id(1), spec), rows < row_count, 0)


@triton.jit
def norm_backward(
    x: tl.tensor,
    other: tl.tensor,
    weight: tl.tensor,
    grad_y: tl.tensor,
    moments: tl.tensor,
    grad_x: tl.tensor,
    grad_other: tl.tensor,
    partials: tl.tensor,
    wide_sums: tl.tensor,
    record: tl.tensor,
    alarm: tl.tensor,
    x_layout: tl.tuple,
    other_layout: tl.tuple,
    grad_y_layout: tl.tuple,
    row_count: tl.int64,
    eps: tl.float32,
    watched: tl.int64,
    spec: tl.constexpr,
) -> None:
    """grad_h = (g - mean(g) - h * sum(g * h) * inverse² / divisor) * inverse, with g = grad_y * scale.

    h is the row that was normalised, less its mean; only LayerNorm has the means.
    After a fused add, `x` is the saved sum and `other` is that sum's own gradient; otherwise `other` is the gate.
    A program owns every `num_programs`-th tile of rows. It reads each input once, writes each gradient once, and
    sums its share of the weight and bias gradients in registers, for `sum_partials` to add up: there are no atomics.
    It sets `alarm` if its rows no longer have the checksums in `record`.
    """
    await_previous(spec.pdl)
    admit_next(spec.pdl and (spec.weight_grad or spec.bias_grad))
    inputs = (x, x_layout, other, other_layout, grad_y, grad_y_layout)
    weight = forwards_weight(record, weight, watched, spec)
    pieces, first = program_pieces(spec)
    group = tl.program_id(1) // spec.segments
    weights = load_vector(weight, first, pieces, spec.has_weight, 1.0, spec)
    tile_rows: tl.constexpr = spec.tile_rows
    weight_sums = [tl.zeros((tile_rows, piece[0].shape[1]), tl.float32) for piece in pieces]
    bias_sums = weight_sums
    verifies: tl.constexpr = spec.verifies and spec.segments == 1
    if verifies:
        checks = no_checks(spec)
        expected = _load_checksums(record, 0, _EARLY_ROWS, tl.where(watched & ROWS != 0, row_count, 0), spec)

    start = tl.program_id(0).to(tl.int64) * spec.tile_rows
    for first_row in tl.range(start, row_count, tl.num_programs(0) * spec.tile_rows, num_stages=spec.stages):
        rows = first_row + tl.arange(0, spec.tile_rows)[:, None].to(tl.int64)
        live = rows < row_count
        stored = _load_stored(inputs, rows, live, pieces, first, spec)
        if verifies:  # watched or not, since a branch here makes wide rows spill
            xs, gates = [each[0] for each in stored], [each[1] for each in stored]
            checks += row_checks(xs, gates, watched, rows, first, spec)
        never = first_row < 0
        mean = 0.0
        if spec.centered:
            mean, inverse = load_pairs(pairs_at(moments, rows, group, spec), live)
        if spec.segments > 1:
            projection, second_sum = load_pairs(pairs_at(wide_sums, rows, group, spec), live)
        else:
            projection, second_sum = _sum_terms(stored, [_forget(each, never, spec) for each in weights], mean, spec)
        if not spec.centered:
            # With an eps of zero, a row past the end would add 0 * inf to the weight's gradient.
            inverse = tl.where(live, inverse_norm(second_sum, eps, spec), 0.0)
        slope = projection * inverse * (-1.0 / spec.divisor) * inverse * inverse

        never &= slope < 0
        new_weight_sums, new_bias_sums = (), ()
        for index in tl.static_range(len(pieces)):
            held = [_forget(each, never, spec) for each in stored[index]]
            x_piece, other_piece, grad_y_piece = widen(held)
            values, upstream = _terms(held, mean, spec)
            scale = scale_from(_forget(weights[index], never, spec), spec)
            shrunk = upstream * inverse
            grad = values * slope
            if spec.centered:
                grad -= second_sum * inverse * (1.0 / spec.width)
            grad += shrunk * scale
            if spec.adds:
                grad += other_piece
                if spec.residual_grad:
                    store_piece(dense(grad_other, rows, first, spec), live, pieces[index], grad)
            if spec.gate_before or spec.gate_after:
                grad_gate = grad * x_piece if spec.gate_before else grad_y_piece * inverse * values * scale
                grad_gate *= activation_slope(other_piece, spec)
                store_piece(dense(grad_other, rows, first, spec), live, pieces[index], grad_gate)
            if spec.gate_before:
                grad *= activate(other_piece, spec)
            store_piece(dense(grad_x, rows, first, spec), live, pieces[index], grad)
            new_weight_sums += (weight_sums[index] + shrunk * values,)
            new_bias_sums += (bias_sums[index] + upstream,)
        if spec.weight_grad:
            weight_sums = new_weight_sums
        if spec.bias_grad:
            bias_sums = new_bias_sums

    if spec.weight_grad:
        _store_partial(partials, 0, weight_sums, pieces, first, spec)
    if spec.bias_grad:
        _store_partial(partials, 1 if spec.weight_grad else 0, bias_sums, pieces, first, spec)
    if verifies and watched & ROWS != 0:
        difference = tl.sum(tl.sum(checks, 1), 0, keep_dims=True) - tl.sum(expected, 0, keep_dims=True)
        skipped = tl.full((), _EARLY_ROWS, tl.int64)
        while skipped // tile_rows * tile_rows * tl.num_programs(0) < row_count:
            difference -= tl.sum(_load_checksums(record, skipped, _LATE_ROWS, row_count, spec), 0, keep_dims=True)
            skipped += _LATE_ROWS
        tl.store(alarm + tl.arange(0, 1), 1, difference != 0)


@triton.jit
def norm_backward_sums(
    x: tl.tensor,
    other: tl.tensor,
    weight: tl.tensor,
    grad_y: tl.tensor,
    moments: tl.tensor,
    grad_x: tl.tensor,
    grad_other: tl.tensor,
    partials: tl.tensor,
    wide_sums: tl.tensor,
    record: tl.tensor,
    alarm: tl.tensor,
    x_layout: tl.tuple,
    other_layout: tl.tuple,
    grad_y_layout: tl.tuple,
    row_count: tl.int64,
    eps: tl.float32,
    watched: tl.int64,
    spec: tl.constexpr,
) -> None:
    """Write the two row sums that `norm_backward` needs to `wide_sums`, for rows too wide for registers.

    A program owns a tile of rows of one group, and reads its inputs once in a loop over the segments.
    It verifies their checksums too.
    """
    inputs = (x, x_layout, other, other_layout, grad_y, grad_y_layout)
    weight = forwards_weight(record, weight, watched, spec)
    rows = tl.program_id(0).to(tl.int64) * spec.tile_rows + tl.arange(0, spec.tile_rows)[:, None]
    live = rows < row_count
    group = tl.program_id(1)
    projection = tl.zeros(rows.shape, tl.float32)
    second_sum, mean, checks = projection, projection, no_checks(spec)
    if spec.centered:
        mean = tl.load(pairs_at(moments, rows, group, spec), live, 0.0)
    for segment in range(spec.segments):
        pieces, first = cut_row(segment, spec)
        first += group * spec.width
        weights = load_vector(weight, first, pieces, spec.has_weight, 1.0, spec)
        stored = _load_stored(inputs, rows, live, pieces, first, spec)
        if spec.verifies and watched & ROWS != 0:
            xs, gates = [each[0] for each in stored], [each[1] for each in stored]
            checks += row_checks(xs, gates, watched, rows, first, spec)
        sums = _sum_terms(stored, weights, mean, spec)
        projection += sums[0]
        second_sum += sums[1]
    store_pairs(pairs_at(wide_sums, rows, group, spec), live, projection, second_sum)
    if spec.verifies and watched & ROWS != 0:
        differs = tl.sum(checks, 1, keep_dims=True) != tl.load(checksums_at(record, rows, group, spec), live, 0)
        tl.store(alarm + tl.zeros_like(rows), 1, differs)
