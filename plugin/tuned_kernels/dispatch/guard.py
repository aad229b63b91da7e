"""A guard says whether the tensors of a call are like those of an earlier one, whatever their token count."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.runtime import torch_internals

Guard = Callable[..., bool]


def guard_for(operands: Sequence[Tensor | None], fixed_dims: Sequence[int]) -> Guard:
    """It compares each operand's type, dtype, device, layout, rank and need of a gradient, and some of its sizes.

    `fixed_dims` says for each operand how many of its last dimensions must keep their size; its last entry serves all
    further operands. The guard also fails under another autocast, a transform or a tracer, and for a negated view.
    """
    counts = itertools.chain(fixed_dims, itertools.repeat(fixed_dims[-1]))
    sized = zip(operands, counts, strict=False)
    present = {place: (each, count) for place, (each, count) in enumerate(sized) if each is not None}
    check = torch_internals.tensor_guard(list(present.values()))
    if len({id(each) for each, _ in present.values()}) < len(present):  # torch's guard fails on one tensor given twice
        check = functools.partial(_each, [torch_internals.tensor_guard([each]) for each in present.values()])
    if torch_internals.any_autocast():
        kind = "cuda" if any(each.is_cuda for each, _ in present.values()) else "cpu"
        check = functools.partial(_under_autocast, check, kind, torch.get_autocast_dtype(kind))
    if len(present) == len(operands):
        return check
    pick, pick_absent = (
        _picker(list(present)),
        _picker([place for place in range(len(operands)) if place not in present]),
    )
    nones = pick_absent(tuple(operands))
    return lambda *given: check(*pick(given)) and pick_absent(given) == nones


def _picker(places: list[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """`itemgetter` gives a tuple only for several places, or for a slice."""
    return operator.itemgetter(*places) if len(places) > 1 else operator.itemgetter(slice(places[0], places[0] + 1))


def _each(checks: Sequence[Guard], *tensors: Tensor) -> bool:
    return all(map(operator.call, checks, tensors))


def _under_autocast(check: Guard, kind: str, dtype: torch.dtype, *tensors: Tensor) -> bool:
    return check(*tensors) and torch.get_autocast_dtype(kind) is dtype
