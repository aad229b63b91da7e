"""Hopper's programmatic dependent launch (PDL): a kernel is scheduled before the one ahead of it has ended."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def admit_next(pdl: tl.constexpr) -> None:
    """Let the next kernel be scheduled. It touches no memory until this one has ended."""
    if pdl:
        gdc_launch_dependents()


@triton.jit
def await_previous(pdl: tl.constexpr) -> None:
    """Wait until all that the previous kernel wrote is visible. Comes before any load or store."""
    if pdl:
        gdc_wait()
