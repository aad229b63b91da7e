"""Judge whether two runs' losses differ by more than rounding explains."""

import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from tuned_kernels.cli.compare.messages import Precision, Record

# The share of a loss by which a first step may differ. For the short formats it is their unit roundoff. In the long
# ones the order of the sums weighs more than one rounding does.
_ROUNDING: dict[Precision, float] = {
    "bfloat16": 2**-8,
    "float16": 2**-11,
    "tf32": 2**-11,
    "float32": 2**-15,
    "float64": 2**-36,
}


class Gap(NamedTuple):
    """The two losses of one step on one rank. `difference` and `allowed` are shares of the loss."""

    step: int
    rank: int
    stock: float | None
    tuned: float | None
    difference: float
    allowed: float


class Verdict(NamedTuple):
    precision: Precision
    gap: Gap | None  # the first that is too wide, or else the widest; None if no step has a finite loss

    @property
    def agree(self) -> bool | None:
        return self.gap.difference <= self.gap.allowed if self.gap else None


def judge(stock: list[Record], tuned: list[Record]) -> Verdict:
    """The precision is the stock run's coarsest, so a plugin that computed in a coarser one would not be excused."""
    met: set[Precision] = {name for each in stock for name in each.precisions}
    precision = max(sorted(met), key=_ROUNDING.__getitem__) if met else "float32"
    gaps = [gap for pair in zip(stock, tuned, strict=True) for gap in _gaps(*pair, _ROUNDING[precision])]
    too_wide = [gap for gap in gaps if gap.difference > gap.allowed]
    if too_wide:
        return Verdict(precision, min(too_wide, key=lambda gap: (gap.step, gap.rank)))
    return Verdict(precision, max(gaps, key=lambda gap: gap.difference, default=None))


def is_finite(loss: float | None) -> bool:
    return loss is not None and math.isfinite(loss)


def _gaps(stock: Record, tuned: Record, rounding: float) -> Iterator[Gap]:
    """Each update adds its own rounding to the weights, so the allowance grows as a random walk does.

    A loss near zero is what is left of larger terms, so a difference is a share of at least the run's mean loss.
    """
    sizes = [abs(each) for each in stock.losses if each is not None and math.isfinite(each)]
    typical = statistics.fmean(sizes) if sizes else 0.0
    # A loss that is itself rounded to a short format can be off by a whole unit in its last place.
    last_place = max((2 * _ROUNDING[name] for name in stock.loss_precisions & {"bfloat16", "float16"}), default=0.0)
    for step, (first, second) in enumerate(zip(stock.losses, tuned.losses, strict=False), start=1):
        if first is not None and second is not None and math.isfinite(first) and math.isfinite(second):
            scale = max(abs(first), typical) or abs(second)
            difference = abs(first - second) / scale if scale else 0.0
        elif repr(first) == repr(second):  # both are missing, or NaN, or the same infinity
            continue
        else:
            difference = math.inf
        yield Gap(step, stock.rank, first, second, difference, rounding * math.sqrt(step) + last_place)
