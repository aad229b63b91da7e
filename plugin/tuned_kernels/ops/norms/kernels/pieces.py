"""What the norm kernels share: their spec, and a row held in registers as a tuple of pieces.

A Triton block is a power of two wide, so a row is cut into equal chunks: 5120 is five of 1024, where one block
of 8192 would waste three eighths of the registers. Rows that start off a 16-byte boundary would lose their
vector loads, so they get an aligned body and one more piece, which holds the few elements on either side of it.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from tuned_kernels.runtime.rows import row_starts


@dataclass(frozen=True)
class NormSpec:
    """All that a norm kernel knows at compile time."""

    width: int  # elements that are normalised together
    groups: int  # such runs side by side in a row
    centered: bool  # subtract the mean
    divisor: int  # of the sum of squares: the width, or 1 for L2Norm
    has_weight: bool
    has_bias: bool
    zero_centered: bool
    adds: bool  # `other` is a residual
    gate_before: bool  # `other` is a gate on the input
    gate_after: bool  # `other` is a gate on the output
    silu: bool  # the gate's activation, else sigmoid
    weight_grad: bool
    bias_grad: bool
    residual_grad: bool  # the residual's gradient needs a tensor of its own, in another dtype
    vector: int  # elements that one aligned load takes
    edges: bool  # rows are dense and start unaligned
    boundary: int  # such a row's body starts at a multiple of this many elements
    tile_rows: int
    chunk: int
    chunks: int  # that one program holds of a row
    segments: int  # programs that share a row too wide for one
    stages: int
    partial_stride: int  # between the programs' shares of the weight gradient
    saves_registers: bool  # spend instructions to save registers
    verifies: bool  # it can keep a `record`
    checksum_run: int  # elements in a term of a checksum, which no config changes
    ptx: bool  # it may have inline PTX
    pdl: bool


@triton.jit
def cut_row(segment: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """This program's pieces as (columns, mask) pairs, and the column from which they count."""
    first = 0
    end = spec.width
    if spec.edges:
        # A tile is one row, and a grid that loops is a multiple of `boundary`, so all rows of a program start alike.
        first = -(tl.program_id(0) % spec.boundary * spec.width) & (spec.boundary - 1)
        end = spec.width // spec.vector * spec.vector - spec.boundary  # `load_vector` reads up to a vector further
    elif spec.segments > 1:
        first = segment * (spec.chunks * spec.chunk)
        end = spec.width - first
    pieces = ()
    for index in tl.static_range(tl.constexpr(spec.chunks)):
        columns = index * spec.chunk + tl.arange(0, spec.chunk)[None, :]
        pieces += ((columns, columns < end),)
    if spec.edges:
        # The head has `first` columns, and the tail the rest: under a boundary and a vector in all, so they fit.
        slots = tl.arange(0, 2 * spec.boundary)[None, :]
        pieces += ((tl.where(slots < first, slots, end + slots) - first, end + slots < spec.width),)
    return pieces, first


@triton.jit
def program_pieces(spec: tl.constexpr) -> tl.tuple:
    """The pieces that the grid's second axis selects, and their first column in the whole row of groups."""
    pieces, first = cut_row(tl.program_id(1) % spec.segments, spec)
    if spec.groups > 1:
        first += tl.program_id(1) // spec.segments * spec.width
    return pieces, first


