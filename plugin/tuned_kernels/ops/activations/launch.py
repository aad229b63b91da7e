"""Launch the kernels of the gated activations."""

import dataclasses
import math

import torch
import triton
from torch import Tensor

from tuned_kernels.ops.activations.kernels import GatingSpec, gating_backward, gating_forward
from tuned_kernels.ops.activations.keys import Gating, GatingBackwardKey, GatingConfig, GatingForwardKey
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
)

_FLAT_LAYOUT = dense_layout(1, 1)


def _full_vector(gating: Gating) -> int:
    """The most elements in one access. All dtypes take as many, so that no thread must hand values to another."""
    return VECTOR_BYTES // max(map(itemsize, (gating.gate, gating.up, gating.y)))


def _vector(gating: Gating) -> int:
    """The elements in one access to a row."""
    return math.gcd(gating.width, _full_vector(gating))


def vectors_for_one(gating: Gating) -> int:
    """How many short vectors a thread takes in place of a full one, to keep its bytes in flight up."""
    return min(_full_vector(gating) // _vector(gating), 4)


def _spec(gating: Gating, config: GatingConfig, device: Device) -> GatingSpec:
    vector = _vector(gating)
    return GatingSpec(
        activation=gating.activation,
        width=gating.width,
        input_width=gating.input_width,
        gate_at=gating.width if gating.packing == "up_first" else 0,
        up_at=gating.width if gating.packing == "gate_first" else 0,
        has_bias=gating.bias is not None,
        has_weights=gating.weights is not None,
        vector=vector,
        tile=config.tile,
        chunk=min(triton.next_power_of_2(gating.width), config.tile * vector),
        flat=False,
        pdl=device.has_pdl,
    )


def _specs(gating: Gating, config: GatingConfig, device: Device) -> dict[str, GatingSpec]:
    """Where rows allow only short vectors and no element's row or column matters, dense operands get a flat launch."""
    main, full = _spec(gating, config, device), _full_vector(gating)
    if main.vector == full or gating.packed or main.has_bias or main.has_weights:
        return {"main": main}
    tile = max(config.tile // vectors_for_one(gating), 1)
    flat = dataclasses.replace(main, width=full, input_width=full, vector=full, chunk=full, tile=tile, flat=True)
    return {"main": main, "flat": flat}


def _is_flat(*tensors: Tensor) -> bool:
    return all(each.is_contiguous() and each.data_ptr() % VECTOR_BYTES == 0 for each in tensors)


def _pointers(gating: Gating, vector: int) -> tuple[tuple[str, int], ...]:
    """Those of gate, up, bias, weights and y."""
    gate, up, y = (pointer(dtype, vector) for dtype in (gating.gate, gating.up, gating.y))
    return gate, up, (gating.bias or "float32", VECTOR_BYTES), pointer(gating.weights or "float32", 1), y


class _GatingLauncher:
    """What both directions have."""

    def __init__(
        self,
        key: GatingForwardKey | GatingBackwardKey,
        config: GatingConfig,
        device: Device,
        launches: dict[str, Launch],
    ) -> None:
        gating, specs = key.gating, _specs(key.gating, config, device)
        spec, flat = specs["main"], specs.get("flat")
        self._launch_flat, self._in_flat_tile = launches.get("flat"), flat.tile * flat.vector if flat else 0
        self._launch, self._width = launches["main"], gating.width
        self._input_width, self._in_tile = gating.input_width, spec.tile * spec.vector
        self._tile_rows = self._in_tile // spec.chunk
        self._read_gate = RowReader(gating.input_width, gating.gate, spec.vector).read
        self._read_up = RowReader(gating.input_width, gating.up, spec.vector).read
        self._read_grad_y = RowReader(gating.width, gating.y, spec.vector).read
        self._y_dtype, self._empty = getattr(torch, gating.y), torch_internals.allocator(device.place)


class GatingForward(_GatingLauncher):
    @staticmethod
    def variants(key: GatingForwardKey, config: GatingConfig, device: Device) -> dict[str, Variant]:
        return {
            name: Variant(gating_forward, _pointers(key.gating, spec.vector), spec, config.warps, spec.pdl)
            for name, spec in _specs(key.gating, config, device).items()
        }

    def run(self, gate: Tensor, up: Tensor | None, bias: Tensor | None, weights: Tensor | None) -> Tensor:
        """`gate` is not empty. With no `up` it packs both. `weights` has its shape, but one column."""
        rows, shape = gate.numel() // self._input_width, (*gate.shape[:-1], self._width)
        gate, gate_layout = self._read_gate(gate)
        up, up_layout = (gate, gate_layout) if up is None else self._read_up(up)
        y = self._empty(shape, dense_strides(shape), self._y_dtype)
        tensors = (gate, up, None if bias is None else aligned(bias), None if weights is None else weights.contiguous())
        count = rows * self._width
        if self._launch_flat and _is_flat(gate, up):
            self._launch_flat(-(-count // self._in_flat_tile), 1, (*tensors, y), _FLAT_LAYOUT, _FLAT_LAYOUT, count)
        else:
            self._launch(-(-count // self._in_tile), 1, (*tensors, y), gate_layout, up_layout, rows)
        return y


class GatingBackward(_GatingLauncher):
    @staticmethod
    def variants(key: GatingBackwardKey, config: GatingConfig, device: Device) -> dict[str, Variant]:
        def variant(spec: GatingSpec) -> Variant:
            gate, up, bias, weights, y = _pointers(key.gating, spec.vector)
            pointers = (gate, up, bias, weights, y, gate, up, weights)
            return Variant(gating_backward, pointers, spec, config.warps, spec.pdl)

        return {name: variant(spec) for name, spec in _specs(key.gating, config, device).items()}

    def run(
        self, gate: Tensor, up: Tensor | None, bias: Tensor | None, weights: Tensor | None, grad_y: Tensor
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The gradients of gate, up and weights. That of a packed input is one tensor, and comes first."""
        rows, shape, packed = gate.numel() // self._input_width, tuple(gate.shape), up is None
        gate, gate_layout = self._read_gate(gate)
        up, up_layout = (gate, gate_layout) if up is None else self._read_up(up)
        grad_y, grad_y_layout = self._read_grad_y(grad_y)
        grad_gate = self._empty(shape, dense_strides(shape), gate.dtype)
        grad_up = grad_gate if packed else self._empty(shape, grad_gate.stride(), up.dtype)
        if weights is None:
            grad_weights, programs = None, -(-rows * self._width // self._in_tile)
        else:
            weights = weights.contiguous()
            grad_weights, programs = torch.empty_like(weights), -(-rows // self._tile_rows)
        tensors = (gate, up, None if bias is None else aligned(bias), weights, grad_y, grad_gate, grad_up, grad_weights)
        if self._launch_flat and _is_flat(gate, up, grad_y):
            count = rows * self._width
            self._launch_flat(-(-count // self._in_flat_tile), 1, tensors, *[_FLAT_LAYOUT] * 3, count)
        else:
            self._launch(programs, 1, tensors, gate_layout, up_layout, grad_y_layout, rows)
        return grad_gate, None if packed else grad_up, grad_weights
