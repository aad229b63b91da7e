"""What the engine needs to know of an op family."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from tuned_kernels.dispatch import in_place
from tuned_kernels.dispatch.site import Bound
from tuned_kernels_patches.recognition.recording import Recorder

Function = Callable[..., Any]
# A call's tensors: first its arguments, as "<0>", "<1>" and so on, then those that its layer holds, by their names.
Operands = Mapping[str, Tensor]
Normal = Callable[[Sequence[int]], Tensor]  # seeded float64 values of a shape


def argument(place: int) -> str:
    """The name of a call's tensor argument, counting tensors only."""
    return f"<{place}>"


def with_columns_outermost(operands: Operands) -> Operands:
    """The same values, with the last two axes swapped in memory."""
    return {name: each.mT.contiguous().mT if each.ndim > 1 else each for name, each in operands.items()}


@dataclass(frozen=True)
class Match:
    """What a probe has found out about the stock code."""

    formula: Any
    dtypes: tuple[torch.dtype, ...]  # of its results
    keeps_order: bool  # its results lie in memory as its inputs do, which a later `view` may rely on
    saved: frozenset[str]  # the operands that it saves for backward as they are, whole or in views
    patch: str | None = None  # that stands in for it


def on_copies(bound: Bound, match: Match, operands: Mapping[str, Any], needed: Sequence[int]) -> Bound:
    """For kernels that verify nothing: those of the `needed` operands that the stock code does not save are copied."""
    saved = {index for index, name in enumerate(operands) if name in match.saved}
    return in_place.on_copies(bound, list(operands.values()), needed, saved)


class Pattern(Protocol):
    op: str  # under which the report counts the calls that match no formula
    operators: frozenset[str]  # that the stock code may use, beside the casts and views in `recording`
    fixed_dims: Sequence[int]  # see `guard_for`
    is_watched: bool  # its bound call saves tensors that the stock code does not, so edits of them must be noticed

    def draw(self, operands: Operands, normal: Normal, wide: bool) -> Operands:
        """Small operands to probe with. If `wide`, their values span a range in which a difference shows.

        Only the shapes and dtypes of `operands` may be read. Raises `Declined` if no formula has such operands.
        """

    def formulas(self, operands: Operands, recorder: Recorder) -> Iterable[Any]:
        """Each formula that the code may compute, given what it was seen to do with these drawn operands."""

    def exact(self, formula: Any, operands: Operands) -> Sequence[Tensor]:
        """The formula's results in plain PyTorch, for float64 operands."""

    def transposed(self, operands: Operands) -> Operands:
        """Drawn operands whose axes are out of order in memory, to see whether the results' are too."""

    def bind(self, match: Match, operands: Mapping[str, Tensor | None]) -> Bound | str:
        """A bound call that takes these operands in order and returns what the code does, or a fallback reason."""
