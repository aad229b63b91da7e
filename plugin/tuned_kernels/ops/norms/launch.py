"""Launch the norm kernels."""

import torch
import triton
from torch import Tensor

from tuned_kernels.ops.norms.kernels.backward import norm_backward, norm_backward_sums
from tuned_kernels.ops.norms.kernels.forward import norm_forward, norm_forward_moments
from tuned_kernels.ops.norms.kernels.partial_sums import LINE, PartialsSpec, sum_partials
from tuned_kernels.ops.norms.kernels.pieces import NormSpec
from tuned_kernels.ops.norms.keys import Norm, NormBackwardKey, NormConfig, NormForwardKey
from tuned_kernels.runtime import torch_internals
from tuned_kernels.runtime.build import Launch, Variant
from tuned_kernels.runtime.device import Device
from tuned_kernels.runtime.layout import (
    VECTOR_BYTES,
    RowReader,
    aligned,
    dense_layout,
    dense_strides,
    itemsize,
    pointer,
    vector_for,
)

_SCRATCH, _RECORD, _FLAG = ("float32", VECTOR_BYTES), ("int32", VECTOR_BYTES), ("int32", 4)
# A tile of unaligned rows is one row, which below this width is too little work for a program.
_NARROWEST_WITH_EDGES = 1024


def full_vector(norm: Norm) -> int:
    return VECTOR_BYTES // min(map(itemsize, norm.row_dtypes))


def wants_edges(norm: Norm) -> bool:
    """Whether the rows start unaligned, and can be read as an aligned body and its edges."""
    return norm.width % full_vector(norm) != 0 and norm.width >= _NARROWEST_WITH_EDGES and norm.groups == 1


def keeps_record(norm: Norm) -> bool:
    """No patch has a fused add, and the checksum of unaligned rows would take registers from every call."""
    return norm.fusion != "add" and not wants_edges(norm)


def _spec(key: NormForwardKey | NormBackwardKey, config: NormConfig, device: Device) -> NormSpec:
    norm, backward = key.norm, isinstance(key, NormBackwardKey)
    weight_grad, bias_grad = (key.weight_grad, key.bias_grad) if isinstance(key, NormBackwardKey) else (False, False)
    segments = triton.cdiv(norm.width, config.chunk * config.chunks)
    edges = wants_edges(norm) and segments == 1 and config.tile_rows == 1
    return NormSpec(
        width=norm.width,
        groups=norm.groups,
        centered=norm.kind == "layer",
        divisor=1 if norm.kind == "l2" else norm.width,
        has_weight=norm.weight is not None,
        has_bias=norm.bias is not None,
        zero_centered=norm.zero_centered,
        adds=norm.fusion == "add",
        gate_before=norm.fusion == "gate_before",
        gate_after=norm.fusion == "gate_after",
        silu=norm.activation == "silu",
        weight_grad=weight_grad,
        bias_grad=bias_grad,
        residual_grad=norm.fusion == "add" and norm.other != norm.x,
        vector=full_vector(norm) if edges else vector_for(norm.width, *norm.row_dtypes),
        edges=edges,
        boundary=2 * full_vector(norm) if edges else 1,  # a 32-byte sector, so that no two warps write to one
        tile_rows=config.tile_rows,
        chunk=config.chunk,
        chunks=config.chunks,
        segments=segments,
        stages=config.stages,
        partial_stride=triton.cdiv(norm.groups * norm.width, LINE.value) * LINE.value,
        saves_registers=config.saves_registers and (device.nvidia or not backward),  # the backward's is written in PTX
        verifies=keeps_record(norm),
        checksum_run=min(vector_for(norm.width, dtype) for dtype in norm.row_dtypes),
        ptx=device.nvidia,
        pdl=device.has_pdl,
    )


