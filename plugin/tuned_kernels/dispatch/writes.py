"""Notice a write to a tensor that autograd's version counter misses.

Collectives, fused optimizers, other libraries' kernels and edits through `.data` all write without counting. So the
warm-up also compares a sum of the tensor's values, before and after. Nothing here waits for the device.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.runtime import torch_internals


class Checksum:
    """It keeps the tensor's memory only until nobody else has any use of it, and so nobody can write to it."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._shape = weakref.ref(tensor), tensor.shape
        self._alias: Tensor | None = tensor.detach()
        self._before = self._after = _sum(self._alias)

    def release_if_unused(self) -> None:
        if self._alias is not None and torch_internals.is_only_owner(self._alias):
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
