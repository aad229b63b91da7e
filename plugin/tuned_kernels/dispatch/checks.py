"""Errors for bad arguments. Each names the argument, what it got and what would work."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

INDEX_DTYPES = (torch.int32, torch.int64)
_INTEGERS: Any = (int, np.integer, torch.SymInt)
_NUMBERS: Any = (*_INTEGERS, float, np.floating, torch.SymFloat)


def tensor(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    return value


def floating(name: str, value: Any) -> Tensor:
    checked = tensor(name, value)
    if not checked.dtype.is_floating_point:
        raise TypeError(f"{name} must have a floating-point dtype, got {checked.dtype}")
    return checked


def same_device(name: str, value: Tensor, reference_name: str, reference: Tensor) -> None:
    if value.device != reference.device:
        raise ValueError(f"{name} must be on {reference.device}, as {reference_name} is, got {value.device}")


def shape(name: str, value: Tensor, expected: tuple[int, ...], why: str) -> None:
    if value.shape != expected:
        raise ValueError(f"{name} must have shape {tuple(expected)}, {why}, got {tuple(value.shape)}")


def integer(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, _INTEGERS):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not least <= value < 2**63:
        raise ValueError(f"{name} must be at least {least} and fit 64 bits, got {value}")


def flag(name: str, value: Any) -> None:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def choice(name: str, value: Any, allowed: tuple[str | None, ...]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {allowed}, got {value!r}")


def magnitude(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, _NUMBERS):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {value}")


def indices(name: str, value: Any) -> Tensor:
    checked = tensor(name, value)
    if checked.dtype not in INDEX_DTYPES:
        raise TypeError(f"{name} must be int32 or int64, got {checked.dtype}")
    return checked


def padding_row(padding_idx: Any, name: str, table: Tensor) -> int:
    """The row that it names, which counts from the end if it is negative."""
    rows = table.shape[0]
    integer("padding_idx", padding_idx, -rows)
    if padding_idx >= rows:
        raise ValueError(f"padding_idx must be below the {rows} rows of {name}, got {padding_idx}")
    return int(padding_idx + rows if padding_idx < 0 else padding_idx)
