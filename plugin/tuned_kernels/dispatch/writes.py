"""Notice a write to a tensor that autograd's version counter misses.

Collectives, fused optimizers, other libraries' kernels and edits through `.data` all write without counting. So the
warm-up compares a sum of the tensor's values, before and after. For a write that first comes later, a forward kernel
leaves checksums of what it reads. The backward kernel reads the same, and sets an alarm if they differ: see
`verified`. Nothing here waits for the device.
"""

import ctypes
import weakref
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.runtime import torch_internals
from tuned_kernels.runtime.device import Device
from tuned_kernels.runtime.modes import unseen_by_dispatch_modes
from tuned_kernels.state import current


class Checksum:
    """It keeps the tensor's memory only until nobody else has any use of it, and so nobody can write to it."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._shape = weakref.ref(tensor), tensor.shape
        self._alias: Tensor | None = tensor.detach()
        with unseen_by_dispatch_modes():
            self._before = self._after = _sum(self._alias)

    def release_if_unused(self) -> None:
        if self._alias is not None and torch_internals.is_only_owner(self._alias):
            with unseen_by_dispatch_modes():
                self._after, self._alias = self._sum_now(self._current()), None

    def differs(self) -> Tensor:
        """A flag on the tensor's device."""
        after = self._after if self._alias is None and self._tensor() is None else self._sum_now(self._current())
        self._alias = None
        return ~torch.isclose(self._before, after, rtol=0, atol=0, equal_nan=True)

    def _current(self) -> Any:
        """While the tensor lives it is read itself, since its `.data` may have been replaced."""
        tensor = self._tensor()
        return self._alias if tensor is None else tensor.detach()

    def _sum_now(self, tensor: Tensor) -> Tensor:
        is_whole = (tensor.shape, tensor.device) == (
            self._shape,
            self._before.device,
        ) and tensor.untyped_storage().size()
        return _sum(tensor) if is_whole else torch.full_like(self._before, torch.inf)


def _sum(tensor: Tensor) -> Tensor:
    return tensor.sum(dtype=torch.float32)


class Alarm:
    """A flag in the host's memory, which a kernel can set. The host sees it once the device has got that far."""

    def __init__(self, patch: str, device: Device) -> None:
        with unseen_by_dispatch_modes():
            self.flag = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=device.place.type == "cuda")
        self._patch, self._word = patch, ctypes.c_int32.from_address(self.flag.data_ptr())

    def check(self) -> None:
        if self._word.value:
            self._word.value = 0
            raise RuntimeError(
                "a tensor that backward needs was changed by a write that autograd does not count, as through .data, "
                f"NumPy, a collective or a kernel, so the latest gradients are wrong. {advice([self._patch])}"
            )


def alarm_of(patch: str, device: Device) -> Alarm:
    edits = current().edits[patch]
    alarm: Alarm = edits.alarm or Alarm(patch, device)
    edits.alarm = alarm
    return alarm


def check_alarms(*_: Any) -> None:
    """It is an optimizer's hook too, so a job that has waited for the device since backward stops before its step."""
    for edits in list(current().edits.values()):
        if edits.alarm:
            edits.alarm.check()


def advice(patches: list[str]) -> str:
    return (
        "tuned-kernels: a swapped layer saves its input and weight for backward, and allows an edit of them only if it "
        f"saw one before the freeze. If this job runs without the plugin, set exclude to {','.join(patches)}"
    )
