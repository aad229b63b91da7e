"""The checksum by which a backward kernel tells whether a tile still holds what the forward read."""

import triton
import triton.language as tl


@triton.jit
def _pairs(halves: tl.tensor, ptx: tl.constexpr) -> tl.tensor:
    """Two neighbours as one int32. They share a register already, which the compiler sees only in the PTX."""
    low, high = tl.split(tl.reshape(halves, (halves.shape[0], halves.shape[1] // 2, 2)))
    if ptx:
        words = tl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", [low, high], tl.int32, True, 1)
    else:
        words = low.to(tl.int32) | (high.to(tl.int32) << 16)
    return words


@triton.jit
def checksum_terms(tile: tl.tensor, places: tl.tensor, run: tl.constexpr, ptx: tl.constexpr) -> tl.tensor:
    """An int32 for each `run` elements of a row of the tile, from their bits and their place. Zeros give 0.

    The terms add up exactly and in any order, so two kernels with other tiles agree, on NaNs too. A term is not linear
    in the bits, or doubling 2**n elements would leave the sum as it was.
    """
    rows: tl.constexpr = tile.shape[0]
    runs: tl.constexpr = tile.shape[1] // run
    if tile.dtype.primitive_bitwidth == 32:
        words = tile.to(tl.int32, bitcast=True)
    elif run == 1:
        words = tile.to(tl.uint16, bitcast=True).to(tl.int32)
    else:
        words = _pairs(tile.to(tl.uint16, bitcast=True), ptx)
    words += words >> 16  # a product would lose a change of the sign or the exponent
    if words.shape[1] > runs:
        factors = tl.arange(0, words.shape[1] // runs)[None, None, :] * 0x1E3779B6 + 0x05EBCA6B
        words = tl.sum(tl.reshape(words, (rows, runs, words.shape[1] // runs)) * factors, 2)
    return words * (words + places)
