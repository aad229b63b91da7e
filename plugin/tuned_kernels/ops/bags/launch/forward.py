"""Launch the forward of a group of tables: list their ids, then pool them."""

from collections.abc import Sequence

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from tuned_kernels.ops.bags import inputs
from tuned_kernels.ops.bags.batches import Bags, Listing, Span, lay_out, tile_for, tiles_for
from tuned_kernels.ops.bags.kernels.listing import ListRecord, ListSpec, list_ids
from tuned_kernels.ops.bags.kernels.pooling import PoolRecord, PoolSpec, pool_bags
from tuned_kernels.ops.bags.keys import BagConfig, BagForwardKey
from tuned_kernels.runtime.build import Launch, Variant
from tuned_kernels.runtime.device import Device
from tuned_kernels.runtime.layout import pointer
from tuned_kernels.runtime.uploads import first_programs, upload

_ALL_SOUND = np.ones(2, np.int64)  # the verdicts on the offsets and on the ids, which travel with the records
_LISTED = 512  # ids for each program


class BagForward:
    @staticmethod
    def variants(key: BagForwardKey, config: BagConfig, device: Device) -> dict[str, Variant]:
        pdl, table = device.has_pdl, getattr(tl, key.table)
        mean, weighted = key.pooling == "mean", key.pooling == "weighted"
        listing = ListSpec(_LISTED, getattr(tl, key.ids), table if weighted else None, pdl)
        tiles = tuple(tile_for(width, config.tile) for width in key.widths)
        pooling = PoolSpec(tiles, table, mean, weighted, config.unroll, pdl)
        words, ints, floats = (pointer(dtype, 1) for dtype in ("int64", "int32", "float32"))
        return {
            "list": Variant(list_ids, (words, words, ints, ints, floats, ints), listing, warps=4),
            "pool": Variant(pool_bags, (words, ints, floats, ints), pooling, config.warps, pdl),
        }

    def __init__(self, key: BagForwardKey, config: BagConfig, device: Device, launches: dict[str, Launch]) -> None:
        self._list, self._pool = launches["list"], launches["pool"]
        self._key, self._config = key, config

    def run(self, tables: Sequence[Tensor], batches: Sequence[Bags]) -> tuple[list[Tensor], Listing]:
        """Return the pooled rows and the listing. Bad ids or offsets are an error, which `inputs.enforce` describes.

        Tables are dense and aligned, offsets and per-sample weights are dense, and some table has a bag.
        """
        widths, sizes = tuple([table.shape[1] for table in tables]), [bags.size for bags in batches]
        outputs = list(map(Tensor.new_empty, tables, sizes, widths))
        spans = lay_out(tables, batches)
        first_keys, rows, _, _, first_bags, _ = zip(*spans, strict=True)
        kinds, tile_bags = tiles_for(widths, self._key.widths, self._config.tile)
        firsts, pool_programs = first_programs([-(-size // tile) for size, tile in zip(sizes, tile_bags, strict=True)])
        pooling = PoolRecord(
            firsts, kinds, _addresses(tables), rows, widths, first_keys, _addresses(outputs), sizes, first_bags
        )
        listing, list_programs = _list_records(batches, spans)
        blocks = [_ALL_SOUND, *(np.array(fields, np.int64).T for fields in (listing, pooling))]  # table after table
        verdicts, to_list, to_pool = upload(blocks, tables[0].device)

        id_count, bag_count = spans[-1].ids.stop, spans[-1].bags.stop
        keys, owners, bounds = (
            verdicts.new_empty(size, dtype=torch.int32) for size in (id_count, id_count, 2 * bag_count)
        )
        scale_count = bag_count if self._key.pooling == "mean" else id_count
        scales = None if self._key.pooling == "sum" else keys.new_empty(scale_count, dtype=torch.float32)
        self._list(list_programs, 1, (to_list, verdicts, keys, owners, scales, bounds), len(tables))
        self._pool(pool_programs, 1, (to_pool, keys, scales, bounds), len(tables))
        inputs.enforce(verdicts, tables, batches)
        return outputs, Listing(keys, owners, scales, spans)


def _addresses(tensors: Sequence[Tensor | None]) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def _list_records(batches: Sequence[Bags], spans: Sequence[Span]) -> tuple[ListRecord, int]:
    """Return the records of `list_ids`, and its number of programs."""
    ids, offsets, sizes, padding_ids, weights, stretched, _ = zip(*batches, strict=True)
    first_keys, rows, first_ids, counts, first_bags, _ = zip(*spans, strict=True)
    firsts, grid = first_programs([-(-most // _LISTED) for most in map(max, counts, sizes)])
    records = ListRecord(
        first_program=firsts,
        ids=_addresses(ids),
        id_stride=[each.stride()[0] for each in ids],
        id_count=counts,
        offsets=_addresses(offsets),
        offset_words=[0 if each is None else each.itemsize // 4 for each in offsets],
        offset_count=[0 if each is None else each.numel() for each in offsets],
        bag_count=sizes,
        stretched=stretched,
        sample_weights=_addresses(weights),
        rows=rows,
        padding_id=padding_ids,
        first_key=first_keys,
        first_id=first_ids,
        first_bag=first_bags,
    )
    return records, grid
