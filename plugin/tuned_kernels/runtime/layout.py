"""How a kernel finds the rows of a tensor: the host's side of `rows`."""

import functools
import math

import torch

# The row stride, then for each outer level the reciprocal of its period in rows and the jump at each period's end.
Layout = tuple[int, int, int, int, int]
LAYOUT_FIELDS = 5

VECTOR_BYTES = 16


def itemsize(dtype: str) -> int:
    size: int = getattr(torch, dtype).itemsize
    return size


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def vector_for(width: int, *dtypes: str) -> int:
    """The most elements that one load can take of every dense row of this width."""
    return math.gcd(width, VECTOR_BYTES // min(map(itemsize, dtypes)))


def pointer(dtype: str, vector: int) -> tuple[str, int]:
    """The dtype and alignment of a tensor that is read `vector` elements at a time."""
    return dtype, min(VECTOR_BYTES, vector * itemsize(dtype))


def dense_layout(width: int, vector: int) -> Layout:
    return width // vector, 0, 0, 0, 0


@functools.lru_cache(maxsize=256)
def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@functools.lru_cache(maxsize=256)
def strided_layout(shape: tuple[int, ...], strides: tuple[int, ...], vector: int) -> Layout | None:
    """None if the rows have gaps in them, start off a vector, or lie more than three levels deep."""
    if strides[-1] != 1 and shape[-1] != 1:
        return None
    levels: list[tuple[int, int]] = []  # (size, stride), innermost first
    for size, stride in zip(shape[-2::-1], strides[-2::-1], strict=True):
        if size == 1:
            continue
        if stride % vector:
            return None
        if levels and stride // vector == levels[-1][0] * levels[-1][1]:
            levels[-1] = (levels[-1][0] * size, levels[-1][1])
        else:
            levels.append((size, stride // vector))
    if len(levels) > 3 or (len(levels) > 1 and math.prod(shape[:-1]) >= 2**31):  # past that a quotient is not exact
        return None
    layout = [levels[0][1] if levels else 0, 0, 0, 0, 0]
    period = 1
    for index in range(1, len(levels)):
        (size, stride), (_, outer_stride) = levels[index - 1 : index + 1]
        period *= size
        layout[2 * index - 1 : 2 * index + 1] = -(-(2**63) // period), outer_stride - size * stride
    return layout[0], layout[1], layout[2], layout[3], layout[4]


class RowReader:
    """Presents tensors of one width and dtype to a kernel: in place where it can, else as a dense copy."""

    def __init__(self, width: int, dtype: str, vector: int) -> None:
        self._vector = vector
        self._alignment = pointer(dtype, vector)[1]
        self._dense = dense_layout(width, vector)
        self._dense_only = width % vector != 0

    def read(self, tensor: torch.Tensor) -> tuple[torch.Tensor, Layout]:
        address = tensor.data_ptr()
        if address and address % self._alignment == 0:  # a tensor whose storage was freed has no address
            if tensor.is_contiguous():
                return tensor, self._dense
            in_place = not (self._dense_only or tensor.is_neg())  # as the imaginary part of a conjugate is
            if in_place and (layout := strided_layout(tensor.shape, tensor.stride(), self._vector)):
                return tensor, layout
        return tensor.clone(memory_format=torch.contiguous_format), self._dense


def aligned(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """A weight as a kernel needs it. One that lives in a flat buffer of parameters can start anywhere."""
    if tensor is None or (tensor.data_ptr() % VECTOR_BYTES == 0 and tensor.is_contiguous()):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