def _registers(config: NormConfig, device: Device) -> int | None:
    threads = 32 * config.warps * config.programs_per_sm
    return min(device.registers // threads // 8 * 8, 255) if threads else None


def _parameter(dtype: str | None) -> tuple[str, int]:
    return dtype or "float32", VECTOR_BYTES


class _NormLauncher:
    """What both directions have. A `run` is written flat, since each Python frame in it shows in a step's time."""

    def __init__(self, spec: NormSpec, device: Device, launches: dict[str, Launch]) -> None:
        self._spec, self._launch, self._launch_wide = spec, launches["main"], launches.get("wide")
        self._empty = torch_internals.allocator(device.place)
        self._row_width = spec.groups * spec.width
        self._columns = spec.groups * spec.segments
        self._dense = dense_layout(self._row_width, spec.vector)

    def _reader(self, dtype: str | None) -> RowReader:
        return RowReader(self._row_width, dtype or "float32", self._spec.vector)


class NormForward(_NormLauncher):
    @staticmethod
    def variants(key: NormForwardKey, config: NormConfig, device: Device) -> dict[str, Variant]:
        norm = key.norm
        spec = _spec(key, config, device)
        x, other, y, total = (
            pointer(dtype or norm.x, spec.vector) for dtype in (norm.x, norm.other, norm.y, norm.total)
        )
        pointers = (x, other, _parameter(norm.weight), _parameter(norm.bias), y, total, _SCRATCH, _RECORD)
        variants = {"main": Variant(norm_forward, pointers, spec, config.warps, spec.pdl, _registers(config, device))}
        if spec.segments > 1:
            variants["wide"] = Variant(norm_forward_moments, pointers, spec, config.warps)
        return variants

    def __init__(self, key: NormForwardKey, config: NormConfig, device: Device, launches: dict[str, Launch]) -> None:
        super().__init__(_spec(key, config, device), device, launches)
        norm = key.norm
        self._read_x, self._read_other = self._reader(norm.x).read, self._reader(norm.other).read
        self._y_dtype = getattr(torch, norm.y)
        self._total_dtype = getattr(torch, norm.total or norm.x)

    def run(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, other: Tensor | None, eps: float, watched: int = 0
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        """The output, x + other after a fused add, the moments that LayerNorm saves, and a record of what is `watched`.

        `x` is not empty.
        """
        spec, empty, rows = self._spec, self._empty, x.numel() // self._row_width
        tiles, shape, x_layout = -(-rows // spec.tile_rows), tuple(x.shape), self._dense
        if x.is_contiguous() and (address := x.data_ptr()) and not address % VECTOR_BYTES:
            strides = x.stride()
        else:
            (x, x_layout), strides = self._read_x(x), dense_strides(shape)
        other, other_layout = (None, x_layout) if other is None else self._read_other(other)
        y = empty(shape, strides, self._y_dtype)
        total = empty(shape, strides, self._total_dtype) if spec.adds else None
        moments = empty((rows * spec.groups * 2,), (1,), torch.float32) if spec.centered or self._launch_wide else None
        record = empty((spec.partial_stride + rows * spec.groups,), (1,), torch.int32) if watched else None
        tensors = (x, other, aligned(weight), None if bias is None else aligned(bias), y, total, moments, record)
        if self._launch_wide:
            self._launch_wide(tiles, spec.groups, tensors, x_layout, other_layout, rows, eps, watched)
        self._launch(tiles, self._columns, tensors, x_layout, other_layout, rows, eps, watched)
        return y, total, moments if spec.centered else None, record


class NormBackward(_NormLauncher):
    @staticmethod
    def variants(key: NormBackwardKey, config: NormConfig, device: Device) -> dict[str, Variant]:
        norm = key.norm
        spec = _spec(key, config, device)
        dtypes = (norm.total, norm.total or norm.other, norm.y, norm.x, norm.other)
        x, other, grad_y, grad_x, grad_other = (pointer(dtype or norm.x, spec.vector) for dtype in dtypes)
        inputs = (x, other, _parameter(norm.weight), grad_y, ("float32", 4))
        pointers = (*inputs, grad_x, grad_other, _SCRATCH, _SCRATCH, _RECORD, _FLAG)
        variants = {"main": Variant(norm_backward, pointers, spec, config.warps, spec.pdl, _registers(config, device))}
        if spec.segments > 1:
            variants["wide"] = Variant(norm_backward_sums, pointers, spec, config.warps)
        if sums := _summed_dtypes(key):
            pointers_of_sums = (_SCRATCH, _parameter(sums[0]), _parameter(sums[-1]))
            variants["partials"] = Variant(sum_partials, pointers_of_sums, _partials_spec(spec, device), 8, spec.pdl)
        return variants

    def __init__(self, key: NormBackwardKey, config: NormConfig, device: Device, launches: dict[str, Launch]) -> None:
        super().__init__(_spec(key, config, device), device, launches)
        norm = key.norm
        self._read_x = self._reader(norm.total or norm.x).read
        self._read_other = self._reader(norm.total or norm.other).read
        self._read_grad_y = self._reader(norm.y).read
        self._x_dtype = getattr(torch, norm.x)
        shares_grad_x = self._spec.adds and not self._spec.residual_grad
        self._other_dtype = None if shares_grad_x else norm.other and getattr(torch, norm.other)
        self._sum_dtypes = [getattr(torch, dtype) for dtype in _summed_dtypes(key)]
        if self._sum_dtypes:
            self._sum_partials = launches["partials"]
            self._sum_programs = triton.cdiv(self._row_width, _partials_spec(self._spec, device).tile_columns)
        self._period = self._spec.boundary  # rows this far apart start alike
        programs = triton.cdiv(device.multiprocessors * config.programs_per_sm, self._columns)
        self._most_programs = max(programs // self._period, 1) * self._period

    def run(
        self,
        x: Tensor,
        weight: Tensor | None,
        other: Tensor | None,
        grad_y: Tensor,
        moments: Tensor | None,
        eps: float,
        watched: int = 0,
        record: Tensor | None = None,
        alarm: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        """The gradients of x, weight, bias and other. After a fused add, `x` is the sum and `other` its gradient.

        `alarm` is set if rows that are `watched` differ from the forward's `record` of them.
        """
        spec, empty, rows = self._spec, self._empty, grad_y.numel() // self._row_width
        if (shape := tuple(x.shape)) != grad_y.shape:
            raise RuntimeError(f"a norm's saved input came back with shape {shape}, not {tuple(grad_y.shape)}")
        programs = tiles = -(-rows // spec.tile_rows)
        if tiles > self._most_programs:  # take the fewest that need no more turns, so that the last turn is full
            programs = -(-tiles // (-(-tiles // self._most_programs) * self._period)) * self._period
        x_layout = grad_y_layout = self._dense
        address = x.data_ptr()
        if (
            x.is_contiguous()
            and grad_y.is_contiguous()
            and address
            and not (address | grad_y.data_ptr()) % VECTOR_BYTES
        ):
            strides = x.stride()
        else:
            (x, x_layout), (grad_y, grad_y_layout) = self._read_x(x), self._read_grad_y(grad_y)
            strides = dense_strides(shape)
        other, other_layout = (None, x_layout) if other is None else self._read_other(other)
        grad_x = empty(shape, strides, self._x_dtype)
        grad_other = empty(shape, strides, self._other_dtype) if self._other_dtype else None
        planes = spec.weight_grad + spec.bias_grad
        partials = empty((planes * programs * spec.partial_stride,), (1,), torch.float32) if planes else None
        wide_sums = empty((rows * spec.groups * 2,), (1,), torch.float32) if self._launch_wide else None
        tensors = (x, other, aligned(weight), grad_y, moments, grad_x, grad_other, partials, wide_sums, record, alarm)
        if self._launch_wide:
            self._launch_wide(tiles, spec.groups, tensors, x_layout, other_layout, grad_y_layout, rows, eps, watched)
        self._launch(programs, self._columns, tensors, x_layout, other_layout, grad_y_layout, rows, eps, watched)
        first = second = None
        if planes:
            first = second = empty(shape[-1:], (1,), self._sum_dtypes[0])
            if planes == 2:
                second = empty(shape[-1:], (1,), self._sum_dtypes[1])
            self._sum_partials(self._sum_programs, planes, (partials, first, second), programs)
        if spec.adds and grad_other is None:
            grad_other = grad_x
        return grad_x, first if spec.weight_grad else None, second if spec.bias_grad else None, grad_other


def _summed_dtypes(key: NormBackwardKey) -> list[str]:
    wanted = ((key.norm.weight, key.weight_grad), (key.norm.bias, key.bias_grad))
    return [dtype for dtype, needed in wanted if dtype and needed]


def _partials_spec(spec: NormSpec, device: Device) -> PartialsSpec:
    width = spec.groups * spec.width
    if device.interpreted:
        rows, columns = 2, min(triton.next_power_of_2(width), 2**16)
    else:  # about a program per multiprocessor, each reading whole 32-byte sectors, and all its rows at once
        columns = min(max(triton.next_power_of_2(width) // 128, 8), LINE.value)
        rows = 8192 // columns
    discards = spec.pdl and columns == LINE.value
    return PartialsSpec(width, spec.partial_stride, rows, columns, spec.pdl, discards)
