"""A gated activation's bound call: its keys, its route, and its autograd node."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.dispatch import dtensor, fallback
from tuned_kernels.dispatch.fallback import leave_to_torch
from tuned_kernels.dispatch.site import Bound, BoundBackward, CallSite
from tuned_kernels.ops.activations import reference
from tuned_kernels.ops.activations.formula import OP, Formula, check, check_broadcast, describe
from tuned_kernels.ops.activations.keys import Gating, GatingBackwardKey, GatingForwardKey
from tuned_kernels.runtime import device, torch_internals
from tuned_kernels.state import current
from tuned_kernels.tuning.tuner import Slot

_WIDEST = 2**26
# Below this many elements, a launch from Python costs the host more than the kernel saves the GPU. Beside an H100 the
# cost is 25 µs over that of PyTorch's two operators, forward plus backward, and the saving 4 µs for a million elements.
FEWEST_ELEMENTS = 7 * 2**20


def bind(formula: Formula, gate: Tensor, up: Tensor | None = None, *, routed: bool = True) -> Bound | str:
    """The bound call takes these two operands.

    If it is `routed`, it leaves a small call on two tensors to its caller, whose stock code is then the faster. A
    packed input always pays, since its stock backward also joins the two gradients.
    """
    check(formula, gate, up)
    operands = [gate] if up is None else [gate, up]
    if reason := fallback.support_reason(gate.device, formula.out_dtype, *(each.dtype for each in operands)):
        return reason
    if any(isinstance(each, dtensor.types()) for each in operands):
        if _runs_on_shards(gate, up):
            _meet_keys_of_shards(formula, gate, up)
        return functools.partial(_on_shards, formula)
    if reason := width_reason(gate):
        return reason

    gating, state, where = describe(formula, gate, up), current(), device.describe(gate.device)
    forward, backward = _slots(gating, where, operands)
    kernels = (forward, BoundBackward(OP, backward, _expected(gating))) if backward else None
    fewest = max(state.limit("activation elements", FEWEST_ELEMENTS, where) if routed and up is not None else 0, 1)
    calls, small = state.journal.calls, (OP, fallback.SMALL)

    def call(gate: Tensor, up: Tensor | None = None) -> Any:
        if (elements := gate.numel()) < fewest:
            calls[small if elements else (OP, fallback.EMPTY)] += 1
            return None
        if up is not None and up.shape != gate.shape:
            return leave_to_torch(OP, "gate and up differ in shape")
        return _apply(kernels, gate, up) if kernels else forward.runner(OP)(gate, up, None, None)

    return call


def width_reason(gate: Tensor) -> str | None:
    return None if gate.ndim and 1 <= gate.shape[-1] <= _WIDEST else f"kernels take 1 to {_WIDEST} columns"


# The op rounds once at any size, and in PyTorch that takes more launches than the kernel's one.
_SITE = CallSite(OP, functools.partial(bind, routed=False), takes_dtensors=True)


def compute(formula: Formula, gate: Any, up: Any = None) -> Any:
    """The result, from PyTorch where the kernel does not take the call. Raises if the call is not valid."""
    if (y := _SITE.call(formula, gate, up)) is not None:
        return y
    check(formula, gate, up)
    if up is not None and not (gate.is_nested or up.is_nested):
        check_broadcast(gate.shape, up.shape)
    return reference.gated(formula, gate, up)


def _on_shards(formula: Formula, gate: Any, up: Any = None) -> Any:
    """Ranks must not differ in whether they communicate, so a shard is never handed back to the caller."""
    if not _runs_on_shards(gate, up):
        return leave_to_torch(OP, fallback.DTENSOR)
    if up is None:
        first, second = gate.chunk(2, -1)
        gate, up = (first, second) if formula.packing == "gate_first" else (second, first)
    return dtensor.on_shards(functools.partial(compute, formula._replace(packing="separate")), (gate, up))


def _runs_on_shards(gate: Any, up: Any) -> bool:
    if up is None:
        return dtensor.runs_locally((gate,))
    # Each element is on its own, so the last dimension may be sharded too, as it is after a column-parallel layer.
    return (
        all(isinstance(each, dtensor.types()) for each in (gate, up))
        and (gate.device_mesh, gate.placements, gate.shape) == (up.device_mesh, up.placements, up.shape)
        and all(each.is_replicate() or each.is_shard() for each in gate.placements)
    )


def _meet_keys_of_shards(formula: Formula, gate: Any, up: Any) -> None:
    """A patch may bind a call in the warm-up, and first make it after the freeze."""
    with torch.no_grad():  # under which this runs no operator
        shard = gate.to_local()
    if not width_reason(shard):
        gating = dataclasses.replace(describe(formula, shard, up), packing="separate")
        _slots(gating, device.describe(shard.device), [gate] if up is None else [gate, up])


def _slots(gating: Gating, where: device.Device, operands: list[Tensor]) -> tuple[Slot, Slot | None]:
    """Meet the forward's key, and the backward's if autograd follows the call."""
    tuner, follows = current().tuner, torch.is_grad_enabled() and any(each.requires_grad for each in operands)
    forward = tuner.slot(GatingForwardKey(gating), where)
    return forward, tuner.slot(GatingBackwardKey(gating), where) if follows else None


def _expected(gating: Gating) -> list[tuple[torch.dtype | None, int | None]]:
    """The backward's tensors: gate, up, no bias, no weights, and the upstream gradient."""
    inputs = [(getattr(torch, dtype), gating.input_width) for dtype in (gating.gate, gating.up)]
    return [*inputs, (None, None), (None, None), (getattr(torch, gating.y), gating.width)]


class TunedGatedActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: tuple[Slot, BoundBackward], gate: Tensor, up: Tensor | None) -> Any:
        forward, ctx.bound = kernels
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(gate, up)
        return forward.runner(OP)(gate, up, None, None)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor | None) -> Any:
        if grad_y is None:
            return None, None, None
        grad_gate, grad_up, _ = ctx.bound.run((*ctx.saved_tensors, None, None, grad_y))
        return None, grad_gate, grad_up


_apply = torch_internals.bare_apply(TunedGatedActivation)
