"""The records of a backward of bags. A level sums the runs, or the partial sums that the level before has left.

A step of many small tables is bound by the host, so all tables and levels are worked out at once, in arrays.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tuned_kernels.ops.bags.batches import BAG_VECTOR, Span, tiles_for
from tuned_kernels.ops.bags.kernels.backward import RunsRecord
from tuned_kernels.ops.bags.keys import BagConfig

_ENTRY_BYTES, _FP32_BYTES = 8, 4

# A table, its optimizer state, its bags' gradient, and that gradient's stride in vectors.
Source = tuple[Tensor, Tensor | None, Tensor, int, Span]


def plan_levels(
    sources: Sequence[Source], entries: Tensor, scales: Tensor | None, classes: tuple[int, ...], config: BagConfig
) -> tuple[NDArray[np.int64], list[int], Tensor]:
    """Return the records by level, table and field, and each level's number of programs.

    The records point into the third result, which the caller must keep until it has launched every level.
    """
    described = [
        (table.data_ptr(), 0 if state is None else state.data_ptr(), grad.data_ptr(), stride, table.shape[1], *span)
        for table, state, grad, stride, span in sources
    ]
    tables, states, grads, strides, widths, first_keys, _, first_ids, counts, first_bags, _ = np.array(described).T
    kinds, tile_chunks = tiles_for(tuple(widths.tolist()), classes, config.tile)
    itemsize, vectors = sources[0][0].itemsize, np.gcd(widths, BAG_VECTOR)

    chunks, counts = _shrinking(counts, config)
    programs = -(-counts[:-1] // (chunks * tile_chunks))
    # A side is an entry and its partial sums. Sides come in pairs, and a pair fills whole vectors.
    sizes = counts[1:] * (_ENTRY_BYTES + (widths + widths % 2) * _FP32_BYTES)
    ends = sizes.cumsum().reshape(sizes.shape)
    scratch = entries.new_empty(int(ends[-1, -1]), dtype=torch.uint8)

    records = np.zeros((*sizes.shape, len(RunsRecord._fields)), np.int64)
    field = RunsRecord._make(records.transpose(2, 0, 1))
    field.first_program[:] = programs.cumsum(1) - programs
    field.kind[:], field.width[:], field.entry_count[:] = kinds, widths, counts[:-1]
    field.table[:] = tables - first_keys * widths * itemsize
    field.state[:] = states - first_keys * _FP32_BYTES
    field.next_entries[:] = scratch.data_ptr() + ends - sizes
    field.partials[:] = field.next_entries + counts[1:] * _ENTRY_BYTES
    field.entries[0], field.entries[1:] = entries.data_ptr() + first_ids * _ENTRY_BYTES, field.next_entries[:-1]
    field.grad[0], field.grad[1:] = grads - first_bags * strides * vectors * itemsize, field.partials[:-1]
    field.grad_stride[0], field.grad_stride[1:] = strides, widths // vectors
    if scales is not None:
        field.scales[0] = scales.data_ptr() + first_ids * _FP32_BYTES
    return records, programs.sum(1).tolist(), scratch


def _shrinking(first: NDArray[np.int64], config: BagConfig) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return each level's chunk, and its entries of each table, then a row of zeros. A boundary leaves two sides."""
    chunks: list[list[int]] = []
    counts, most = [first], int(first.max())
    while most:
        chunk = config.join_chunk if chunks else config.chunk
        chunks.append([chunk])
        counts.append(np.maximum(counts[-1] - 1, 0) // chunk * 2)
        most = (most - 1) // chunk * 2
    return np.array(chunks), np.array(counts)
