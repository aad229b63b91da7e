"""The loss's kernels: one pass over the logits in each direction, and a small kernel between them.

A row may start at any address. Its body, the whole 16-byte vectors in it, is read in wide accesses. Its edges, the few
elements before and after the body, are read one by one.

What belongs to a row has the shape (tile_rows, 1). Were it one-dimensional, Triton 3.6 would fail on short rows.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from tuned_kernels.runtime.checksums import checksum_terms
from tuned_kernels.runtime.rows import row_starts

_LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST = tl.constexpr(-3.4028234663852886e38)  # a maximum starts here, since -inf minus -inf would be NaN


@dataclass(frozen=True)
class RowSpec:
    itemsize: int
    vector: int  # elements in 16 bytes
    line: int  # tiles start at addresses that are multiples of this many bytes
    tile_rows: int
    tile_columns: int
    scaled: bool
    capped: bool
    smoothed: bool
    verifies: bool  # it can be watched
    ptx: bool  # it may have inline PTX


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 the quotient cancels, so a series takes over there. The GPU's own tanh has only 11 good bits."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.09, series, 1 - 2 / (tl.exp2(x * (2 * _LOG2_E)) + 1))


@triton.jit
def _transform(x: tl.tensor, scale: tl.float32, cap: tl.float32, spec: tl.constexpr) -> tl.tuple:
    """The scaled and capped logits in fp32, and their derivative apart from the scale."""
    z, slope = x.to(tl.float32), 1.0
    if spec.capped:
        tanh = _tanh(z * (scale / cap))
        z, slope = cap * tanh, 1 - tanh * tanh
    elif spec.scaled:
        z *= scale
    return z, slope


@triton.jit
def _is_counted(labels: tl.tensor, ignores: tl.int64, ignore_index: tl.int64) -> tl.tensor:
    return tl.where(labels == ignore_index, ignores, 0) == 0


@triton.jit
def _locate(base: tl.tensor, starts: tl.tensor, classes: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """How many of each row's elements come before its body, and how many the body has."""
    lead = (-(base.to(tl.int64) + starts * spec.itemsize) & 15).to(tl.int32) // spec.itemsize
    return lead, tl.maximum(classes - lead, 0) // spec.vector * spec.vector


