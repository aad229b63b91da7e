"""What the host works out once for each set of shapes and strides: the results' strides, and the kernel's layouts."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tuned_kernels.dispatch import fallback
from tuned_kernels.ops.rope.formula import Formula, check_broadcast, with_axis
from tuned_kernels.ops.rope.keys import Rotation
from tuned_kernels.runtime.layout import LAYOUT_FIELDS, VECTOR_BYTES, Layout, itemsize, strided_layout

Sizes = tuple[int, ...]
# The shape and then the strides of q, of k, of cos and of sin. An absent input has None for both.
Geometry = tuple[Any, ...]
_NO_ROWS = ((0,) * LAYOUT_FIELDS,) * 3


class DirectionLayout(NamedTuple):
    """All that one direction's layouts depend on, beside the geometry of its operands."""

    vector: int
    table_vector: int
    axis: int | None
    q_strides: Sizes  # of the result
    k_strides: Sizes  # empty if there is no k


class LaunchArguments(NamedTuple):
    """What a launch needs beside its operands: the kernel's scalars, the grid's factors and the results' forms."""

    scalars: tuple[Any, ...]  # its arguments after the pointers
    common_rows: int  # the greatest common divisor of the inputs' rows
    shares: int  # all rows, over that
    q_out: tuple[Sizes, Sizes] | None  # the result's shape and strides
    k_out: tuple[Sizes, Sizes] | None


class CallLayout(NamedTuple):
    """All that the host works out for one geometry of a call's operands."""

    forward: DirectionLayout
    backward: DirectionLayout  # a gradient is laid out like its input, so that the views before it need no copy
    arguments: LaunchArguments | None  # the forward's


def geometry(q: Tensor | None, k: Tensor | None, cos: Tensor, sin: Tensor) -> Geometry:
    if q is not None and k is not None:
        return q.shape, q.stride(), k.shape, k.stride(), cos.shape, cos.stride(), sin.shape, sin.stride()
    inputs = (None, None) if q is None else (q.shape, q.stride()), (None, None) if k is None else (k.shape, k.stride())
    return *inputs[0], *inputs[1], cos.shape, cos.stride(), sin.shape, sin.stride()


