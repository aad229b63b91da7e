"""Scratch problems on which candidates are checked and timed. They touch none of the job's tensors or random state."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.runtime.device import Device

INPUT_BYTES = 2**26  # more than an L2 cache holds, and two sets take turns, so every timed run starts cold
CHECKED_ELEMENTS = 2**22  # enough for each program to loop

Run = Callable[..., Any]  # a launcher's `run`, or the reference in its place


@dataclass(frozen=True)
class Trial:
    timed: Sequence[Sequence[Any]]  # sets of arguments; one timing runs them all
    checked: Callable[[], Sequence[Any]]  # gives the same small arguments each time, afresh if a run writes to them
    scale: float = 1.0  # the size of a result's entry whose terms have cancelled

    def run(self, run: Run) -> None:
        for arguments in self.timed:
            run(*arguments)

    def gives(self, expected: Any, run: Run) -> bool:
        """Whether each floating-point result is within a rounding of the expected one. A None is not compared."""
        for result, wanted in _pairs(run(*self.checked()), expected):
            tolerance = max(2 * torch.finfo(result.dtype).eps, 1e-3)
            floor = tolerance * max(wanted.float().abs().mean().item(), self.scale)
            if not torch.allclose(result.float().reshape(wanted.shape), wanted.float(), rtol=tolerance, atol=floor):
                return False
        return True


def _pairs(result: Any, wanted: Any) -> Iterator[tuple[Tensor, Tensor]]:
    if wanted is None:
        return
    if isinstance(result, tuple | list):
        for pair in zip(result, wanted, strict=True):
            yield from _pairs(*pair)
    elif isinstance(result, Tensor) and result.is_floating_point():
        yield result, wanted


class Random:
    """Seeded tensors on a device."""

    def __init__(self, device: Device) -> None:
        self._options: dict[str, Any] = {
            "generator": torch.Generator(device.place).manual_seed(0),
            "device": device.place,
        }

    def normal(self, dtype: str | None, *shape: int) -> Any:
        """None if there is no dtype, as for an operand that a key lacks."""
        return torch.randn(shape, dtype=getattr(torch, dtype), **self._options) if dtype else None

    def skewed_ids(self, dtype: str, count: int, table_rows: int) -> Tensor:
        """As in text, a few ids take many tokens, and many ids take one."""
        uniform = torch.rand(count, dtype=torch.float32, **self._options)
        return (uniform**4 * (table_rows - 1)).to(getattr(torch, dtype))
