"""Launch the embedding backward: sort the tokens, then sum their runs level by level."""

from dataclasses import replace

import torch
import triton
from torch import Tensor

from tuned_kernels.ops.embeddings.kernels.run_sum import RunSumSpec, sum_runs
from tuned_kernels.ops.embeddings.kernels.token_sort import SortSpec, merge_blocks, sort_blocks
from tuned_kernels.ops.embeddings.keys import EmbeddingConfig, EmbeddingKey
from tuned_kernels.runtime.build import Launch, Variant
from tuned_kernels.runtime.device import Device
from tuned_kernels.runtime.layout import VECTOR_BYTES, RowReader, dense_layout, pointer, vector_for

_ENTRIES = ("int64", 8)


def _merge_tile(config: EmbeddingConfig, device: Device) -> int:
    """Two searches for each of a program's threads."""
    return config.sort_block * config.fan_in if device.interpreted else 512 // config.fan_in


class EmbeddingBackward:
    @staticmethod
    def variants(key: EmbeddingKey, config: EmbeddingConfig, device: Device) -> dict[str, Variant]:
        pdl = device.has_pdl
        sort_spec = SortSpec(config.sort_block, 1, pdl)
        merge_spec = SortSpec(_merge_tile(config, device), config.fan_in, pdl)
        spec = RunSumSpec(
            width=key.width,
            grad_vector=vector_for(key.width, key.grad),
            table_vector=key.table_vector,
            accumulate=key.accumulate,
            chunk=config.chunk,
            unroll=config.unroll,
            tile_chunks=config.tile_chunks,
            tile_columns=config.tile_columns,
            pdl=pdl,
        )

        def summing(grad: str) -> Variant:
            vector = vector_for(key.width, grad)
            table, partials = pointer(key.table, key.table_vector), ("float32", VECTOR_BYTES)
            pointers = (_ENTRIES, pointer(grad, vector), table, _ENTRIES, partials)
            return Variant(sum_runs, pointers, replace(spec, grad_vector=vector), config.warps, pdl)

        return {
            "sort": Variant(
                sort_blocks, (pointer(key.ids, 1), _ENTRIES), sort_spec, warps=max(config.sort_block // 32, 1)
            ),
            "merge": Variant(merge_blocks, (_ENTRIES, _ENTRIES), merge_spec, warps=8, pdl=pdl),
            "sum": summing(key.grad),
            "join": summing("float32"),
        }

    def __init__(self, key: EmbeddingKey, config: EmbeddingConfig, device: Device, launches: dict[str, Launch]) -> None:
        self._sort, self._merge, self._sum, self._join = (launches[name] for name in ("sort", "merge", "sum", "join"))
        self._key, self._config = key, config
        self._merge_tile = _merge_tile(config, device)
        self._read_grad = RowReader(key.width, key.grad, vector_for(key.width, key.grad)).read
        self._partials_layout = dense_layout(key.width, vector_for(key.width, "float32"))
        self._column_tiles = triton.cdiv(key.width, config.tile_columns)

    def run(self, table: Tensor, ids: Tensor, grad: Tensor, first_id: int, padding_id: int) -> Tensor:
        """Add `grad` into the rows of `table`, which holds the ids from `first_id` on, and return it. None is empty."""
        width, config = self._key.width, self._config
        table_stride = table.stride(0) // self._key.table_vector
        grad, layout = self._read_grad(grad)
        entries: Tensor | None = self._sorted_entries(ids.contiguous(), first_id, table.shape[0], padding_id)
        source: Tensor | None = grad
        count, launch = ids.numel(), self._sum
        while count:
            chunks = -(-count // config.chunk)
            sides = 2 * (chunks - 1)
            next_entries = table.new_empty(sides, dtype=torch.int64) if sides else None
            partials = table.new_empty(sides * width, dtype=torch.float32) if sides else None
            programs = -(-chunks // config.tile_chunks) * self._column_tiles
            launch(programs, 1, (entries, source, table, next_entries, partials), layout, table_stride, count)
            entries, source, layout, count, launch = next_entries, partials, self._partials_layout, sides, self._join
        return table

    def _sorted_entries(self, ids: Tensor, first_id: int, table_rows: int, padding_id: int) -> Tensor:
        count, block_size = ids.numel(), self._config.sort_block
        entries = ids.new_empty(count, dtype=torch.int64)
        self._sort(-(-count // block_size), 1, (ids, entries), count, first_id, table_rows, padding_id)
        while block_size < count:
            merged = torch.empty_like(entries)
            self._merge(-(-count // self._merge_tile), 1, (entries, merged), count, block_size)
            entries, block_size = merged, block_size * self._config.fan_in
        return entries
