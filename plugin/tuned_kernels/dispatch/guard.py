"""A guard says whether the tensors of a call are like those of an earlier one, whatever their token count."""

import itertools
import operator
from collections.abc import Callable, Sequence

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
    present = {place: (each, count) for place, (each, count) in enumerate(zip(operands, counts)) if each is not None}  # noqa: B905
    if len({id(each) for each, _ in present.values()}) == len(present):
        checks = [(list(present), torch_internals.tensor_guard(list(present.values())))]
    else:  # torch's guard fails if it is given one tensor twice
        checks = [([place], torch_internals.tensor_guard([each])) for place, each in present.items()]
    kind = next(iter(present.values()))[0].device.type
    autocast = _autocast_dtype(kind) if torch_internals.any_autocast() else None
    if len(checks) == 1 and len(present) == len(operands) and not autocast:
        return checks[0][1]

    absent = [place for place in range(len(operands)) if place not in present]
    picks = [(_picker(places), check) for places, check in checks]

    def guard(*given: Tensor | None) -> bool:
        for place in absent:
            if given[place] is not None:
                return False
        for pick, check in picks:
            if not check(*pick(given)):
                return False
        return not autocast or autocast is _autocast_dtype(kind)

    return guard


def _picker(places: list[int]) -> Callable[[Sequence[Tensor | None]], Sequence[Tensor | None]]:
    return operator.itemgetter(*places) if len(places) > 1 else operator.itemgetter(slice(places[0], places[0] + 1))


def _autocast_dtype(device_type: str) -> torch.dtype:
    return torch.get_autocast_dtype("cuda" if device_type == "cuda" else "cpu")
