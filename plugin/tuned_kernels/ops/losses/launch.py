"""Launch the loss's kernels on logits of any alignment, and lay their gradient out to match."""

import torch
from torch import Tensor

from tuned_kernels.ops.losses import collectives
from tuned_kernels.ops.losses.formula import Formula, refuse_bad_labels
from tuned_kernels.ops.losses.kernels import RowSpec, differentiate_logits, finish_loss, summarize_logits
from tuned_kernels.ops.losses.keys import Logits, LossBackwardKey, LossConfig, LossForwardKey
from tuned_kernels.runtime.build import Launch, Variant
from tuned_kernels.runtime.device import Device
from tuned_kernels.runtime.layout import (
    VECTOR_BYTES,
    Layout,
    RowReader,
    dense_layout,
    itemsize,
    pointer,
    strided_layout,
)

_LABELS, _FLOATS = pointer("int64", 1), pointer("float32", 1)
_CHECKSUMS, _FLAG = pointer("int64", 1), pointer("int32", 1)
_CACHE_LINE = 128
_FORWARD_REGISTERS, _BACKWARD_REGISTERS = {8: 32, 16: 32}, {8: 32, 16: 32, 32: 56}


def _spec(logits: Logits, config: LossConfig, device: Device, line: int) -> RowSpec:
    size = itemsize(logits.dtype)
    tile = (config.tile_rows, config.tile_columns)
    verifies = not (logits.scaled or logits.capped)  # no patch stores such logits, and a cap leaves no time to spare
    return RowSpec(
        size, VECTOR_BYTES // size, line, *tile, logits.scaled, logits.capped, logits.smoothed, verifies, device.nvidia
    )


def _backward_spec(key: LossBackwardKey, config: LossConfig, device: Device) -> RowSpec:
    return _spec(key.logits, config, device, _CACHE_LINE if key.logits.classes > config.tile_columns else VECTOR_BYTES)


def _registers(spec: RowSpec, config: LossConfig, device: Device, limits: dict[int, int]) -> int | None:
    """What a thread needs with no spill, by its elements. Left alone, the compiler takes more for the checksum."""
    elements = spec.tile_columns // (config.warps * device.warp_size)
    return limits.get(elements) if spec.verifies and spec.tile_rows == 1 and not spec.smoothed else None


def _row_scalars(formula: Formula, classes: int) -> tuple[int, int, int, int, float, float]:
    """The kernels' arguments from `classes` to `cap`."""
    ignoring = (int(formula.ignore_index is not None), int(formula.ignore_index or 0))
    return classes, formula.shard * classes, *ignoring, float(formula.logit_scale), float(formula.softcap or 1)


