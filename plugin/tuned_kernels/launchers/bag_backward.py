"""Launch the backward of a group of tables: one sort for all, then their runs, level by level."""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from tuned_kernels.kernels.bag_backward import (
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
from tuned_kernels.launchers.layout import VECTOR_BYTES, RowReader, bag_vector, pointer, width_class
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

        def tile(width: int, scaled: bool) -> RunSumSpec:
            chunks, columns = tile_shape(width, config.tile)
            return RunSumSpec(
                width=width,
                grad_vector=bag_vector(width),
                table_vector=bag_vector(width),
                accumulate=key.update != "gradient",
                chunk=config.chunk,
                unroll=config.unroll,
                tile_chunks=chunks,
                tile_columns=columns,
                chained=chained,
                scaled=scaled,
                descend=key.update != "gradient",
                adaptive=key.update == "rowwise_adagrad",
            )

        def summing(grad: str, scaled: bool, dependent: bool) -> Variant:
            tiles = tuple(tile(width, scaled) for width in key.widths)
            spec = TableRunsSpec(tiles, getattr(tl, grad), getattr(tl, key.table), chained)
            return Variant(sum_table_runs, (words,), spec, config.warps, dependent)

        words, ints, floats = (pointer(dtype, 1) for dtype in ("int64", "int32", "float32"))
        lining_up = LineUpSpec(_LINED_UP, key.pooling == "mean", key.pooling == "weighted")
        found = {
            "line_up": Variant(line_up, (ints, words, ints, floats, words, floats), lining_up, warps=8),
            "sum": summing(key.table, scaled=key.pooling != "sum", dependent=False),  # it follows a copy
            "join": summing("float32", scaled=False, dependent=chained),
        }
        if key.pooling == "weighted":
            spec = _dot_spec(key, config)
            rows = pointer(key.table, spec.vector)
            found["dot"] = Variant(dot_rows, (ints, ints, rows, rows, pointer(key.table, 1)), spec, config.warps)
        return found

    def __init__(self, key: BagBackwardKey, config: BagConfig, device: Device) -> None:
        self._launches = {name: build(variant, device) for name, variant in self.variants(key, config, device).items()}
        self._key, self._config = key, config
        self._tile_entries = [config.chunk * tile_shape(width, config.tile)[0] for width in key.widths]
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
        levels, grids, scratch = [], [], []  # the records hold only addresses, so `scratch` holds the memory
        while runs:
            scratch.append(entries.new_empty(sum(map(self._scratch_bytes, runs)), dtype=torch.uint8))
            records, programs, runs = self._level(runs, scratch[-1].data_ptr())
            levels.append(records)
            grids.append(programs)
        launch = self._launches["sum"]
        for records, uploaded, programs in zip(levels, upload(levels, entries.device), grids, strict=True):
            launch(programs, 1, (uploaded,), len(records), step.lr, step.eps)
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
        runs = []
        for index, (table, span, grad) in enumerate(zip(tables, listing.spans, grads, strict=True)):
            if table is not None and grad is not None:
                width, itemsize, vector = table.shape[1], table.itemsize, bag_vector(table.shape[1])
                stride = grad.stride(0) // vector
                runs.append(
                    Runs(
                        kind=self._key.widths.index(width_class(width)),
                        table=table.data_ptr() - span.first_key * width * itemsize,
                        state=states[index].data_ptr() - span.first_key * _FP32_BYTES if states else 0,
                        width=width,
                        entry_count=span.id_count,
                        entries=entries.data_ptr() + span.first_id * _ENTRY_BYTES,
                        scales=0 if scales is None else scales.data_ptr() + span.first_id * _FP32_BYTES,
                        grad=grad.data_ptr() - span.first_bag * stride * vector * itemsize,
                        grad_stride=stride,
                    )
                )
        return runs

    def _sides(self, runs: Runs) -> int:
        """Two for each boundary between chunks."""
        return 2 * ((runs.entry_count - 1) // self._config.chunk)

    def _scratch_bytes(self, runs: Runs) -> int:
        size = self._sides(runs) * (_ENTRY_BYTES + runs.width * _FP32_BYTES)
        return size + -size % VECTOR_BYTES

    def _level(self, all_runs: list[Runs], scratch: int) -> tuple[list[tuple[int, ...]], int, list[Runs]]:
        """The records and the grid of one launch, and what it leaves for the next."""
        records: list[tuple[int, ...]] = []
        programs, left = 0, []
        for runs in all_runs:
            kind, table, state, width, count = runs[:5]
            sides = self._sides(runs)
            partials = scratch + sides * _ENTRY_BYTES
            records.append((programs, *runs, scratch, partials))
            if sides:
                left.append(Runs(kind, table, state, width, sides, scratch, 0, partials, width // bag_vector(width)))
            programs += -(-count // self._tile_entries[kind])
            scratch += self._scratch_bytes(runs)
        return records, programs, left
