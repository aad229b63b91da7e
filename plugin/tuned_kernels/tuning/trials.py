"""Scratch problems on which candidates are checked and timed. They touch none of the job's tensors or random state."""

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from tuned_kernels.launchers import bag_reference, reference
from tuned_kernels.launchers.bags import Bags, Listing, Step
from tuned_kernels.launchers.device import Device
from tuned_kernels.launchers.keys import (
    BagBackwardKey,
    BagForwardKey,
    EmbeddingKey,
    Key,
    NormBackwardKey,
    NormForwardKey,
)
from tuned_kernels.launchers.layout import itemsize

_INPUT_BYTES = 2**26  # more than an L2 cache holds, and two sets take turns: every run starts cold
_CHECKED_ELEMENTS = 2**22  # enough for each program to loop
_EPS = 1e-5
_LONGEST_BAG = 40


class Trial(Protocol):
    def run(self, launcher: Any) -> None: ...

    def is_right(self, launcher: Any) -> bool: ...


def make_trial(key: Key, device: Device) -> Trial:
    if isinstance(key, BagForwardKey):
        return _BagForwardTrial(key, device)
    if isinstance(key, BagBackwardKey):
        return _BagBackwardTrial(key, device)
    return _EmbeddingTrial(key, device) if isinstance(key, EmbeddingKey) else _NormTrial(key, device)


class _Random:
    def __init__(self, device: Device) -> None:
        self._options: dict[str, Any] = {
            "generator": torch.Generator(device.place).manual_seed(0),
            "device": device.place,
        }

    def normal(self, dtype: str | None, *shape: int) -> Any:
        return torch.randn(shape, dtype=getattr(torch, dtype), **self._options) if dtype else None

    def skewed_ids(self, dtype: str, count: int, table_rows: int) -> Tensor:
        """As in text, a few ids take many tokens, and many ids take one."""
        uniform = torch.rand(count, dtype=torch.float32, **self._options)
        return (uniform**4 * (table_rows - 1)).to(getattr(torch, dtype))


def _matches(results: Sequence[Tensor | None], expected: Sequence[Tensor | None], scale: float = 1.0) -> bool:
    """Within a rounding of the result's dtype. `scale` is the size of an entry whose terms have cancelled."""
    for result, wanted in zip(results, expected, strict=False):
        if result is not None and wanted is not None:
            tolerance = max(2 * torch.finfo(result.dtype).eps, 1e-3)
            floor = tolerance * max(wanted.float().abs().mean().item(), scale)
            if not torch.allclose(result.float(), wanted.float(), rtol=tolerance, atol=floor):
                return False
    return True