@triton.jit
def dense(tensor: tl.tensor, rows: tl.tensor, first: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Pointers to column `first` of `rows` in a contiguous tensor."""
    offsets = rows * (spec.groups * spec.width) + first
    if spec.edges:
        offsets = offsets // spec.vector * spec.vector  # changes nothing, and proves the alignment
    return tensor + offsets


@triton.jit
def strided(tensor: tl.tensor, layout: tl.tuple, rows: tl.tensor, first: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Pointers to column `first` of `rows` in an input."""
    if spec.edges:
        return dense(tensor, rows, first, spec)
    else:
        return tensor + (row_starts(rows, layout, spec.vector) + first)


@triton.jit
def load_rows(starts: tl.tensor, live: tl.tensor, pieces: tl.tuple) -> tl.tuple:
    """The pieces of the rows at `starts` as they are stored, with zeros outside the tensor."""
    return [tl.load(starts + piece[0], live & piece[1], 0.0) for piece in pieces]


@triton.jit
def widen(stored: tl.tuple) -> tl.tuple:
    return [piece.to(tl.float32) for piece in stored]


@triton.jit
def store_piece(starts: tl.tensor, live: tl.tensor, piece: tl.tuple, values: tl.tensor) -> None:
    tl.store(starts + piece[0], values, live & piece[1])


@triton.jit
def load_vector(
    vector: tl.tensor,
    first: tl.tensor,
    pieces: tl.tuple,
    present: tl.constexpr,
    absent: tl.constexpr,
    spec: tl.constexpr,
) -> tl.tuple:
    """The pieces of a weight or a bias; all `absent` if there is none.

    It is loaded for each row of the tile. In another shape it would be dealt to the threads in another way, and
    the compiler would shuffle every tile through shared memory to match.
    """
    starts = vector + 0 * tl.arange(0, spec.tile_rows)[:, None]
    if present:
        return [_load_piece(starts, first, piece, spec) for piece in pieces]
    else:
        return [tl.full(piece[0].shape, absent, tl.float32) for piece in pieces]


@triton.jit
def _load_piece(starts: tl.tensor, first: tl.tensor, piece: tl.tuple, spec: tl.constexpr) -> tl.tensor:
    """Where a row's body is aligned its weight is not, so a thread takes its share from two aligned loads."""
    columns, inside = piece
    if spec.edges and columns.shape[1] == spec.chunk:
        below = starts + first // spec.vector * spec.vector + columns
        low, high = tl.load(below, inside, 0.0), tl.load(below + spec.vector, inside, 0.0)
        return _shifted(low, high, first & (spec.vector - 1), spec.vector)
    else:
        return tl.load(starts + first + columns, inside, 0.0)


@triton.jit
def _shifted(low: tl.tensor, high: tl.tensor, shift: tl.tensor, run: tl.constexpr) -> tl.tensor:
    """Each `run` elements of `low`, less the first `shift` and filled up from `high`. No element leaves its thread."""
    if run == 1:
        return tl.where(shift == 0, low, high)
    else:
        low_even, low_odd = tl.split(tl.reshape(low, (1, low.shape[1] // 2, 2)))
        high_even, high_odd = tl.split(tl.reshape(high, (1, low.shape[1] // 2, 2)))
        even = _shifted(low_even, high_even, (shift + 1) >> 1, run // 2)
        odd = _shifted(low_odd, high_odd, shift >> 1, run // 2)
        return tl.reshape(tl.where((shift & 1) == 0, tl.join(even, odd), tl.join(odd, even)), low.shape)


@triton.jit
def scale_from(weight: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """What a piece of the normalised row is multiplied by."""
    return weight.to(tl.float32) + 1.0 if spec.zero_centered else weight.to(tl.float32)


@triton.jit
def _add_chunks(terms: tl.tuple, spec: tl.constexpr) -> tl.tensor:
    """Chunks have one shape, so each thread adds its own before any thread talks to another."""
    total = terms[0]
    for index in tl.static_range(1, len(terms) - spec.edges):
        total += terms[index]
    return total


@triton.jit
def _with_edges(body_sum: tl.tensor, terms: tl.tuple) -> tl.tensor:
    """A scalar. A tensor would spread the body's layout to the edges, and every thread would hold all of them."""
    return tl.sum(tl.sum(body_sum, 1) + tl.sum(terms[len(terms) - 1], 1), 0)


@triton.jit
def row_sum(terms: tl.tuple, spec: tl.constexpr) -> tl.tensor:
    total = tl.sum(_add_chunks(terms, spec), 1, keep_dims=True)
    if spec.edges:
        total = _with_edges(total, terms)
    return total


@triton.jit
def add_pairs(left: tl.tensor, right: tl.tensor, next_left: tl.tensor, next_right: tl.tensor) -> tl.tuple:
    return left + next_left, right + next_right


@triton.jit
def row_sums(left: tl.tuple, right: tl.tuple, spec: tl.constexpr) -> tl.tuple:
    """Two row sums for the barriers of one."""
    left_sum, right_sum = tl.reduce((_add_chunks(left, spec), _add_chunks(right, spec)), 1, add_pairs, keep_dims=True)
    if spec.edges:
        left_sum, right_sum = _with_edges(left_sum, left), _with_edges(right_sum, right)
    return left_sum, right_sum


@triton.jit
def mean_of(total: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """One step of refinement: Triton's `/` can be two ulps off, which shows in a row whose mean dwarfs its spread."""
    mean = total * (1.0 / spec.width)
    return mean + (total - mean * spec.width) * (1.0 / spec.width)


@triton.jit
def pairs_at(pairs: tl.tensor, rows: tl.tensor, group: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Pointers into a table that holds two floats for each group of each row."""
    return pairs + (rows * spec.groups + group) * 2


@triton.jit
def load_pairs(pairs: tl.tensor, live: tl.tensor) -> tl.tuple:
    return tl.load(pairs, live, 0.0), tl.load(pairs + 1, live, 0.0)


@triton.jit
def store_pairs(pairs: tl.tensor, live: tl.tensor, first: tl.tensor, second: tl.tensor) -> None:
    tl.store(pairs, first, live)
    tl.store(pairs + 1, second, live)


@triton.jit
def inverse_norm(squares: tl.tensor, eps: tl.float32, spec: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(squares * (1.0 / spec.divisor) + eps)


@triton.jit
def _sigmoid(gate: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-gate))


@triton.jit
def activate(gate: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    return gate * _sigmoid(gate) if spec.silu else _sigmoid(gate)


@triton.jit
def activation_slope(gate: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    opening = _sigmoid(gate)
    if spec.silu:
        return opening * (1.0 + gate * (1.0 - opening))
    else:
        return opening * (1.0 - opening)
