"""Launch the backward of a group of tables: one sort for all, then their runs, level by level."""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from tuned_kernels.ops.bags.batches import Listing, Step, bag_vector, tile_shape
from tuned_kernels.ops.bags.kernels.backward import (
    DotSpec,
    LineUpSpec,
    TableRunsSpec,
    dot_rows,
    line_up,
    sum_table_runs,
)
from tuned_kernels.ops.bags.keys import BagBackwardKey, BagConfig
from tuned_kernels.ops.bags.launch.levels import Source, plan_levels
from tuned_kernels.ops.bags.launch.records import upload
from tuned_kernels.ops.embeddings.kernels.run_sum import RunSumSpec
from tuned_kernels.runtime.build import Launch, Variant
from tuned_kernels.runtime.device import Device
from tuned_kernels.runtime.layout import RowReader, pointer

_LINED_UP = 1024  # entries for each program
_DOT_TILES = 4  # `dot_rows` has no loop, so it keeps its loads in flight with a larger tile


def _dot_spec(key: BagBackwardKey, config: BagConfig) -> DotSpec:
    (width,) = key.widths
    return DotSpec(*tile_shape(width, _DOT_TILES * config.tile), bag_vector(width))


class BagBackward:
    @staticmethod
    def variants(key: BagBackwardKey, config: BagConfig, device: Device) -> dict[str, Variant]:
        pdl = device.has_pdl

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
                pdl=pdl,
                burst=config.burst,
                scaled=scaled,
                descend=key.update != "gradient",
                adaptive=key.update == "rowwise_adagrad",
            )

        def summing(grad: str, chunk: int, scaled: bool, dependent: bool) -> Variant:
            tiles = tuple(tile(width, chunk, scaled) for width in key.widths)
            spec = TableRunsSpec(tiles, getattr(tl, grad), getattr(tl, key.table), pdl)
            return Variant(sum_table_runs, (words,), spec, config.warps, dependent)

        words, ints, floats = (pointer(dtype, 1) for dtype in ("int64", "int32", "float32"))
        lining_up = LineUpSpec(_LINED_UP, key.pooling == "mean", key.pooling == "weighted")
        found = {
            "line_up": Variant(line_up, (ints, words, ints, floats, words, floats), lining_up, warps=8),
            "sum": summing(key.table, config.chunk, scaled=key.pooling != "sum", dependent=False),  # it follows a copy
            "join": summing("float32", config.join_chunk, scaled=False, dependent=pdl),
        }
        if key.pooling == "weighted":
            spec = _dot_spec(key, config)
            rows = pointer(key.table, spec.vector)
            found["dot"] = Variant(dot_rows, (ints, ints, rows, rows, pointer(key.table, 1)), spec, config.warps)
        return found

    def __init__(self, key: BagBackwardKey, config: BagConfig, device: Device, launches: dict[str, Launch]) -> None:
        self._launches = launches
        self._key, self._config = key, config
        self._readers: dict[int, RowReader] = {}

    def run(
        self,
        tables: Sequence[Tensor | None],
        listing: Listing,
        grads: Sequence[Tensor | None],
        step: Step,
        dotted: Tensor | None = None,
    ) -> tuple[Sequence[Tensor | None], list[Tensor] | None, Tensor | None]:
        """The tables, the states and, if their table is given as `dotted`, the per-sample weights' gradient."""
        self._sum(tables, listing, grads, step)
        return (
            tables,
            step.states,
            None if dotted is None or grads[0] is None else self._dots(dotted, listing, grads[0]),
        )

    def _sum(
        self, tables: Sequence[Tensor | None], listing: Listing, grads: Sequence[Tensor | None], step: Step
    ) -> None:
        """Write each touched row's gradient into `tables`, which hold zeros, or take the optimizer's step on them.

        Tables and states are dense and aligned. A table whose entry of `grads` is None is left out.
        """
        states: Sequence[Tensor | None] = step.states or [None] * len(tables)
        sources: list[Source] = [
            (table, state, *self._read(grad), span)
            for table, state, grad, span in zip(tables, states, grads, listing.spans, strict=True)
            if table is not None and grad is not None and span.id_count
        ]
        if not sources:
            return
        entries, scales = self._line_up(listing)  # first, so that the GPU works while the records are made
        levels = plan_levels(sources, entries, scales, self._key.widths, self._config)
        launch = self._launches["sum"]
        for records, programs in zip(upload(list(levels.records), entries.device), levels.grids, strict=True):
            launch(programs, 1, (records,), len(sources), step.lr, step.eps)
            launch = self._launches["join"]

    def _dots(self, table: Tensor, listing: Listing, grad: Tensor) -> Tensor:
        """The gradient of the per-sample weights of a group's only table, which is dense and aligned."""
        spec, count = _dot_spec(self._key, self._config), listing.spans[0].id_count
        grad, grad_stride = self._read(grad)
        dots = table.new_empty(count)
        tensors = (listing.keys, listing.owners, table, grad, dots)
        self._launches["dot"](-(-count // spec.tile_ids), 1, tensors, table.shape[1] // spec.vector, grad_stride, count)
        return dots

    def _read(self, grad: Tensor) -> tuple[Tensor, int]:
        """The gradient itself, unless its rows have gaps or start off a vector; and their stride in vectors."""
        width = grad.shape[1]
        if width not in self._readers:
            self._readers[width] = RowReader(width, self._key.table, bag_vector(width))
        grad, layout = self._readers[width].read(grad)
        return grad, layout[0]

    def _line_up(self, listing: Listing) -> tuple[Tensor, Tensor | None]:
        # A radix sort: the embedding's merges cost each id hundreds of loads when there are millions.
        sorted_keys, order = listing.keys.sort(stable=True)
        count, entries = order.shape[0], torch.empty_like(order)
        scales = None if listing.scales is None else listing.scales.new_empty(count)
        tensors = (sorted_keys, order, listing.owners, listing.scales, entries, scales)
        self._launches["line_up"](-(-count // _LINED_UP), 1, tensors, count)
        return entries, scales
