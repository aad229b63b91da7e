"""Adam's kernels. They take the operations of PyTorch's fused kernel in its order, so as to give its bits.

`table` has a row of int64 for each of these, with a column for each parameter: the addresses of the parameter, its
gradient, its two averages and its count of steps; its elements; and its first tile.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from tuned_kernels.runtime.rows import at

_STEP, _ELEMENTS, _FIRST_TILE = tl.constexpr(4), tl.constexpr(5), tl.constexpr(6)
_LISTED = tl.constexpr(1024)  # tiles at a time


@dataclass(frozen=True)
class AdamSpec:
    dtype: tl.dtype
    vector: int  # elements in 16 bytes
    tile: int


@triton.jit
def adam_advance(
    table: tl.tensor,
    powers: tl.tensor,
    exponents: tl.tensor,
    owners: tl.tensor,
    count: tl.int64,
    beta1: tl.float32,
    beta2: tl.float32,
    spec: tl.constexpr,
) -> None:
    """A program counts one parameter's step, and writes its number into `owners` for each of its tiles.

    powers[parameter] = (beta1, beta2) and exponents[parameter] = step, for PyTorch to raise the one to the other.
    Triton's own `pow` has other last bits.
    """
    parameter = tl.program_id(0)
    fields = table + parameter
    counter = at(tl.load(fields + _STEP * count), tl.float32)
    step = tl.load(counter) + 1
    tl.debug_barrier()  # every warp must have read the count before one writes it
    tl.store(counter, step)
    tl.store(exponents + parameter, step)
    tl.store(powers + 2 * parameter, beta1)
    tl.store(powers + 2 * parameter + 1, beta2)
    own, tiles = owners + tl.load(fields + _FIRST_TILE * count), tl.cdiv(tl.load(fields + _ELEMENTS * count), spec.tile)
    for first in range(0, tiles, _LISTED):
        listed = first + tl.arange(0, _LISTED)
        tl.store(own + listed, parameter, listed < tiles)


@triton.jit
def _update(
    addresses: tl.tuple, places: tl.tensor, mask: tl.tensor, factors: tl.tuple, vector: tl.constexpr, spec: tl.constexpr
) -> None:
    step_size, root_correction, beta1, beta2, eps, shrinkage = factors
    params, grads = at(addresses[0], spec.dtype, vector) + places, at(addresses[1], spec.dtype, vector) + places
    means, squares = at(addresses[2], spec.dtype, vector) + places, at(addresses[3], spec.dtype, vector) + places
    param, grad = tl.load(params, mask).to(tl.float32), tl.load(grads, mask).to(tl.float32)
    mean, square = tl.load(means, mask).to(tl.float32), tl.load(squares, mask).to(tl.float32)
    if shrinkage != 0:
        param = tl.fma(-shrinkage, param, param)
    mean = tl.fma(beta1, mean, tl.fma(-beta1, grad, grad))
    square = tl.fma(beta2, square, tl.fma(-beta2, grad * grad, grad * grad))
    tl.store(means, mean, mask)
    tl.store(squares, square, mask)
    tl.store(params, param - tl.div_rn(step_size * mean, tl.div_rn(tl.sqrt_rn(square), root_correction) + eps), mask)


@triton.jit
def adam_update(
    table: tl.tensor,
    powers: tl.tensor,
    owners: tl.tensor,
    count: tl.int64,
    lr: tl.float32,
    beta1: tl.float32,
    beta2: tl.float32,
    eps: tl.float32,
    decay: tl.float32,
    spec: tl.constexpr,
) -> None:
    """A program updates one tile of one parameter and its averages.

    A whole tile of aligned tensors is moved in vectors, and any other one element at a time.
    """
    parameter = tl.load(owners + tl.program_id(0))
    fields = table + parameter
    first = (tl.program_id(0) - tl.load(fields + _FIRST_TILE * count)) * spec.tile
    left = tl.load(fields + _ELEMENTS * count) - first
    addresses = [tl.load(fields + field * count) + first * (16 // spec.vector) for field in (0, 1, 2, 3)]
    step_size = tl.div_rn(lr, 1 - tl.load(powers + 2 * parameter))
    root_correction = tl.sqrt_rn(1 - tl.load(powers + 2 * parameter + 1))
    factors = (step_size, root_correction, beta1, beta2, eps, lr * decay)
    if (left >= spec.tile) & ((addresses[0] | addresses[1] | addresses[2] | addresses[3]) % 16 == 0):
        _update(addresses, tl.arange(0, spec.tile), None, factors, spec.vector, spec)
    else:
        part: tl.constexpr = spec.tile // spec.vector
        for start in range(0, tl.minimum(left, spec.tile).to(tl.int32), part):
            places = start + tl.arange(0, part)
            _update(addresses, places, places < left, factors, 1, spec)