def vectors(rotation: Rotation) -> tuple[int, int]:
    """The elements in one access to a head, and to a row of angles. All of a head's dtypes take as many."""
    widest = max(map(itemsize, (rotation.q, rotation.k, rotation.q_out, rotation.k_out)))
    vector = math.gcd(rotation.width, rotation.turned, VECTOR_BYTES // widest)
    return vector, math.gcd(vector, rotation.table_width)


def of_call(formula: Formula, rotation: Rotation, operands: Geometry) -> CallLayout | str:
    """The layout of a checked call, or a fallback reason."""
    q_shape, q_strides, k_shape, k_strides, cos_shape, _, sin_shape, _ = operands
    shapes = {"q": q_shape} if k_shape is None else {"q": q_shape, "k": k_shape}
    for name, shape in shapes.items():
        try:
            check_broadcast(formula.axis, name, shape, cos_shape, sin_shape)
        except ValueError:
            return "cos and sin do not broadcast against an input"
        if not all(fits(with_axis(table, formula.axis, 1), shape) for table in (cos_shape, sin_shape)):
            return "cos and sin broadcast an input to a larger shape"
        if 0 in shape:
            return fallback.EMPTY
    if sum(math.prod(shape[:-1]) for shape in shapes.values()) >= 2**31:
        return "the kernel takes fewer than 2**31 heads in all"

    def direction(contiguous: bool) -> DirectionLayout:
        q_out = _dense_strides(q_shape, q_strides, contiguous)
        k_out = () if k_shape is None else _dense_strides(k_shape, k_strides, contiguous)
        return DirectionLayout(*vectors(rotation), formula.axis, q_out, k_out)

    forward = direction(formula.contiguous)
    return CallLayout(forward, direction(False), launch_arguments(forward, operands))


@functools.lru_cache(maxsize=1024)
def launch_arguments(direction: DirectionLayout, operands: Geometry) -> LaunchArguments | None:
    """None if the kernel cannot read an operand where it lies, or if cos and sin are not laid out alike."""
    q_shape, q_strides, k_shape, k_strides, *tables = operands
    q = _NO_ROWS if q_shape is None else _layouts(direction, q_shape, q_strides, direction.q_strides, tables)
    k = _NO_ROWS if k_shape is None else _layouts(direction, k_shape, k_strides, direction.k_strides, tables)
    if q is None or k is None:
        return None
    q_rows, k_rows = (0 if shape is None else math.prod(shape[:-1]) for shape in (q_shape, k_shape))
    common = math.gcd(q_rows, k_rows)
    scalars = (*q, *k, q_rows, k_rows, q_rows // common, k_rows // common)
    q_out = None if q_shape is None else (tuple(q_shape), direction.q_strides)
    k_out = None if k_shape is None else (tuple(k_shape), direction.k_strides)
    return LaunchArguments(scalars, common, (q_rows + k_rows) // common, q_out, k_out)


def fits(table: Sizes, shape: Sizes) -> bool:
    """Whether a table broadcasts to this shape, in all but the last dimension."""
    return len(table) <= len(shape) and all(
        size in (1, own) for size, own in zip(table[-2::-1], shape[-2::-1], strict=False)
    )


def _memory_order(strides: Sizes) -> list[int]:
    """The axes before the last, from the outermost in memory to the innermost."""
    return sorted(range(len(strides) - 1), key=lambda axis: -strides[axis])


def _dense_strides(shape: Sizes, strides: Sizes, contiguous: bool) -> Sizes:
    """Those of a new tensor whose heads are contiguous, and whose other axes lie in the order of `strides`."""
    dense, step = [1] * len(shape), shape[-1]
    for axis in reversed(range(len(shape) - 1) if contiguous or 0 in strides else _memory_order(strides)):
        dense[axis], step = step, step * shape[axis]
    same = not contiguous and all(size == 1 or new == old for size, new, old in zip(shape, dense, strides, strict=True))
    return strides if same else tuple(dense)


def _table_strides(axis: int | None, table: Sizes, strides: Sizes, shape: Sizes) -> Sizes:
    """The strides of a table once it is expanded to an input's shape."""
    table, strides = with_axis(table, axis, 1), with_axis(strides, axis, 0)
    if not fits(table, shape):
        raise ValueError(f"cos and sin must come back from a saved-tensor hook in their own shape, got {table}")
    leading = [0 if size == 1 else stride for size, stride in zip(table[:-1], strides[:-1], strict=True)]
    return *[0] * (len(shape) - len(table)), *leading, strides[-1]


def _layouts(
    direction: DirectionLayout, shape: Sizes, strides: Sizes, out_strides: Sizes, tables: Sequence[Sizes]
) -> tuple[Layout, ...] | None:
    """Those of an input, its result and its angles, with the rows of all three in one order."""
    cos_shape, cos_strides, sin_shape, sin_strides = tables
    table_strides = _table_strides(direction.axis, cos_shape, cos_strides, shape)
    if table_strides != _table_strides(direction.axis, sin_shape, sin_strides, shape):
        return None
    order = _memory_order(strides)
    # Rows that share their angles, as a token's heads do, come together. The angles then stay in the nearest cache.
    if shared := [axis for axis in order if shape[axis] > 1 and not table_strides[axis]]:
        order.remove(shared[-1])
        order.append(shared[-1])

    def layout(steps: Sizes, vector: int) -> Any:
        axes = (*order, -1)
        return strided_layout(tuple(shape[axis] for axis in axes), tuple(steps[axis] for axis in axes), vector)

    found = (
        layout(strides, direction.vector),
        layout(out_strides, direction.vector),
        layout(table_strides, direction.table_vector),
    )
    return None if None in found else found
