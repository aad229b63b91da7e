"""The gated activations' pattern: a gate and its partner, as two tensors or as the halves of one."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuned_kernels.dispatch.fallback import leave_to_torch
from tuned_kernels.dispatch.site import Bound
from tuned_kernels.ops.activations import call, reference
from tuned_kernels.ops.activations.formula import ACTIVATIONS, OP, Formula
from tuned_kernels.patching.registry import Declined
from tuned_kernels.runtime import device
from tuned_kernels.state import current
from tuned_kernels_patches.recognition.pattern import Match, Normal, Operands, on_copies, with_columns_outermost
from tuned_kernels_patches.recognition.recording import SLICING, Recorder

# Powers of ten. The GELUs differ most around 1, and a clamp that is made of other operators shows in the largest.
_SCALES = (-2, 0, 0.5, 1, 2, 3, 5)


class _Candidate(NamedTuple):
    formula: Formula
    up_first: bool = False  # of two operands


class ActivationPattern:
    op = OP
    operators = SLICING | {"silu", "gelu", "relu", "sigmoid", "tanh", "erf", "pow"}
    fixed_dims: Sequence[int] = (1,)
    is_watched = False

    def draw(self, operands: Operands, normal: Normal, wide: bool) -> Operands:
        first = next(iter(operands.values()))
        if len(operands) > 2:
            raise Declined("it combines more than two tensors")
        if not 2 <= first.ndim <= 6:
            raise Declined(f"its input has {first.ndim} dimensions")
        if any((each.ndim, each.shape[-1:]) != (first.ndim, first.shape[-1:]) for each in operands.values()):
            raise Declined("its two projections differ in shape")
        scales = 10.0 ** torch.tensor(_SCALES if wide else [0], dtype=torch.float64)
        shape = (*[2] * (first.ndim - 2), len(_SCALES), first.shape[-1])
        return {name: normal(shape) * scales[:, None] for name in operands}

    def formulas(self, operands: Operands, recorder: Recorder) -> Iterator[_Candidate]:
        for activation in ACTIVATIONS:
            if len(operands) == 2:
                yield from (_Candidate(Formula(activation), up_first) for up_first in (False, True))
            elif next(iter(operands.values())).shape[-1] % 2 == 0:
                yield from (_Candidate(Formula(activation, "gate_first")), _Candidate(Formula(activation, "up_first")))

    def exact(self, formula: _Candidate, operands: Operands) -> Sequence[Tensor]:
        return [reference.gated(formula.formula, *_in_order(formula.up_first, *operands.values()))]

    transposed = staticmethod(with_columns_outermost)

    def bind(self, match: Match, operands: Mapping[str, Tensor | None]) -> Bound | str:
        formula, up_first = match.formula
        gated = call.bind(formula._replace(out_dtype=match.dtypes[0]), *_in_order(up_first, *operands.values()))
        if isinstance(gated, str):
            return gated

        safe = on_copies(
            (lambda up, gate: gated(gate, up)) if up_first else gated, match, operands, range(len(operands))
        )

        def bound(*tensors: Tensor) -> Any:
            if match.keeps_order and not all(map(_is_row_major, tensors)):
                return leave_to_torch(OP, "an input's axes are out of order in memory, and the output must be alike")
            return safe(*tensors)

        return bound

    def fewest_elements(self, place: torch.device) -> int:
        """The size of a layer's input below which it runs as it is.

        A gate is a few times as wide as that input, but reading the layer costs the host more than the bare op does.
        """
        return current().limit("activation elements", call.FEWEST_ELEMENTS, device.describe(place))


def _in_order(up_first: bool, first: Any, second: Any = None) -> tuple[Tensor, Tensor | None]:
    return (second, first) if up_first else (first, second)


def _is_row_major(x: Tensor) -> bool:
    if x.is_contiguous():
        return True
    strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
    return strides == sorted(strides, reverse=True)


ACTIVATION = ActivationPattern()
