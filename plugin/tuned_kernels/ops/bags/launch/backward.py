"""Launch the backward of a group of tables: one sort for all, then their runs, level by level."""

import functools
import math
from collections.abc import Sequence
from itertools import accumulate

import torch
import triton.language as tl
from torch import Tensor

from tuned_kernels.ops.bags.batches import Dotted, Listing, Step, bag_vector, tile_for
from tuned_kernels.ops.bags.kernels.backward import (
    LineUpSpec,
    TableRunsSpec,
    dot_rows,
    line_up,
    sum_table_runs,
)
from tuned_kernels.ops.bags.keys import BagBackwardKey, BagConfig
from tuned_kernels.ops.bags.launch.levels import Source, plan_levels
from tuned_kernels.ops.embeddings.kernels.run_sum import RunSumSpec
from tuned_kernels.runtime.build import Launch, Variant
from tuned_kernels.runtime.device import Device
from tuned_kernels.runtime.layout import VECTOR_BYTES, RowReader, aligned, pointer
from tuned_kernels.runtime.uploads import upload

_LINED_UP = 1024  # entries for each program
_DOT_TILES = 4  # `dot_rows` has no loop, so it keeps its loads in flight with a larger tile


class BagBackward:
    @staticmethod
    def variants(key: BagBackwardKey, config: BagConfig, device: Device) -> dict[str, Variant]:
        pdl = device.has_pdl

        def tile(width: int, chunk: int, scaled: bool) -> RunSumSpec:
            shape = tile_for(width, config.tile)
            return RunSumSpec(
                width=width,
                grad_vector=shape.vector,
                table_vector=shape.vector,
                accumulate=key.update != "gradient",
                chunk=chunk,
                unroll=config.unroll,
                tile_chunks=shape.rows,
                tile_columns=shape.columns,
                pdl=pdl,
                burst=config.burst,
                scaled=scaled,
                descend=key.update != "gradient",
                adaptive=key.update == "rowwise_adagrad",
                stochastic=key.update != "gradient" and key.table != "float32",
            )

        def summing(grad: str, chunk: int, scaled: bool, launch_pdl: bool) -> Variant:
            tiles = tuple(tile(width, chunk, scaled) for width in key.widths)
            spec = TableRunsSpec(tiles, getattr(tl, grad), getattr(tl, key.table))
            return Variant(sum_table_runs, (words, floats, words), spec, config.warps, launch_pdl)

        words, ints, floats = (pointer(dtype, 1) for dtype in ("int64", "int32", "float32"))
        lining_up = LineUpSpec(_LINED_UP, key.pooling == "mean", key.pooling == "weighted")
        found = {
            "line_up": Variant(line_up, (ints, words, ints, floats, words, floats), lining_up, warps=8),
            "sum": summing(key.table, config.chunk, scaled=key.pooling != "sum", launch_pdl=False),  # it follows a copy
            "join": summing("float32", config.join_chunk, scaled=False, launch_pdl=pdl),
        }
        if key.pooling == "weighted":
            spec = tile_for(key.widths[0], _DOT_TILES * config.tile)
            rows = pointer(key.table, spec.vector)
            found["dot"] = Variant(dot_rows, (ints, ints, rows, rows, pointer(key.table, 1)), spec, config.warps)
        return found

    def __init__(self, key: BagBackwardKey, config: BagConfig, device: Device, launches: dict[str, Launch]) -> None:
        self._key, self._config, self._launches = key, config, launches
        self._reader = functools.cache(lambda width: RowReader(width, key.table, bag_vector(width)))

    def run(
        self, listing: Listing, grads: Sequence[Tensor | None], step: Step | None = None, dotted: Dotted | None = None
    ) -> tuple[Sequence[Tensor | None], Sequence[Tensor] | None, Tensor | None]:
        """Take an optimizer's step in place or, if the key asks for none, make the tables' dense gradients.

        It returns the tables or their gradients, Adagrad's states, and the per-sample weights' gradient. A table whose
        entry of `grads` is None is left out. The step's tables and states are dense and aligned.
        """
        tables, states, _, _, rates, seed = step or (self._zeros(listing, grads), None, 0.0, 0.0, None, None)
        sources: list[Source] = [
            (table, states[index] if states else None, *self._read(grad), span)
            for index, (table, grad, span) in enumerate(zip(tables, grads, listing.spans, strict=True))
            if table is not None and grad is not None and span.id_count
        ]
        if sources:
            entries, scales = self._line_up(listing)  # first, so that the GPU works while the records are made
            levels, grids, _scratch = plan_levels(sources, entries, scales, self._key.widths, self._config)
            for level, records in enumerate(upload(list(levels), entries.device)):
                self._launches["join" if level else "sum"](grids[level], 1, (records, rates, seed), len(sources))
        return tables, states, self._dots(listing, *dotted) if dotted else None

    def _zeros(self, listing: Listing, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Return a zeroed gradient for each table whose output has one, all from one buffer, which one launch fills."""
        pairs = zip(listing.spans, grads, strict=True)
        shapes = [None if grad is None else (span.rows, grad.shape[1]) for span, grad in pairs]
        sizes = (math.prod(shape) if shape else 0 for shape in shapes)
        *starts, end = accumulate((size + -size % VECTOR_BYTES for size in sizes), initial=0)
        buffer = listing.keys.new_zeros(end, dtype=getattr(torch, self._key.table))
        return [
            buffer.as_strided(shape, (shape[1], 1), start) if shape else None
            for shape, start in zip(shapes, starts, strict=True)
        ]

    def _dots(self, listing: Listing, table: Tensor, grad: Tensor) -> Tensor:
        """Return the gradient of the per-sample weights of a group's only table."""
        spec, count = tile_for(self._key.widths[0], _DOT_TILES * self._config.tile), listing.spans[0].id_count
        grad, grad_stride = self._read(grad)
        dots = table.new_empty(count)
        tensors = (listing.keys, listing.owners, aligned(table), grad, dots)
        self._launches["dot"](-(-count // spec.rows), 1, tensors, table.shape[1] // spec.vector, grad_stride, count)
        return dots

    def _read(self, grad: Tensor) -> tuple[Tensor, int]:
        """Return the gradient, as a copy if its rows have gaps or start off a vector, and their stride in vectors."""
        grad, layout = self._reader(grad.shape[1]).read(grad)
        return grad, layout[0]

    def _line_up(self, listing: Listing) -> tuple[Tensor, Tensor | None]:
        # A radix sort: the embedding's merges cost each id hundreds of loads when there are millions.
        sorted_keys, order = listing.keys.sort(stable=True)
        count, entries = order.shape[0], torch.empty_like(order)
        scales = None if listing.scales is None else listing.scales.new_empty(count)
        tensors = (sorted_keys, order, listing.owners, listing.scales, entries, scales)
        self._launches["line_up"](-(-count // _LINED_UP), 1, tensors, count)
        return entries, scales
