"""Launch the forward of a group of tables: list their ids, then pool them."""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from tuned_kernels.kernels.bag_list import ListRecord, ListSpec, list_ids
from tuned_kernels.kernels.bag_pool import PoolRecord, PoolSpec, PoolTile, pool_bags
from tuned_kernels.launchers.bags import Bags, Listing, Span, lay_out, tile_shape
from tuned_kernels.launchers.build import Variant, build
from tuned_kernels.launchers.device import Device
from tuned_kernels.launchers.keys import BagConfig, BagForwardKey
from tuned_kernels.launchers.layout import bag_vector, pointer, width_class
from tuned_kernels.launchers.records import upload

_ALL_SOUND = (1, 1)  # the verdicts on the offsets and on the ids, which travel with the records
_LISTED = 512  # ids for each program


class BagForward:
    @staticmethod
    def variants(key: BagForwardKey, config: BagConfig, device: Device) -> dict[str, Variant]:
        chained, table = device.chains_launches, getattr(tl, key.table)
        mean, weighted = key.pooling == "mean", key.pooling == "weighted"
        listing = ListSpec(_LISTED, getattr(tl, key.ids), table if weighted else None, chained)
        tiles = tuple(PoolTile(*tile_shape(width, config.tile), bag_vector(width)) for width in key.widths)
        pooling = PoolSpec(tiles, table, mean, weighted, config.unroll, chained)
        words, ints, floats = (pointer(dtype, 1) for dtype in ("int64", "int32", "float32"))
        return {
            "list": Variant(list_ids, (words, words, ints, ints, floats, ints), listing, warps=4),
            "pool": Variant(pool_bags, (words, ints, floats, ints), pooling, config.warps, chained),
        }

    def __init__(self, key: BagForwardKey, config: BagConfig, device: Device) -> None:
        variants = self.variants(key, config, device)
        self._list, self._pool = build(variants["list"], device), build(variants["pool"], device)
        self._key = key
        self._pooled_bags = [tile_shape(width, config.tile)[0] for width in key.widths]

    def run(self, tables: Sequence[Tensor], batches: Sequence[Bags]) -> tuple[list[Tensor], Listing, Tensor]:
        """The pooled rows, the listing, and two words that say whether the offsets and the ids are sound.

        Tables are dense and aligned, offsets and per-sample weights are dense, and some table has a bag.
        """
        outputs = [table.new_empty((bags.size, table.shape[1])) for table, bags in zip(tables, batches, strict=True)]
        spans = lay_out(tables, batches)
        list_records: list[int] = []
        pool_records: list[int] = []
        record_count = list_programs = pool_programs = 0
        for table, bags, span, pooled in zip(tables, batches, spans, outputs, strict=True):
            if size := bags.size:
                width = table.shape[1]
                kind = self._key.widths.index(width_class(width))
                list_records += _list_record(list_programs, bags, span)
                places = (span.first_key, pooled.data_ptr(), size, span.first_bag)
                pool_records += PoolRecord(pool_programs, kind, table.data_ptr(), span.rows, width, *places)
                record_count += 1
                list_programs += -(-max(span.id_count, size) // _LISTED)
                pool_programs += -(-size // self._pooled_bags[kind])
        verdicts, to_list, to_pool = upload([_ALL_SOUND, list_records, pool_records], tables[0].device)

        id_count, bag_count = spans[-1].ids.stop, spans[-1].bags.stop
        keys, owners, bounds = (
            verdicts.new_empty(size, dtype=torch.int32) for size in (id_count, id_count, 2 * bag_count)
        )
        scales = None
        if self._key.pooling != "sum":
            scales = keys.new_empty(bag_count if self._key.pooling == "mean" else id_count, dtype=torch.float32)
        self._list(list_programs, 1, (to_list, verdicts, keys, owners, scales, bounds), record_count)
        self._pool(pool_programs, 1, (to_pool, keys, scales, bounds), record_count)
        return outputs, Listing(keys, owners, scales, spans), verdicts


def _list_record(first_program: int, bags: Bags, span: Span) -> ListRecord:
    ids, offsets, size, padding_id, weights, stretched = bags
    first_key, rows, first_id, id_count, first_bag, _ = span
    listed = (ids.data_ptr(), ids.stride(0), id_count)
    bounded = (0, 0, 0) if offsets is None else (offsets.data_ptr(), offsets.itemsize // 4, offsets.shape[0])
    options = (size, stretched, 0 if weights is None else weights.data_ptr(), rows, padding_id)
    return ListRecord(first_program, *listed, *bounded, *options, first_key, first_id, first_bag)
