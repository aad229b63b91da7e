"""Rotary's pattern: queries, perhaps keys, and then two tables of angles."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tuned_kernels.dispatch.site import Bound
from tuned_kernels.ops.rope import call, reference
from tuned_kernels.ops.rope.formula import OP, Formula, turned_columns
from tuned_kernels.ops.rope.keys import Angles, Pairing
from tuned_kernels.patching.registry import Declined
from tuned_kernels_patches.recognition.pattern import Match, Normal, Operands, argument, on_copies
from tuned_kernels_patches.recognition.recording import SLICING, Recorder

_PAIRINGS: Sequence[tuple[Pairing, Pairing]] = (
    ("halves", "halves"),
    ("interleaved", "interleaved"),
    ("interleaved", "halves"),
)
_ANGLES: Sequence[Angles] = ("halves", "interleaved", "first_half", "half_width")


class _Candidate(NamedTuple):
    formula: Formula
    sin_first: bool


class RotaryPattern:
    op = OP
    operators = SLICING | {"cat", "concat", "stack", "repeat_interleave", "transpose"}
    fixed_dims: Sequence[int] = (1,)
    is_watched = False

    def draw(self, operands: Operands, normal: Normal, wide: bool) -> Operands:
        """The tables are unrelated random numbers: real ones repeat their halves, which would hide how they are read.

        All leading sizes are alike, so that the tables broadcast whichever axis the code gives them.
        """
        if len(operands) not in (3, 4) or argument(len(operands) - 1) not in operands:
            raise Declined("it is called with arguments that none of our formulas has")
        if not all(1 <= each.ndim <= 5 for each in operands.values()):
            raise Declined("an argument has no dimension, or more than five")
        return {name: normal((*[3] * (each.ndim - 1), each.shape[-1])) for name, each in operands.items()}

    def formulas(self, operands: Operands, recorder: Recorder) -> Iterator[_Candidate]:
        *inputs, _, table = operands.values()
        widths, either = [each.shape[-1] for each in inputs], (False, True)
        for sin_first, reverse, at_end, angles, (source, target), axis in itertools.product(
            either, either, either, _ANGLES, _PAIRINGS, (None, *range(1, table.ndim))
        ):
            formula = Formula(source, target, angles, reverse, at_end, axis)
            turned = turned_columns(formula, table)
            if turned % 2 == 0 and turned + at_end <= min(widths):
                yield _Candidate(formula, sin_first)

    def exact(self, formula: _Candidate, operands: Operands) -> Sequence[Tensor]:
        results = reference.rotate(formula.formula, *_in_order(formula.sin_first, *operands.values()))
        return [each for each in results if each is not None]

    def transposed(self, operands: Operands) -> Operands:
        """As attention hands them over: heads and tokens are swapped in the inputs, and the tables are contiguous."""
        inputs = {name: operands[name] for name in list(operands)[:-2]}
        axes = {name: (-3, -2) if each.ndim > 2 else (0, -1) for name, each in inputs.items()}
        swapped = {name: each.transpose(*axes[name]).contiguous() for name, each in inputs.items()}
        return {**operands, **{name: each.transpose(*axes[name]) for name, each in swapped.items()}}

    def bind(self, match: Match, operands: Mapping[str, Tensor | None]) -> Bound | str:
        formula, sin_first = match.formula
        formula = formula._replace(q_dtype=match.dtypes[0], k_dtype=match.dtypes[-1], contiguous=not match.keeps_order)
        rotate = call.bind(formula, *_in_order(sin_first, *operands.values()), in_attention=True)
        if isinstance(rotate, str):
            return rotate

        def bound(*tensors: Tensor) -> Any:
            results = rotate(*_in_order(sin_first, *tensors))
            return results[0] if results and len(tensors) == 3 else results

        tables = len(operands) - 2, len(operands) - 1
        return on_copies(rotate if len(operands) == 4 and not sin_first else bound, match, operands, tables)


def _in_order(sin_first: bool, *tensors: Any) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """q, k, cos and sin."""
    cos, sin = (tensors[-1], tensors[-2]) if sin_first else tensors[-2:]
    return tensors[0], tensors[1] if len(tensors) == 4 else None, cos, sin


ROTARY = RotaryPattern()
