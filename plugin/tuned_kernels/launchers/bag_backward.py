"""Launch the backward of a group of tables: one sort for all, then their runs, level by level."""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from tuned_kernels.kernels.bag_backward import (
    RECORD_FIELDS,
    DotSpec,
    LineUpSpec,
    Runs,
    TableRunsSpec,
    dot_rows,
    line_up,
    sum_table_runs,
)
from tuned_kernels.kernels.run_sum import RunSumSpec
from tuned_kernels.launchers.bags import Listing, Step, tile_shape
from tuned_kernels.launchers.build import Variant, build
from tuned_kernels.launchers.device import Device
from tuned_kernels.launchers.keys import BagBackwardKey, BagConfig
from tuned_kernels.launchers.layout import RowReader, bag_vector, pointer, width_class
from tuned_kernels.launchers.records import upload

_LINED_UP = 1024  # entries for each program
_DOT_TILES = 4  # `dot_rows` has no loop, so it keeps its loads in flight with a larger tile
_ENTRY_BYTES, _FP32_BYTES = 8, 4


def _dot_spec(key: BagBackwardKey, config: BagConfig) -> DotSpec:
    (width,) = key.widths
    return DotSpec(*tile_shape(width, _DOT_TILES * config.tile), bag_vector(width))


class BagBackward:
    @staticmethod
    def variants(key: BagBackwardKey, config: BagConfig, device: Device) -> dict[str, Variant]:
        chained = device.chains_launches

        def tile(width: int, chunk: int, scaled: bool) -> RunSumSpec:
            chunks, columns = tile_shape(width, config.tile)
            return RunSumSpec(
                width=width,
                grad_vector=bag_vector(width),
                table_vector=bag_vector(width),
                accumulate=key.update != "gradient",
                chunk=chunk,
                unroll=config.unroll,
                tile_chunks=chunks,
                tile_columns=columns,
                chained=chained,
                burst=config.burst,
                scaled=scaled,
                descend=key.update != "gradient",
                adaptive=key.update == "rowwise_adagrad",
            )

        def summing(grad: str, chunk: int, scaled: bool, dependent: bool) -> Variant:
            tiles = tuple(tile(width, chunk, scaled) for width in key.widths)
            spec = TableRunsSpec(tiles, getattr(tl, grad), getattr(tl, key.table), chained)
            return Variant(sum_table_runs, (words,), spec, config.warps, dependent, config.registers or None)

        words, ints, floats = (pointer(dtype, 1) for dtype in ("int64", "int32", "float32"))
        lining_up = LineUpSpec(_LINED_UP, key.pooling == "mean", key.pooling == "weighted")
        found = {
            "line_up": Variant(line_up, (ints, words, ints, floats, words, floats), lining_up, warps=8),
            "sum": summing(key.table, config.chunk, scaled=key.pooling != "sum", dependent=False),  # it follows a copy
            "join": summing("float32", config.join_chunk, scaled=False, dependent=chained),
        }
        if key.pooling == "weighted":
            spec = _dot_spec(key, config)
            rows = pointer(key.table, spec.vector)
            found["dot"] = Variant(dot_rows, (ints, ints, rows, rows, pointer(key.table, 1)), spec, config.warps)
        return found

    def __init__(self, key: BagBackwardKey, config: BagConfig, device: Device) -> None:
        self._launches = {name: build(variant, device) for name, variant in self.variants(key, config, device).items()}
        self._key, self._config = key, config
        self._tile_chunks = [tile_shape(width, config.tile)[0] for width in key.widths]
        self._readers: dict[int, RowReader] = {}

    def run(
        self, tables: Sequence[Tensor | None], listing: Listing, grads: Sequence[Tensor | None], step: Step
    ) -> None:
        """Write each touched row's gradient into `tables`, which hold zeros, or take the optimizer's step on them.

        Tables and states are dense and aligned. A table whose entry of `grads` is None is left out.
        """
        grads = [
            self._read(grad) if grad is not None and span.id_count else None
            for span, grad in zip(listing.spans, grads, strict=True)
        ]
        if all(grad is None for grad in grads):
            return
        entries, scales = self._line_up(listing)  # first, so that the GPU works while the records are made
        runs = self._first_runs(tables, step.states, listing, grads, entries, scales)
        scratch = entries.new_empty(sum(map(self._scratch_bytes, runs)), dtype=torch.uint8)
        levels, grids = self._levels(runs, scratch.data_ptr())
        launch = self._launches["sum"]
        for fields, records, programs in zip(levels, upload(levels, entries.device), grids, strict=True):
            launch(programs, 1, (records,), len(fields) // RECORD_FIELDS.value, step.lr, step.eps)
            launch = self._launches["join"]

    def dots(self, table: Tensor, listing: Listing, grad: Tensor) -> Tensor:
        """The gradient of the per-sample weights of a group's only table, which is dense and aligned."""
        spec, count, grad = _dot_spec(self._key, self._config), listing.spans[0].id_count, self._read(grad)
        dots = table.new_empty(count)
        tensors = (listing.keys, listing.owners, table, grad, dots)
        strides = (table.shape[1] // spec.vector, grad.stride(0) // spec.vector)
        self._launches["dot"](-(-count // spec.tile_ids), 1, tensors, *strides, count)
        return dots

    def _read(self, grad: Tensor) -> Tensor:
        """The gradient itself, unless its rows have gaps or start off a vector."""
        width = grad.shape[1]
        if width not in self._readers:
            self._readers[width] = RowReader(width, self._key.table, bag_vector(width))
        return self._readers[width].read(grad)[0]

    def _line_up(self, listing: Listing) -> tuple[Tensor, Tensor | None]:
        # A radix sort: the embedding's merges cost each id hundreds of loads when there are millions.
        sorted_keys, order = listing.keys.sort(stable=True)
        count, entries = order.shape[0], torch.empty_like(order)
        scales = None if listing.scales is None else listing.scales.new_empty(count)
        tensors = (sorted_keys, order, listing.owners, listing.scales, entries, scales)
        self._launches["line_up"](-(-count // _LINED_UP), 1, tensors, count)
        return entries, scales

    def _first_runs(
        self,
        tables: Sequence[Tensor | None],
        states: list[Tensor] | None,
        listing: Listing,
        grads: Sequence[Tensor | None],
        entries: Tensor,
        scales: Tensor | None,
    ) -> list[Runs]:
        runs, first_entry, first_scale = [], entries.data_ptr(), 0 if scales is None else scales.data_ptr()
        for index, (table, span, grad) in enumerate(zip(tables, listing.spans, grads, strict=True)):
            if table is not None and grad is not None:
                width, itemsize, vector = table.shape[1], table.itemsize, bag_vector(table.shape[1])
                stride = grad.stride(0) // vector
                kind = self._key.widths.index(width_class(width))
                rows = table.data_ptr() - span.first_key * width * itemsize
                state = states[index].data_ptr() - span.first_key * _FP32_BYTES if states else 0
                listed = first_entry + span.first_id * _ENTRY_BYTES
                factors = first_scale and first_scale + span.first_id * _FP32_BYTES
                bags = grad.data_ptr() - span.first_bag * stride * vector * itemsize
                runs.append(Runs(kind, rows, state, width, span.id_count, listed, factors, bags, stride))
        return runs

    def _scratch_bytes(self, runs: Runs) -> int:
        """For all levels together. Each leaves two sides for a chunk, so they shrink geometrically."""
        first, later = self._config.chunk, self._config.join_chunk
        return 2 * ((runs.entry_count - 1) // first * later // (later - 2)) * _side_bytes(runs.width)

    def _levels(self, all_runs: list[Runs], scratch: int) -> tuple[list[list[int]], list[int]]:
        """The records' fields and the grid of each launch. A level sums what the one before has left in `scratch`."""
        levels: list[list[int]] = []
        grids: list[int] = []
        for kind, table, state, width, count, entries, scales, grad, stride in all_runs:
            level, chunk, tile_chunks = 0, self._config.chunk, self._tile_chunks[kind]
            side_bytes, vectors = _side_bytes(width), width // bag_vector(width)
            while count:
                if level == len(levels):
                    levels.append([])
                    grids.append(0)
                sides = 2 * ((count - 1) // chunk)
                partials = scratch + sides * _ENTRY_BYTES
                runs = (kind, table, state, width, count, entries, scales, grad, stride)
                levels[level] += (grids[level], *runs, scratch, partials)
                grids[level] += (count - 1) // (chunk * tile_chunks) + 1
                count, entries, scales, grad, stride = sides, scratch, 0, partials, vectors
                level, chunk, scratch = level + 1, self._config.join_chunk, scratch + sides * side_bytes
        return levels, grids


def _side_bytes(width: int) -> int:
    """An entry and its partial sums. Sides come in pairs, and a pair fills whole vectors."""
    return _ENTRY_BYTES + (width + width % 2) * _FP32_BYTES
