"""Rotary's bound call."""

import functools
from typing import Any

from torch import Tensor

from tuned_kernels.dispatch.site import Bound
from tuned_kernels.ops.rope import reference
from tuned_kernels.ops.rope.formula import Formula, check


def bind(formula: Formula, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor) -> Bound | str:
    check(formula, q, k, cos, sin)
    return functools.partial(reference.rotate, formula)


def compute(formula: Formula, q: Any, k: Any, cos: Any, sin: Any) -> Any:
    check(formula, q, k, cos, sin)
    return reference.rotate(formula, q, k, cos, sin)
