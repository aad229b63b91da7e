"""The backward of a patch, whose kernel verifies the saved tensors against the checksums that the forward left."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuned_kernels.dispatch import writes
from tuned_kernels.dispatch.site import BoundBackward
from tuned_kernels.runtime import modes
from tuned_kernels.state import current
from tuned_kernels.tuning.tuner import Slot

_numbers = itertools.count()
# An operator in a graph takes no objects, so it finds its backward by a number.
_BY_NUMBER: weakref.WeakValueDictionary[int, "VerifiedBackward"] = weakref.WeakValueDictionary()


class VerifiedBackward(BoundBackward):
    """Where PyTorch must compute the gradients, the kernel still runs, and only its verdict is kept.

    The kernel takes the tensors, of which the one at `upstream` is a gradient and the others are saved. Then come the
    `scalars`, any integers that say what is watched, the checksums, and the flag of the patch's alarm.
    """

    def __init__(
        self, op: str, slot: Slot, expected: Sequence[Any], patch: str, upstream: int, scalars: tuple[Any, ...]
    ) -> None:
        super().__init__(op, slot, expected)
        self._alarm, self._upstream, self._scalars = writes.alarm_of(patch, slot.device), upstream, scalars
        self._number = next(_numbers)
        _BY_NUMBER[self._number] = self

    def can_verify(self, forward: Slot) -> bool:
        """Whether a call that is made now will be verified. If not, backward must be given copies."""
        return (
            not (modes.saved_tensor_hooks(False) and modes.hook_may_change_tensors())
            and (forward.run or current().tuner.build(forward)) is not forward.reference
            and (self._slot.run or current().tuner.build(self._slot)) is not self._slot.reference
        )

    def run_verified(self, tensors: Sequence[Tensor | None], *watching: Any) -> Any:
        """`watching` has the integers and the checksums. Raises if a kernel has seen a write by now."""
        results = self.run(tensors, *self._scalars, *watching, self._alarm.flag)
        if not is_dynamo_compiling():
            self._alarm.check()
        return results

    def _in_torch(self, tensors: Sequence[Any], scalars: Sequence[Any]) -> Any:
        *watched, checksums, _ = scalars[len(self._scalars) :] or (None, None)
        if checksums is not None and is_dynamo_compiling():
            tensors = list(tensors)  # the compiler would drop an operator whose result nothing needs
            tensors[self._upstream] = tensors[self._upstream] * _verify(self._number, tensors, watched, checksums)
        elif checksums is not None:
            self.verify(tensors, watched, checksums)
        return super()._in_torch(tensors, scalars)

    def verify(self, tensors: Sequence[Any], watched: Sequence[int], checksums: Tensor) -> None:
        """The true gradient may be one that no kernel can read, such as a batch of them, so zeros take its place."""
        given, dtype = list(tensors), self._expected[self._upstream][0]
        with torch.no_grad(), modes.unseen_by_any_mode():
            given[self._upstream] = torch.zeros(given[self._upstream].shape, dtype=dtype, device=checksums.device)
            if self._mismatch(given):  # someone has given a saved tensor other `.data`
                self._alarm.flag.fill_(1)
            else:
                self._slot.runner(self._op, False)(*given, *self._scalars, *watched, checksums, self._alarm.flag)


@torch.library.custom_op("tuned_kernels::verify_saved_tensors", mutates_args=())
def _verify(number: int, tensors: list[Tensor | None], watched: list[int], checksums: Tensor) -> Tensor:
    """`VerifiedBackward.verify` for the graph of compiled autograd. It returns 1.

    The compiler would put an error of its own in place of ours, so the alarm waits for the optimizer's step.
    """
    _BY_NUMBER[number].verify(tensors, watched, checksums)
    return checksums.new_ones(())


@_verify.register_fake
def _(number: int, tensors: Any, watched: Any, checksums: Tensor) -> Tensor:
    return checksums.new_empty(())
