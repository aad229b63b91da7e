"""Launch the rotary kernel."""

import math
from typing import Any

import torch
import triton
from torch import Tensor

from tuned_kernels.ops.rope import layouts
from tuned_kernels.ops.rope.kernels import RotarySpec, rotate
from tuned_kernels.ops.rope.keys import RotaryBackwardKey, RotaryConfig, RotaryForwardKey, Rotation
from tuned_kernels.ops.rope.layouts import CallLayout, DirectionLayout, LaunchArguments
from tuned_kernels.runtime import torch_internals
from tuned_kernels.runtime.build import Launch, Variant
from tuned_kernels.runtime.device import Device
from tuned_kernels.runtime.layout import VECTOR_BYTES, pointer, strided_layout

RotaryKey = RotaryForwardKey | RotaryBackwardKey


def pairs_in_unit(rotation: Rotation) -> int:
    """A vector from each half of a head, or as many neighbours as one vector holds."""
    vector, _ = layouts.vectors(rotation)
    if "interleaved" in (rotation.source, rotation.target):
        return max(vector // 2, 1)
    return math.gcd(vector, rotation.turned // 2)


def _spec(key: RotaryKey, config: RotaryConfig, device: Device) -> RotarySpec:
    """The backward is the transposed rotation, from the results' pairing to the inputs'."""
    rotation, backward = key.rotation, isinstance(key, RotaryBackwardKey)
    source, target = (rotation.target, rotation.source) if backward else (rotation.source, rotation.target)
    vector, table_vector = layouts.vectors(rotation)
    kept, pairs = rotation.width - rotation.turned, pairs_in_unit(rotation)
    return RotarySpec(
        turned=rotation.turned,
        turned_at=kept if rotation.at_end else 0,
        kept=kept,
        kept_at=0 if rotation.at_end else rotation.turned,
        source_interleaved=source == "interleaved",
        target_interleaved=target == "interleaved",
        angles_interleaved=rotation.angles == "interleaved",
        angles_shared=rotation.angles in ("half_width", "first_half"),
        negated=rotation.reverse != backward,
        transposed=backward,
        vector=vector,
        table_vector=table_vector,
        pairs=pairs,
        turning_units=rotation.turned // 2 // pairs,
        copying_units=triton.cdiv(kept, 2 * vector),
        tile=config.tile,
        pdl=device.has_pdl,
    )


def dtypes(key: RotaryKey) -> tuple[str, str, str, str]:
    """Those of the two tensors that a direction reads, and of the two that it writes."""
    inputs, results = (key.rotation.q, key.rotation.k), (key.rotation.q_out, key.rotation.k_out)
    return (*results, *inputs) if isinstance(key, RotaryBackwardKey) else (*inputs, *results)


def variants(key: RotaryKey, config: RotaryConfig, device: Device) -> dict[str, Variant]:
    spec = _spec(key, config, device)
    q, k, q_out, k_out = (pointer(dtype, spec.vector) for dtype in dtypes(key))
    table = pointer(key.rotation.table, spec.table_vector)
    return {"main": Variant(rotate, (q, k, table, table, q_out, k_out), spec, config.warps, spec.pdl)}


class RotaryLauncher:
    def __init__(self, key: RotaryKey, config: RotaryConfig, device: Device, launches: dict[str, Launch]) -> None:
        spec, (_, _, q_out, k_out) = _spec(key, config, device), dtypes(key)
        self._launch, self._backward = launches["main"], spec.transposed
        self._tile, self._units_in_row = spec.tile, spec.turning_units + spec.copying_units
        self._q_dtype, self._k_dtype = getattr(torch, q_out), getattr(torch, k_out)
        self._empty = torch_internals.allocator(device.place)

    def run(self, q: Any, k: Any, cos: Tensor, sin: Tensor, layout: CallLayout) -> tuple[Tensor | None, Tensor | None]:
        """The results or, from their gradients, those of the inputs. One of `q` and `k` may be None."""
        if self._backward:
            direction, arguments = (
                layout.backward,
                layouts.launch_arguments(layout.backward, layouts.geometry(q, k, cos, sin)),
            )
        else:
            direction, _, arguments = layout
        addresses = (0 if q is None else q.data_ptr()) | (0 if k is None else k.data_ptr())
        if arguments is None or (addresses | cos.data_ptr() | sin.data_ptr()) % VECTOR_BYTES:
            q, k, cos, sin, arguments = _make_readable(direction, q, k, cos, sin)
        scalars, common_rows, shares, q_form, k_form = arguments
        q_out = None if q_form is None else self._empty(*q_form, self._q_dtype)
        k_out = None if k_form is None else self._empty(*k_form, self._k_dtype)
        programs = -(-common_rows * self._units_in_row // self._tile) * shares
        self._launch(programs, 1, (q, k, cos, sin, q_out, k_out), *scalars)
        return q_out, k_out


def _make_readable(
    direction: DirectionLayout, q: Any, k: Any, cos: Tensor, sin: Tensor
) -> tuple[Any, Any, Tensor, Tensor, LaunchArguments]:
    """The operands, with a dense copy in place of each that the kernel cannot read, and their launch's arguments."""
    q, k = (x if x is None or _is_readable(x, direction.vector) else _copy(x) for x in (q, k))
    alike = (cos.shape, cos.stride()) == (sin.shape, sin.stride())
    if not (alike and _is_readable(cos, direction.table_vector) and _is_readable(sin, direction.table_vector)):
        # A new axis counts from the first, so tables of two ranks must have it before they meet.
        if direction.axis is not None:
            cos, sin, direction = (
                cos.unsqueeze(direction.axis),
                sin.unsqueeze(direction.axis),
                direction._replace(axis=None),
            )
        cos, sin = map(_copy, torch.broadcast_tensors(cos, sin))
    arguments = layouts.launch_arguments(direction, layouts.geometry(q, k, cos, sin))
    assert arguments is not None
    return q, k, cos, sin, arguments


def _is_readable(x: Tensor, vector: int) -> bool:
    starts_aligned = x.data_ptr() % min(VECTOR_BYTES, vector * x.element_size()) == 0
    return starts_aligned and x.stride(-1) == 1 and strided_layout(x.shape, x.stride(), vector) is not None


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)
