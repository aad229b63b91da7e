"""Whether this Python has a Triton that the kernels run on.

The package does not require one, since each GPU build of torch brings its own, which pip would overwrite with NVIDIA's.
"""

import functools
import re

_OLDEST_TRITON = (3, 6)
_ADVICE = (
    "the kernels need Triton {}.{} or later, which comes with torch's builds for GPUs; "
    "with a build for the CPU, run: pip install triton"
).format(*_OLDEST_TRITON)


@functools.cache
def triton_problem() -> str | None:
    """Return what is wrong with Triton and how to mend it, or None if nothing is."""
    try:
        import triton

        version = triton.__version__
    except Exception as error:  # a build for other hardware can raise anything
        return f"Triton cannot be imported ({error}); {_ADVICE}"
    is_too_old = tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_TRITON
    return f"Triton {version} is too old; {_ADVICE}" if is_too_old else None


def require_triton() -> None:
    if problem := triton_problem():
        raise ImportError(f"tuned-kernels: {problem}")
