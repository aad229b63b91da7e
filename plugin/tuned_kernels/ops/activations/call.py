"""A gated activation's bound call."""

from typing import Any

from torch import Tensor

from tuned_kernels.dispatch.site import Bound
from tuned_kernels.ops.activations import reference
from tuned_kernels.ops.activations.formula import Formula, check


def bind(formula: Formula, gate: Tensor, up: Tensor | None = None) -> Bound | str:
    check(formula, gate, up)
    return lambda gate, up=None: reference.gated(formula, gate, up)


def compute(formula: Formula, gate: Any, up: Any = None) -> Any:
    check(formula, gate, up)
    return reference.gated(formula, gate, up)
