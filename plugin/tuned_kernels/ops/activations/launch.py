"""Launch the kernels of the gated activations."""

import math

import torch
import triton
from torch import Tensor

from tuned_kernels.ops.activations.kernels import GatingSpec, gating_backward, gating_forward
from tuned_kernels.ops.activations.keys import Gating, GatingBackwardKey, GatingConfig, GatingForwardKey
from tuned_kernels.runtime import torch_internals
from tuned_kernels.runtime.build import Launch, Variant
from tuned_kernels.runtime.device import Device
from tuned_kernels.runtime.layout import VECTOR_BYTES, RowReader, aligned, dense_strides, itemsize, pointer


def vector_of(gating: Gating) -> int:
    """The elements in one access. All dtypes take as many, so that no thread must hand values to another."""
    return math.gcd(gating.width, VECTOR_BYTES // max(map(itemsize, (gating.gate, gating.up, gating.y))))


def _spec(gating: Gating, config: GatingConfig, device: Device) -> GatingSpec:
    vector = vector_of(gating)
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
        pdl=device.has_pdl,
    )


def _pointers(gating: Gating) -> tuple[tuple[str, int], ...]:
    """Those of gate, up, bias, weights and y."""
    gate, up, y = (pointer(dtype, vector_of(gating)) for dtype in (gating.gate, gating.up, gating.y))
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
        gating, spec = key.gating, _spec(key.gating, config, device)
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
        spec = _spec(key.gating, config, device)
        return {"main": Variant(gating_forward, _pointers(key.gating), spec, config.warps, spec.pdl)}

    def run(self, gate: Tensor, up: Tensor | None, bias: Tensor | None, weights: Tensor | None) -> Tensor:
        """`gate` is not empty. With no `up` it packs both. `weights` has its shape, but one column."""
        rows, shape = gate.numel() // self._input_width, (*gate.shape[:-1], self._width)
        gate, gate_layout = self._read_gate(gate)
        up, up_layout = (gate, gate_layout) if up is None else self._read_up(up)
        y = self._empty(shape, dense_strides(shape), self._y_dtype)
        tensors = (gate, up, None if bias is None else aligned(bias), None if weights is None else weights.contiguous())
        self._launch(-(-rows * self._width // self._in_tile), 1, (*tensors, y), gate_layout, up_layout, rows)
        return y


class GatingBackward(_GatingLauncher):
    @staticmethod
    def variants(key: GatingBackwardKey, config: GatingConfig, device: Device) -> dict[str, Variant]:
        spec = _spec(key.gating, config, device)
        gate, up, bias, weights, y = _pointers(key.gating)
        pointers = (gate, up, bias, weights, y, gate, up, weights)
        return {"main": Variant(gating_backward, pointers, spec, config.warps, spec.pdl)}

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
        self._launch(programs, 1, tensors, gate_layout, up_layout, grad_y_layout, rows)
        return grad_gate, None if packed else grad_up, grad_weights