class LossForward:
    @staticmethod
    def variants(key: LossForwardKey, config: LossConfig, device: Device) -> dict[str, Variant]:
        rows = (pointer(key.logits.dtype, 1), _LABELS, _FLOATS, _CHECKSUMS)
        results = (_FLOATS, _LABELS, _FLOATS, _FLOATS, _FLOATS, _FLAG)
        spec = _spec(key.logits, config, device, VECTOR_BYTES)
        registers = _registers(spec, config, device, _FORWARD_REGISTERS)
        return {
            "summarize": Variant(summarize_logits, rows, spec, config.warps, registers=registers),
            "finish": Variant(finish_loss, results, 256 if device.interpreted else 4096, 1024 // device.warp_size),
        }

    def __init__(self, key: LossForwardKey, config: LossConfig, device: Device, launches: dict[str, Launch]) -> None:
        self._summarize, self._finish = launches["summarize"], launches["finish"]
        self._dtype, self._tile_rows = key.logits.dtype, config.tile_rows

    def run(
        self, logits: Tensor, target: Tensor, formula: Formula, checksums: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, and for backward each token's moments and the divisor of a mean. There is at least one token.

        It fills `checksums`, which has two int64 for each token.
        """
        tokens, classes, shards = target.numel(), logits.shape[-1], formula.shards
        logits, layout = RowReader(classes, self._dtype, 1).read(logits)
        target, scalars = target.long().contiguous(), _row_scalars(formula, classes)
        partials = logits.new_empty((tokens, 4), dtype=torch.float32)
        tiles, watched = -(-tokens // self._tile_rows), int(checksums is not None)
        self._summarize(tiles, 1, (logits, target, partials, checksums), layout, watched, tokens, *scalars)

        reduces, averages = int(formula.reduction != "none"), int(formula.reduction == "mean")
        loss, moments = partials.new_empty(() if reduces else target.shape), partials.new_empty((tokens, 2))
        divisor, all_valid = partials.new_empty(()), partials.new_empty((), dtype=torch.int32)
        tensors = (collectives.gather(formula, partials), target, loss, moments, divisor, all_valid)
        terms = (float(formula.label_smoothing), float(formula.z_loss))
        self._finish(1, 1, tensors, tokens, shards, shards * classes, *scalars[2:4], reduces, averages, *terms)
        if formula.ignore_index is not None:
            refuse_bad_labels(all_valid, target, formula, shards * classes)
        return loss, moments, divisor


class LossBackward:
    @staticmethod
    def variants(key: LossBackwardKey, config: LossConfig, device: Device) -> dict[str, Variant]:
        rows = pointer(key.logits.dtype, 1)
        pointers = (rows, _LABELS, _FLOATS, _FLOATS, rows, _CHECKSUMS, _FLAG)
        spec = _backward_spec(key, config, device)
        registers = _registers(spec, config, device, _BACKWARD_REGISTERS)
        return {"differentiate": Variant(differentiate_logits, pointers, spec, config.warps, registers=registers)}

    def __init__(self, key: LossBackwardKey, config: LossConfig, device: Device, launches: dict[str, Launch]) -> None:
        self._differentiate, self._dtype = launches["differentiate"], key.logits.dtype
        self._spec = _backward_spec(key, config, device)

    def run(
        self,
        logits: Tensor,
        target: Tensor,
        moments: Tensor,
        upstream: Tensor,
        formula: Formula,
        overwrite: bool,
        checksums: Tensor | None = None,
        alarm: Tensor | None = None,
    ) -> Tensor:
        """The gradient, which with `overwrite` may take the logits' place. `upstream` is a scalar or like `target`.

        An `alarm` is set if the logits no longer have the forward's `checksums`.
        """
        spec, tokens, classes = self._spec, target.numel(), logits.shape[-1]
        logits, layout = RowReader(classes, self._dtype, 1).read(logits)
        grad, grad_layout = (logits, layout) if overwrite else _aligned_alike(logits)
        upstream = upstream.expand(target.shape).reshape(tokens)
        column_tiles = -(-(classes + (spec.line - VECTOR_BYTES) // spec.itemsize) // spec.tile_columns)
        smoothing = float(formula.label_smoothing)
        self._differentiate(
            -(-tokens // spec.tile_rows) * column_tiles,
            1,
            (logits, target.long().contiguous(), moments.contiguous(), upstream, grad, checksums, alarm),
            *(layout, grad_layout, int(alarm is not None), upstream.stride(0), column_tiles, tokens),
            *_row_scalars(formula, classes),
            *(1 - smoothing, smoothing / (formula.shards * classes), float(formula.z_loss)),
        )
        return grad


def _aligned_alike(logits: Tensor) -> tuple[Tensor, Layout]:
    """An empty tensor in which each row starts at the same place in a 16-byte vector as that row of the logits.

    Both can then be moved in whole vectors. It is dense if the logits are, and else has under a vector between rows.
    """
    vector = VECTOR_BYTES // logits.itemsize
    offset = logits.data_ptr() % VECTOR_BYTES // logits.itemsize
    if not offset and logits.is_contiguous():
        return logits.new_empty(logits.shape), dense_layout(logits.shape[-1], 1)
    strides, extent = [1] * logits.ndim, logits.shape[-1]
    for axis in reversed(range(logits.ndim - 1)):
        strides[axis] = extent + (logits.stride(axis) - extent) % vector
        if logits.shape[axis] > 1:
            extent = strides[axis] * logits.shape[axis]
    layout = strided_layout(logits.shape, tuple(strides), 1)
    assert layout is not None, "levels that merge in the logits merge here too"
    return logits.new_empty(offset + extent).as_strided(logits.shape, strides, offset), layout
