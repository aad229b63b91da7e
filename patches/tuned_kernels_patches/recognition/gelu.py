"""The pattern of a GELU that is spelt out in many operators. PyTorch's fused operator takes it, so it has no kernel."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.dispatch import dtensor, fallback
from tuned_kernels.dispatch.site import Bound
from tuned_kernels.patching.registry import Declined
from tuned_kernels.state import current
from tuned_kernels_patches.recognition.pattern import Match, Normal, Operands, argument, with_columns_outermost
from tuned_kernels_patches.recognition.recording import SHAPING, Recorder

_X = argument(0)
_SCALES = (-2, 0, 0.25, 0.5, 1, 3, 5)  # powers of ten: the two forms differ most around 2
_WIDTH = 256
_gelu = torch._C._nn.gelu  # a script may replace `F.gelu`, which the stock code never calls


class GeluPattern:
    """A formula is a value of `approximate`. Code that never looks at a shape needs one probe for all shapes."""

    op = "gelu"
    operators = frozenset({"tanh", "erf", "pow", "square"})
    fixed_dims: Sequence[int] = (0,)
    is_watched = False

    def draw(self, operands: Operands, normal: Normal, wide: bool) -> Operands:
        if list(operands) != [_X]:
            raise Declined("it reads another tensor than its input")
        scales = 10.0 ** torch.tensor(_SCALES if wide else [0], dtype=torch.float64)
        return {_X: normal((len(_SCALES), _WIDTH)) * scales[:, None]}

    def formulas(self, operands: Operands, recorder: Recorder) -> Sequence[str]:
        if not SHAPING.isdisjoint(recorder.used):
            raise Declined("it reads or changes its input's shape")
        return "tanh", "none"

    def exact(self, formula: str, operands: Operands) -> Sequence[Tensor]:
        return [_gelu(operands[_X], approximate=formula)]

    transposed = staticmethod(with_columns_outermost)

    def bind(self, match: Match, operands: Mapping[str, Any]) -> Bound | str:
        x, approximate, (dtype,) = operands[_X], match.formula, match.dtypes
        if isinstance(x, dtensor.types()):  # another operator may communicate otherwise, or give other placements
            return fallback.DTENSOR
        if torch.promote_types(x.dtype, dtype) is not dtype or not match.keeps_order:
            return "its result is narrower than its input, or lies otherwise in memory"
        # On a GPU autocast runs `pow` in fp32, so the result is wider, and the cast is the copy that backward needs.
        copies = dtype is not x.dtype or (torch.is_grad_enabled() and x.requires_grad and _X not in match.saved)
        calls, fused = current().journal.calls, (self.op, fallback.FUSED)

        def bound(x: Tensor) -> Tensor:
            calls[fused] += 1
            return _gelu(x.to(dtype, copy=True) if copies else x, approximate=approximate)

        return bound


GELU = GeluPattern()
