"""Hopper's dependent launch: a kernel is scheduled before the one ahead of it in the stream has ended."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def admit_next(chained: tl.constexpr) -> None:
    """Let the next kernel be scheduled. It touches no memory until this one has ended."""
    if chained:
        gdc_launch_dependents()


@triton.jit
def await_previous(chained: tl.constexpr) -> None:
    """Wait until all that the previous kernel wrote is visible. Comes before any load or store."""
    if chained:
        gdc_wait()