class _NormTrial:
    """A large batch and a small one: deep pipelines start best, and shallow ones keep up best."""

    def __init__(self, key: NormForwardKey | NormBackwardKey, device: Device) -> None:
        norm, random = key.norm, _Random(device)
        width = norm.groups * norm.width
        rows = 8 if device.interpreted else min(max(2 * _INPUT_BYTES // (width * itemsize(norm.x)), 1), 2**21)
        checked_rows = min(rows, _CHECKED_ELEMENTS // width + 1)
        weight = random.normal(norm.weight, width)

        bias = random.normal(norm.bias, width)
        arguments: tuple[Any, ...]
        if isinstance(key, NormForwardKey):
            arguments = (random.normal(norm.x, rows, width), random.normal(norm.other, rows, width), weight, bias, _EPS)
        else:
            x = random.normal(norm.total or norm.x, rows, width)
            moments = reference.norm_moments(norm, x, _EPS)
            other, grad_y = (random.normal(dtype, rows, width) for dtype in (norm.total or norm.other, norm.y))
            arguments = (x, other, weight, grad_y, moments, _EPS)

        def part(first: int, count: int) -> list[Any]:
            return [each[first:][:count] if isinstance(each, Tensor) and each.ndim > 1 else each for each in arguments]

        quarter = rows // 32 * 8  # so that it starts aligned
        self._timed = [part(0, rows), part(quarter, quarter)] if quarter else [part(0, rows)]
        self._checked = part(0, checked_rows)
        self._expected: Sequence[Tensor | None]
        if isinstance(key, NormForwardKey):
            self._expected = reference.norm_forward(norm, *self._checked)
        else:
            x, other, _, grad_y, *_ = self._checked
            self._expected = reference.norm_backward(norm, x, other, weight, grad_y, _EPS)
        self._scale = 1.0 if norm.kind != "l2" else norm.width**-0.5

    def run(self, launcher: Any) -> None:
        for arguments in self._timed:
            launcher.run(*arguments)

    def is_right(self, launcher: Any) -> bool:
        return _matches(launcher.run(*self._checked), self._expected, self._scale)


class _EmbeddingTrial:
    def __init__(self, key: EmbeddingKey, device: Device) -> None:
        random = _Random(device)
        tokens = 40 if device.interpreted else min(max(_INPUT_BYTES // (key.width * 4), 1), 2**14)
        sets = [
            (random.skewed_ids(key.ids, tokens, tokens), random.normal(key.grad, tokens, key.width)) for _ in range(2)
        ]
        self._sets = itertools.cycle(sets)
        self._checked = sets[0]
        self._table = torch.zeros((tokens, key.width), dtype=getattr(torch, key.table), device=device.place)
        self._expected = reference.embedding_sums(*self._checked, tokens, 0, -1)

    def run(self, launcher: Any) -> None:
        launcher.run(self._table, *next(self._sets), 0, -1)

    def is_right(self, launcher: Any) -> bool:
        launcher.run(self._table.zero_(), *self._checked, 0, -1)
        return _matches([self._table], [self._expected])


class _BagTrial:
    """A table of each width. The batches are large when they are timed, and small when they are checked."""

    def __init__(self, key: BagForwardKey | BagBackwardKey, device: Device, ids: str) -> None:
        self._key, self._random, self._ids, self._place = key, _Random(device), ids, device.place
        columns = sum(key.widths)
        self._rows = 20 if device.interpreted else min(_INPUT_BYTES // (columns * itemsize(key.table)), 2**18)
        self._timed_bags = 3 if device.interpreted else min(_INPUT_BYTES // (columns * 4), 2**13)
        self._checked_bags = min(self._timed_bags, _CHECKED_ELEMENTS // (columns * _LONGEST_BAG) + 1)
        self._tables = [self._random.normal(key.table, self._rows, width) for width in key.widths]

    def _batches(self, size: int) -> list[Bags]:
        lengths = [17 * bag % _LONGEST_BAG + 1 for bag in range(size)]
        *starts, count = itertools.accumulate(lengths, initial=0)
        offsets = torch.tensor(starts, device=self._place)
        weights = self._random.normal(self._key.table if self._key.pooling == "weighted" else None, count)
        return [
            Bags(self._random.skewed_ids(self._ids, count, self._rows), offsets, size, sample_weights=weights)
            for _ in self._tables
        ]


class _BagForwardTrial(_BagTrial):
    def __init__(self, key: BagForwardKey, device: Device) -> None:
        super().__init__(key, device, key.ids)
        self._sets = itertools.cycle([self._batches(self._timed_bags) for _ in range(2)])
        self._checked = self._batches(self._checked_bags)
        mode = "mean" if key.pooling == "mean" else "sum"
        self._expected = []
        for table, bags in zip(self._tables, self._checked, strict=True):
            weights = None if bags.sample_weights is None else bags.sample_weights.float()
            self._expected.append(bag_reference.pool(table.float(), bags._replace(sample_weights=weights), mode))

    def run(self, launcher: Any) -> None:
        launcher.run(self._tables, next(self._sets))

    def is_right(self, launcher: Any) -> bool:
        return _matches(launcher.run(self._tables, self._checked)[0], self._expected)


class _BagBackwardTrial(_BagTrial):
    def __init__(self, key: BagBackwardKey, device: Device) -> None:
        super().__init__(key, device, "int64")
        self._sets = itertools.cycle([self._arguments(self._timed_bags) for _ in range(2)])
        self._checked = self._arguments(self._checked_bags)
        self._states = [table.new_zeros(self._rows, dtype=torch.float32) for table in self._tables]
        adaptive = key.update == "rowwise_adagrad"
        # A step of -1 from zeros leaves the gradient.
        self._step = Step(-1.0, _EPS, self._states if adaptive else None)
        bag_reference.update_(self._cleared(), *self._checked, self._step, key.pooling)
        self._expected = [each.clone() for each in (*self._tables, *self._states)]

    def _arguments(self, size: int) -> tuple[Listing, list[Tensor]]:
        listing = bag_reference.list_ids(self._tables, self._batches(size), self._key.pooling)
        return listing, [self._random.normal(self._key.table, size, width) for width in self._key.widths]

    def _cleared(self) -> list[Tensor]:
        for each in (*self._tables, *self._states):
            each.zero_()
        return self._tables

    def run(self, launcher: Any) -> None:
        launcher.run(self._tables, *next(self._sets), self._step)

    def is_right(self, launcher: Any) -> bool:
        launcher.run(self._cleared(), *self._checked, self._step)
        if not _matches([*self._tables, *self._states], self._expected):
            return False
        if self._key.pooling != "weighted":
            return True
        listing, (grad,) = self._checked
        (table,) = self._tables
        table.copy_(self._random.normal(self._key.table, *table.shape))
        return _matches([launcher.dots(table, listing, grad)], [bag_reference.dots(table, listing, grad)])
