"""The one path from a call to a kernel: a guard yields a bound call, which allocates and launches.

The host bounds a step of small calls, and inside a step its caches are cold, so each Python frame on this path shows in
the step's time. Measure a change to it inside a step, where Python costs several times what it does in a loop.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from tuned_kernels.dispatch import dtensor, fallback
from tuned_kernels.dispatch.fallback import leave_to_torch
from tuned_kernels.dispatch.guard import Guard, guard_for
from tuned_kernels.dispatch.in_place import EditSafe
from tuned_kernels.runtime.modes import (
    any_mode,
    dispatch_modes,
    function_modes,
    intercepted,
    interception,
    saved_tensor_hooks,
)
from tuned_kernels.runtime.torch_internals import arrived, is_in_flight
from tuned_kernels.state import current
from tuned_kernels.tuning.tuner import Slot

# Takes the operands. It returns the result or, having counted the reason, None if the caller must compute it.
Bound = Callable[..., Any]

_MOST_BOUND = 256  # kinds of call that a site keeps, against a constant that changes at every call


class CallSite:
    """One function or patched `forward`, with a bound call for each kind of call that it has met.

    `bind(constants, *operands)` decides all that it can for calls that differ from this one only in their token count,
    and returns a bound call or a fallback reason. It raises TypeError or ValueError if the call is not valid. Its
    operands are plain dense tensors or None, or with `takes_dtensors` DTensors too. `guard_for` explains `fixed_dims`.
    """

    def __init__(
        self, op: str, bind: Callable[..., Bound | str], fixed_dims: Sequence[int] = (1,), takes_dtensors: bool = False
    ) -> None:
        self._op, self._bind, self._fixed_dims, self._takes_dtensors = op, bind, fixed_dims, takes_dtensors
        # By grad mode and by constants: a guard, its bound call, and that call's wrapper if it allows in-place edits.
        self._bound: tuple[dict[Hashable, list[tuple[Guard, Bound, EditSafe | None]]], ...] = ({}, {})

    def call(self, constants: Hashable, *operands: Any) -> Any:
        """The result; or None, counted with its reason, if the caller must compute it or reject the call.

        `constants` holds all else that the result depends on. It must also settle the number of operands.
        """
        if is_dynamo_compiling():
            return leave_to_torch(self._op, fallback.COMPILED)
        # This is `any_mode()`, written out to save its frame.
        if (function_modes() or dispatch_modes() or intercepted or forward_ad._current_level >= 0) and (
            reason := interception()
        ):
            return leave_to_torch(self._op, reason)
        try:
            known = self._bound[is_grad_enabled()][constants]
        except (KeyError, TypeError):
            known = []
        for guard, bound, safe in known:
            if guard(*operands):
                if safe and (safe.edits.copying or saved_tensor_hooks(False)):
                    return safe(*operands)
                return bound(*operands)
        return self._call_new(constants, operands)

    def forget(self) -> None:
        self._bound = ({}, {})

    def is_full(self) -> bool:
        """Whether a new kind of call would be bound for that one call, and not kept."""
        return sum(map(len, list(self._bound[is_grad_enabled()].values()))) >= _MOST_BOUND

    def _call_new(self, constants: Hashable, operands: Sequence[Any]) -> Any:
        if any(map(is_in_flight, operands)):
            return self.call(constants, *map(arrived, operands))
        if is_grad_enabled():
            current().journal.by_layer.note_training()
        also = dtensor.types() if self._takes_dtensors else ()
        if reason := fallback.tensor_reason(*operands, also=also) or interception():
            return leave_to_torch(self._op, reason)
        try:
            hash(constants)
            decided = self._bind(constants, *operands)
        except (TypeError, ValueError) as error:  # not kept, since an invalid 4.0 equals a valid 4
            return leave_to_torch(self._op, str(error))
        bound = functools.partial(fallback.decline, self._op, decided) if isinstance(decided, str) else decided
        if self.is_full():
            return bound(*operands)  # and none is dropped, as a checkpoint's recomputation must find its forward's
        current().on_change.add(self.forget)
        calls: tuple[Bound, EditSafe | None] = (bound.bound, bound) if isinstance(bound, EditSafe) else (bound, None)
        self._bound[is_grad_enabled()].setdefault(constants, []).append((guard_for(operands, self._fixed_dims), *calls))
        return bound(*operands)


class BoundBackward:
    """A backward's slot behind a guard, since a hook may hand back any tensor for one that was saved.

    `expected` has what the kernel was compiled for: each tensor's dtype and, if that is fixed, its last dimension.
    """

    def __init__(self, op: str, slot: Slot, expected: Sequence[tuple[torch.dtype | None, int | None]]) -> None:
        self._op, self._slot, self._expected = op, slot, expected
        self._guard: Guard = lambda *_: False

    def run(self, tensors: Sequence[Tensor | None], *scalars: Any) -> Any:
        """What the slot's kernel returns for these arguments, from its reference where the kernel cannot take them."""
        if is_dynamo_compiling() or is_grad_enabled() or any_mode() or not self._guard(*tensors):
            if not is_dynamo_compiling():
                tensors = list(map(arrived, tensors))
            if reason := fallback.backward_reason(*tensors) or self._mismatch(tensors):
                leave_to_torch(self._op, reason)
                return self._in_torch(tensors, scalars)
            self._guard = guard_for(tensors, [int(width is not None) for _, width in self._expected])
        return self._slot.runner(self._op, False)(*tensors, *scalars)

    def _in_torch(self, tensors: Sequence[Any], scalars: Sequence[Any]) -> Any:
        return self._slot.reference(*tensors, *scalars)

    def _mismatch(self, tensors: Sequence[Tensor | None]) -> str | None:
        for tensor, (dtype, width) in zip(tensors, self._expected, strict=True):
            if tensor is not None and (
                (tensor.dtype, tensor.device) != (dtype, self._slot.device.place)
                or (width is not None and tensor.shape[-1:] != (width,))
            ):
                return fallback.CHANGED
        return None