@triton.jit
def _vectors(base: tl.tensor, starts: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Pointers into rows that start on a vector. Only this promise lets the compiler use wide accesses."""
    return tl.multiple_of(base + (starts + columns), [1, 16])


@triton.jit
def _edge_columns(lead: tl.tensor, body: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """The columns that the body leaves out, followed by columns past the row's end."""
    places = tl.arange(0, 2 * spec.vector)[None, :]
    return tl.where(places < lead, places, places + body)


@triton.jit
def _load_logits(
    pointers: tl.tensor, mask: tl.tensor, scale: tl.float32, cap: tl.float32, spec: tl.constexpr
) -> tl.tuple:
    """The logits as they are stored, and transformed twice: with -inf where the mask is false, and with 0 there."""
    x = tl.load(pointers, mask, other=float("-inf"))
    z, _ = _transform(x, scale, cap, spec)
    if spec.scaled or spec.capped:
        z = tl.where(mask, z, float("-inf"))
    return x, z, tl.where(mask, z, 0.0)


@triton.jit
def _edge_checksum(
    edge: tl.tensor, edges: tl.tensor, length: tl.tensor, labels: tl.tensor, ignores: tl.int64
) -> tl.tensor:
    """It includes the label if none is ignored. That is Megatron's loss, which saves a copy of its labels too."""
    terms = tl.where(edges < length, checksum_terms(edge, edges, 1, False), 0)
    return tl.sum(terms, 1, keep_dims=True) + tl.where(ignores == 0, labels, 0).to(tl.int32)


@triton.jit
def summarize_logits(
    logits: tl.tensor,
    target: tl.tensor,
    partials: tl.tensor,
    checksums: tl.tensor,
    layout: tl.tuple,
    watched: tl.int64,
    tokens: tl.int64,
    classes: tl.int64,
    first_class: tl.int64,
    ignores: tl.int64,
    ignore_index: tl.int64,
    scale: tl.float32,
    cap: tl.float32,
    spec: tl.constexpr,
) -> None:
    """partials[t] = (max(z), sum(exp(z - max(z))), z[target[t]], sum(z)), where z is the transformed logits[t].

    `logits` is (tokens, classes), and holds the classes from `first_class` on. The third entry is 0 for a label outside
    them, and the fourth unless labels are smoothed. A program owns `tile_rows` rows, and reads those that are not
    ignored once. Each vector's place in the tile keeps its own maximum and sum, so threads meet only after the loop.

    If `watched`, checksums[t] = (2**32 * the row's checksum + the length of its lead, 0), for `_verify`.
    """
    rows = tl.program_id(0).to(tl.int64) * spec.tile_rows + tl.arange(0, spec.tile_rows)[:, None]
    labels = tl.load(target + rows, rows < tokens, other=0)
    counted = (rows < tokens) & _is_counted(labels, ignores, ignore_index)
    length = tl.where(counted, classes, 0).to(tl.int32)
    starts = row_starts(rows, layout, 1)
    lead, body = _locate(logits, starts, length, spec)

    held = (labels >= first_class) & (labels - first_class < length)
    picked, _ = _transform(tl.load(logits + starts + (labels - first_class), held, other=0.0), scale, cap, spec)
    edges = _edge_columns(lead, body, spec)
    stored_edge, edge, edge_terms = _load_logits(logits + starts + edges, edges < length, scale, cap, spec)
    if spec.verifies:
        checksum = _edge_checksum(stored_edge, edges, length, labels, ignores)

    lanes: tl.constexpr = spec.tile_columns // spec.vector
    tops = tl.full((spec.tile_rows, lanes), _LOWEST, tl.float32)
    totals = tl.zeros_like(tops)
    sums = tl.zeros_like(tops)
    checks = tl.zeros(tops.shape, tl.int32)
    for start in range(0, tl.max(body), spec.tile_columns):
        columns = start + tl.arange(0, spec.tile_columns)[None, :]
        x, z, terms = _load_logits(_vectors(logits, starts + lead, columns), columns < body, scale, cap, spec)
        if spec.verifies:
            places = start + tl.arange(0, lanes)[None, :] * spec.vector
            checks += tl.where(places < body, checksum_terms(x, places, spec.vector, spec.ptx), 0)
        z = tl.reshape(z, (spec.tile_rows, lanes, spec.vector))
        raised = tl.maximum(tops, tl.max(z, 2))
        totals = totals * tl.exp2((tops - raised) * _LOG2_E) + tl.sum(tl.exp2((z - raised[:, :, None]) * _LOG2_E), 2)
        tops = raised
        if spec.smoothed:
            sums += tl.sum(tl.reshape(terms, (spec.tile_rows, lanes, spec.vector)), 2)

    top = tl.maximum(tl.max(tops, 1, keep_dims=True), tl.max(edge, 1, keep_dims=True))
    total = tl.sum(totals * tl.exp2((tops - top) * _LOG2_E), 1, keep_dims=True)
    total += tl.sum(tl.exp2((edge - top) * _LOG2_E), 1, keep_dims=True)
    tl.store(partials + 4 * rows, top, rows < tokens)
    tl.store(partials + 4 * rows + 1, total, rows < tokens)
    tl.store(partials + 4 * rows + 2, picked, rows < tokens)
    summed = tl.sum(sums, 1, keep_dims=True) + tl.sum(edge_terms, 1, keep_dims=True) if spec.smoothed else 0.0
    tl.store(partials + 4 * rows + 3, summed, rows < tokens)
    if spec.verifies and watched != 0:
        checksum += tl.sum(checks, 1, keep_dims=True)
        tl.store(checksums + 2 * rows, tl.where(counted, (checksum.to(tl.int64) << 32) + lead, -1), rows < tokens)
        tl.store(checksums + 2 * rows + 1, 0, rows < tokens)


@triton.jit
def finish_loss(
    partials: tl.tensor,
    target: tl.tensor,
    loss: tl.tensor,
    moments: tl.tensor,
    divisor: tl.tensor,
    all_valid: tl.tensor,
    tokens: tl.int64,
    shards: tl.int64,
    all_classes: tl.int64,
    ignores: tl.int64,
    ignore_index: tl.int64,
    reduces: tl.int64,
    averages: tl.int64,
    smoothing: tl.float32,
    z_loss: tl.float32,
    spec: tl.constexpr,
) -> None:
    """Join the partials of all shards, (shards, tokens, 4), into each token's loss, or into their sum or mean.

    moments[t] = (max(z), log(sum(exp(z - max(z))))). Their sum would lose the second's digits beside a large logit.
    `divisor` gets the number of counted tokens, or 1 if there are none. One program does it all, `spec` tokens at a
    time, so the order of the sum is fixed.
    """
    losses = tl.zeros((spec,), tl.float32)
    counts = tl.zeros((spec,), tl.int32)
    invalid = tl.zeros((spec,), tl.int32)
    for start in range(0, tokens, spec):
        rows = start + tl.arange(0, spec).to(tl.int64)
        present = rows < tokens
        labels = tl.load(target + rows, present, other=0)
        top = tl.full((spec,), _LOWEST, tl.float32)
        total, picked, summed = tl.zeros_like(top), tl.zeros_like(top), tl.zeros_like(top)
        for shard in range(shards):
            own = partials + 4 * (shard * tokens + rows)
            own_top = tl.load(own, present, other=0.0)
            raised = tl.maximum(top, own_top)
            total = total * tl.exp(top - raised) + tl.load(own + 1, present, other=0.0) * tl.exp(own_top - raised)
            top = raised
            picked += tl.load(own + 2, present, other=0.0)
            summed += tl.load(own + 3, present, other=0.0)

        counted = present & _is_counted(labels, ignores, ignore_index)
        is_class = (labels >= 0) & (labels < all_classes)
        top, log_total = tl.where(counted, top, 0.0), tl.where(counted, tl.log(total), 0.0)
        gap = (1 - smoothing) * tl.where(is_class, top - picked, 0.0) + smoothing * (top - summed / all_classes)
        each = tl.where(counted, gap + log_total + z_loss * (top + log_total) * (top + log_total), 0.0)
        tl.store(moments + 2 * rows, top, present)
        tl.store(moments + 2 * rows + 1, log_total, present)
        if reduces == 0:
            tl.store(loss + rows, each, present)
        losses += each
        counts += counted.to(tl.int32)
        invalid |= (counted & ~is_class).to(tl.int32)

    count = tl.sum(counts.to(tl.int64)).to(tl.float32)
    if reduces != 0:
        tl.store(loss, tl.div_rn(tl.sum(losses), tl.where(averages != 0, count, 1.0)))
    tl.store(divisor, tl.maximum(count, 1.0))
    tl.store(all_valid, 1 - tl.max(invalid))


@triton.jit
def _gradient(
    x: tl.tensor, is_label: tl.tensor, row: tl.tuple, scale: tl.float32, cap: tl.float32, spec: tl.constexpr
) -> tl.tensor:
    top, log2_total, per_probability, per_class, per_label = row
    z, slope = _transform(x, scale, cap, spec)
    grad = tl.exp2((z - top) * _LOG2_E - log2_total) * per_probability - tl.where(is_label, per_label, per_class)
    return grad * slope


@triton.jit
def _verify(
    checksums: tl.tensor, alarm: tl.tensor, part: tl.tensor, lead: tl.tensor, counted: tl.tensor, tiles: tl.int64
) -> None:
    """Add a tile's part to its row's checksum. The last tile to do so sets `alarm` if that is not the forward's.

    A row's second number has the sum in its upper half, and counts the tiles in its lower half. A row with another
    lead has been moved, and is cut into other vectors, so it cannot be compared.
    """
    expected = tl.load(checksums, counted, other=-1)
    added = (part.to(tl.int64) << 32) + 1
    tally = tl.atomic_add(checksums + 1, added, counted, sem="relaxed") + added
    is_last = counted & (tally.to(tl.int32) == tiles)
    tl.store(checksums + 1, 0, is_last)  # for another backward through a retained graph
    differs = is_last & (expected.to(tl.int32) == lead) & (tally >> 32 != expected >> 32)
    tl.store(alarm + tl.zeros_like(lead), 1, differs)


@triton.jit
def differentiate_logits(
    logits: tl.tensor,
    target: tl.tensor,
    moments: tl.tensor,
    upstream: tl.tensor,
    grad: tl.tensor,
    checksums: tl.tensor,
    alarm: tl.tensor,
    layout: tl.tuple,
    grad_layout: tl.tuple,
    watched: tl.int64,
    upstream_stride: tl.int64,
    column_tiles: tl.int64,
    tokens: tl.int64,
    classes: tl.int64,
    first_class: tl.int64,
    ignores: tl.int64,
    ignore_index: tl.int64,
    scale: tl.float32,
    cap: tl.float32,
    label_share: tl.float32,
    class_share: tl.float32,
    z_loss: tl.float32,
    spec: tl.constexpr,
) -> None:
    """grad[t] = upstream[t] * (softmax(z) * (1 + 2 * z_loss * logsumexp(z)) - shares) * dz/dlogits.

    Every class has `class_share`, and the label `label_share` beside it. A program owns one tile, which it reads and
    writes once, and a row's first tile owns the edges too. An ignored row is not read, and gets zeros. A row of `grad`
    must start at the same place in a vector as its row of `logits`, and may be that row itself.

    If `watched`, it sets `alarm` unless the logits have the `checksums` that `summarize_logits` wrote.
    """
    tile = tl.program_id(0) % column_tiles.to(tl.int32)
    rows = (tl.program_id(0) // column_tiles.to(tl.int32)).to(tl.int64) * spec.tile_rows + tl.arange(0, spec.tile_rows)[
        :, None
    ]
    labels = tl.load(target + rows, rows < tokens, other=0)
    top = tl.load(moments + 2 * rows, rows < tokens, other=0.0)
    log_total = tl.load(moments + 2 * rows + 1, rows < tokens, other=0.0)
    weight = tl.load(upstream + rows * upstream_stride, rows < tokens, other=0.0)
    counted = (rows < tokens) & _is_counted(labels, ignores, ignore_index)
    weight = tl.where(counted, weight * scale, 0.0)
    per_probability = weight * (1 + 2 * z_loss * (top + log_total))
    per_label = weight * (label_share + class_share)
    row = (top, log_total * _LOG2_E, per_probability, weight * class_share, per_label)
    held = (labels >= first_class) & (labels - first_class < classes)
    label = tl.where(held, labels - first_class, -1).to(tl.int32)

    length = tl.where(rows < tokens, classes, 0).to(tl.int32)
    starts, grad_starts = row_starts(rows, layout, 1), row_starts(rows, grad_layout, 1)
    lead, body = _locate(grad, grad_starts, length, spec)
    # Tiles start on the cache line in which the body starts, so that no two warps write to one line.
    body_address = grad.to(tl.int64) + (grad_starts + lead) * spec.itemsize
    skipped = (body_address & (spec.line - 1)).to(tl.int32) // 16 * spec.vector
    origin = lead - skipped
    places = tile * spec.tile_columns + tl.arange(0, spec.tile_columns)[None, :]
    mask = (places >= skipped) & (places < (skipped + body))
    x = tl.load(_vectors(logits, starts + origin, places), mask & counted, other=0.0)
    result = _gradient(x, places == label - origin, row, scale, cap, spec)
    tl.store(_vectors(grad, grad_starts + origin, places), result, mask)

    part = tl.zeros_like(lead)
    if spec.verifies and watched != 0:
        vectors = tile * spec.tile_columns + tl.arange(0, spec.tile_columns // spec.vector)[None, :] * spec.vector
        part = tl.sum(checksum_terms(x, vectors - skipped, spec.vector, spec.ptx), 1, keep_dims=True)
    if tile == 0:
        edges = _edge_columns(lead, body, spec)
        inside = edges < length
        edge = tl.load(logits + starts + edges, inside & counted, other=0.0)
        edge_result = _gradient(edge, edges == label, row, scale, cap, spec)
        tl.store(grad + grad_starts + edges, edge_result, inside)
        part += _edge_checksum(edge, edges, length, labels, ignores)
    if spec.verifies and watched != 0:
        _verify(checksums + 2 * rows, alarm, part, lead, counted, column_tiles)
