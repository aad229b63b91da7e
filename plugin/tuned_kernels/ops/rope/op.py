"""Rotary position embeddings. They are computed in fp32 and rounded once, and no input is written to."""

from torch import Tensor

from tuned_kernels.dispatch import checks
from tuned_kernels.ops.rope.call import compute
from tuned_kernels.ops.rope.formula import Formula

_HALVES = Formula()
_INTERLEAVED = Formula("interleaved", "interleaved", "interleaved")


def rotary(
    q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, *, interleaved: bool = False
) -> tuple[Tensor, Tensor | None]:
    """x * cos + turned(x) * sin for x = q and x = k, over the first `cos.shape[-1]` columns. The rest pass through.

    `turned` makes (-b, a) of each pair (a, b). A pair is a column of each half, or with `interleaved` two neighbours.
    `cos` and `sin` broadcast against `q` and `k`. Each result has its input's dtype, and its order of axes in memory.
    """
    checks.flag("interleaved", interleaved)
    q_out, k_out = compute(_INTERLEAVED if interleaved else _HALVES, q, k, cos, sin)
    return q_out, k_out
