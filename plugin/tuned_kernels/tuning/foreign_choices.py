"""What other libraries' autotuners have chosen, as data that ranks and runs can share; and whose choice to borrow."""

import itertools
import math
import numbers
import re
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from tuned_kernels.tuning.families import Platform

ForeignKey = tuple[bool | int | float | str | None, ...]

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


class ForeignKernel(msgspec.Struct, frozen=True):
    name: str
    platform: Platform  # its `source` is a hash of this kernel's name, code, key and configs


class ForeignChoice(msgspec.Struct, frozen=True):
    kernel: ForeignKernel
    key: ForeignKey
    config: str


Choices = dict[ForeignKernel, dict[ForeignKey, str]]


def grouped(choices: Iterable[ForeignChoice]) -> Choices:
    """Group the choices by kernel, keeping the first for each key."""
    groups: Choices = {}
    for each in choices:
        groups.setdefault(each.kernel, {}).setdefault(each.key, each.config)
    return groups


def listed(choices: Choices) -> list[ForeignChoice]:
    """The kernels take turns, so that a list that is cut short leaves each its earliest keys."""
    rows = [[ForeignChoice(kernel, *each) for each in list(known.items())] for kernel, known in list(choices.items())]
    return [each for turn in itertools.zip_longest(*rows) for each in turn if each]


def as_text(value: Any) -> str:
    """Write a value in a way that is the same in every process."""
    return _ADDRESS.sub("", str(value))


def as_key(values: Iterable[Any]) -> ForeignKey:
    return tuple(map(_as_scalar, values))


def _as_scalar(value: Any) -> bool | int | float | str | None:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return float(value)
    if hasattr(value, "data_ptr"):  # printing a tensor would wait for the device
        return "tensor"
    return as_text(value).removeprefix("torch.")


def nearest_first(key: ForeignKey, known: Mapping[ForeignKey, str]) -> list[str]:
    """List the known keys' configs, in an order that owes nothing to the order in which the keys were met."""
    return [known[other] for other in sorted(known, key=lambda other: (*_distance(key, other), repr(other)))]


def _distance(key: ForeignKey, other: ForeignKey) -> tuple[int, float]:
    """Count the dtypes and flags that differ, and measure how far the numbers are apart, as ratios."""
    unlike, apart = 0, 0.0
    for a, b in itertools.zip_longest(key, other, fillvalue=...):
        if _is_number(a) and _is_number(b):
            apart += abs(math.asinh(a) - math.asinh(b))  # type: ignore[arg-type]  # a logarithm that takes zero
        else:
            unlike += a != b
    return unlike, round(apart, 9)  # the last bits may differ between machines


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)
