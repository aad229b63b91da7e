"""The checks on ids and offsets: on their shapes at once, and on their values without waiting for a GPU."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.dispatch import checks
from tuned_kernels.ops.bags.batches import Bags

_ADVICE = "Run with CUDA_LAUNCH_BLOCKING=1 to learn where."
_ASSERTIONS = (
    f"tuned-kernels: the offsets of a batch of bags do not start at 0, decrease, or pass the end of its ids. {_ADVICE}",
    f"tuned-kernels: an id in a batch of bags is outside its table. {_ADVICE}",
)


def read_call(options: Any, ids: Any, table: Any, offsets: Any, weights: Any) -> Bags:
    """Check the arguments of `embedding_bag`. The options are its mode, padding_idx and include_last_offset."""
    mode, padding_idx, closed = options
    checks.choice("mode", mode, ("sum", "mean", "max"))
    checks.flag("include_last_offset", closed)
    if checks.floating("weight", table).ndim != 2:
        raise ValueError(f"weight must have two dimensions, got shape {tuple(table.shape)}")
    _check_bags(table, ids, offsets, "")
    bags = _read_bags(ids, offsets, "", closed)
    if weights is not None:
        name = "per_sample_weights"
        if mode != "sum":
            raise ValueError(f"mode must be 'sum' with {name}, got {mode!r}")
        if checks.tensor(name, weights).dtype != table.dtype:
            raise TypeError(f"{name} must be {table.dtype}, as weight is, got {weights.dtype}")
        checks.same_device(name, weights, "weight", table)
        checks.shape(name, weights, ids.shape, "that of ids")
        weights = weights.reshape(-1).contiguous() if bags.size else weights.reshape(-1)[:0]
    padding_id = -1 if padding_idx is None else checks.padding_row(padding_idx, "weight", table)
    return bags._replace(padding_id=padding_id, sample_weights=weights)


def read_tables(operands: Sequence[Any], guarded: bool = False) -> list[Bags]:
    """Return the batches of an `EmbeddingTables`, given all its tables, then their ids, then their offsets.

    They are checked, unless a guard has found them to be like some that were.
    """
    count = len(operands) // 3
    for index in range(0 if guarded else count):
        _check_bags(operands[index], operands[count + index], operands[2 * count + index], f"[{index}]")
    mixed = len({ids.dtype for ids in operands[count : 2 * count]}) > 1  # a kernel reads ids of one dtype
    return [
        _read_bags(ids.long() if mixed else ids, operands[2 * count + index], f"[{index}]")
        for index, ids in enumerate(operands[count : 2 * count])
    ]


def _check_bags(table: Tensor, ids: Any, offsets: Any, place: str) -> None:
    """These checks depend only on what a guard compares."""
    owner = f"weights{place}" if place else "weight"
    checks.same_device(f"ids{place}", checks.indices(f"ids{place}", ids), owner, table)
    if ids.ndim not in (1, 2):
        raise ValueError(f"ids{place} must have one or two dimensions, got shape {tuple(ids.shape)}")
    if ids.ndim == 2 and offsets is not None:
        raise ValueError(f"offsets{place} must be None, as each row of ids{place} with two dimensions is a bag")
    if ids.ndim == 1:
        checks.same_device(f"offsets{place}", checks.indices(f"offsets{place}", offsets), owner, table)
        if offsets.ndim != 1:
            raise ValueError(f"offsets{place} must have one dimension, got shape {tuple(offsets.shape)}")


def _read_bags(ids: Tensor, offsets: Tensor | None, place: str, closed: bool = False) -> Bags:
    if offsets is None:
        return Bags(ids.reshape(-1), None, ids.shape[0], place=place)
    if (size := offsets.shape[0] - int(closed)) < 0:
        raise ValueError("offsets must not be empty with include_last_offset")
    return Bags(ids if size else ids[:0], offsets.contiguous(), size, place=place)


def judge(tables: Sequence[Tensor], batches: Sequence[Bags]) -> Tensor:
    """Say whether the offsets and the ids are sound, as the kernel does. PyTorch's own operator trusts the offsets."""
    faults = [
        torch.stack([_bad_offsets(bags).any(), _bad_ids(table, bags).any()])
        for table, bags in zip(tables, batches, strict=True)
    ]
    return ~torch.stack(faults).any(0)


def enforce(verdicts: Tensor, tables: Sequence[Tensor], batches: Sequence[Bags]) -> None:
    """On a GPU or in a graph a fault is an assertion, as in PyTorch. No later kernel runs, so nothing is updated."""
    if torch.compiler.is_compiling() or (
        verdicts.is_cuda and (os.environ.get("CUDA_LAUNCH_BLOCKING") != "1" or torch.cuda.is_current_stream_capturing())
    ):
        for verdict, message in zip(verdicts.unbind(), _ASSERTIONS, strict=True):
            torch._assert_async(verdict, message)
    elif not all(verdicts.tolist()):
        for table, bags in zip(tables, batches, strict=True):
            _explain(table, bags, bags.place)


def _bad_offsets(bags: Bags) -> Tensor:
    if bags.offsets is None or not bags.size:
        return bags.ids.new_zeros(0, dtype=torch.bool)
    offsets = bags.offsets.long()
    first = offsets[:1] < 0 if bags.stretched else offsets[:1] != 0
    return torch.cat([first, offsets[1:] < offsets[:-1]]) | (offsets > bags.ids.shape[0])


def _bad_ids(table: Tensor, bags: Bags) -> Tensor:
    return (bags.ids < 0) | (bags.ids.long() >= table.shape[0])


def _explain(table: Tensor, bags: Bags, place: str) -> None:
    if bags.offsets is not None and (bad := _bad_offsets(bags).nonzero()).numel():
        index, count = int(bad[0]), bags.ids.shape[0]
        got = f"got {int(bags.offsets[index])} at position {index}"
        if index == 0:
            raise ValueError(f"offsets{place} must start at 0, {got}")
        if int(bags.offsets[index]) > count:
            raise ValueError(f"offsets{place} must not pass the end of the {count} ids, {got}")
        raise ValueError(f"offsets{place} must not decrease, {got} after {int(bags.offsets[index - 1])}")
    if (bad := _bad_ids(table, bags).nonzero()).numel():
        index = int(bad[0])
        got = f"got {int(bags.ids[index])} at position {index}"
        raise IndexError(f"ids{place} must not be outside the {table.shape[0]} rows of its table, {got}")
