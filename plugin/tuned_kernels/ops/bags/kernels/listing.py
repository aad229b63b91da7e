"""Check the ids and offsets of many tables, and list them in the one form that the other kernels of bags read."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from tuned_kernels.ops.bags.kernels.records import Column, read_record
from tuned_kernels.runtime.dependent_launch import admit_next
from tuned_kernels.runtime.rows import at

NO_BAG = tl.constexpr(-1)  # of padding, and of ids after the last bag


@dataclass(frozen=True)
class ListSpec:
    tile: int
    ids: tl.dtype
    sample_weights: tl.dtype | None
    pdl: bool


class ListRecord(NamedTuple):
    """Tensors are given by their addresses."""

    first_program: Column
    ids: Column
    id_stride: Column
    id_count: Column
    offsets: Column
    offset_words: Column  # of 32 bits in each offset
    offset_count: Column  # 0 if all bags have one size
    bag_count: Column
    stretched: Column
    sample_weights: Column
    rows: Column
    padding_id: Column
    first_key: Column
    first_id: Column
    first_bag: Column


_FIELDS = tl.constexpr(len(ListRecord._fields))


@triton.jit
def list_ids(
    records: tl.tensor,
    verdicts: tl.tensor,
    keys: tl.tensor,
    owners: tl.tensor,
    scales: tl.tensor,
    bounds: tl.tensor,
    record_count: tl.int64,
    spec: tl.constexpr,
) -> None:
    """Write each id's sort key, bag and per-sample weight, and where each bag starts and ends in those lists.

    A program owns `tile` ids of one table, and the bags with the same numbers. Bad offsets clear the first word of
    `verdicts`, and make their bag empty. A bad id clears the second, and is listed as padding is: with no bag, and
    the key after the table's last row.
    """
    admit_next(spec.pdl)
    record = read_record(records, record_count, _FIELDS)
    program, ids, id_stride, count, offsets, offset_words, offset_count, bag_count, stretched = record[:9]
    sample_weights, rows, padding_id, first_key, first_id, first_bag = record[9:]
    numbers = program * spec.tile + tl.arange(0, spec.tile)
    bag_size = tl.where(offset_count == 0, count.to(tl.int32) // bag_count.to(tl.int32), count.to(tl.int32))

    if program * spec.tile < bag_count:
        begin = _bag_start(numbers, offsets, offset_words, offset_count, bag_size, count)
        end = _bag_start(numbers + 1, offsets, offset_words, offset_count, bag_size, count)
        if stretched != 0:
            begin = tl.where(numbers == 0, tl.minimum(begin, 0), begin)
            end = tl.where(numbers == bag_count - 1, tl.maximum(end, count), end)
        sound = (begin >= 0) & (begin <= end) & (end <= count) & ((numbers > 0) | (begin == 0))
        tl.store(verdicts + 0 * numbers, 0, (numbers < bag_count) & ~sound)
        tl.store(bounds + 2 * (first_bag + numbers), tl.where(sound, first_id + begin, 0), numbers < bag_count)
        tl.store(bounds + 2 * (first_bag + numbers) + 1, tl.where(sound, first_id + end, 0), numbers < bag_count)

    if offset_count == 0:
        bags = numbers // tl.maximum(bag_size, 1)
    else:
        searched = tl.where(stretched != 0, bag_count, offset_count).to(tl.int32)
        bags = _last_at_or_before(numbers, at(offsets, tl.int32), offset_words.to(tl.int32), searched)
    present, listed = numbers < count, first_id + numbers
    given = tl.load(at(ids, spec.ids) + numbers * id_stride, present, 0).to(tl.int64)
    known = (given >= 0) & (given < rows)
    counted = known & (given != padding_id) & (bags < bag_count)
    tl.store(verdicts + 1 + 0 * numbers, 0, ~known)
    tl.store(keys + listed, first_key + tl.where(counted, given, rows), present)
    tl.store(owners + listed, tl.where(counted, first_bag + bags, NO_BAG), present)
    if spec.sample_weights is not None:
        weights = tl.load(at(sample_weights, spec.sample_weights) + numbers, present & counted, 0.0)
        tl.store(scales + listed, weights.to(tl.float32), present)


@triton.jit
def _bag_start(
    bags: tl.tensor,
    offsets: tl.tensor,
    offset_words: tl.int64,
    offset_count: tl.int64,
    bag_size: tl.int32,
    count: tl.int64,
) -> tl.tensor:
    """A bag's offset, of either dtype; or where it has none, its place among bags of one size."""
    given = bags < offset_count
    if offset_words == 1:
        start = tl.load(at(offsets, tl.int32) + bags, given).to(tl.int64)
    else:
        start = tl.load(at(offsets, tl.int64) + bags, given)
    return tl.where(given, start, tl.minimum(bags.to(tl.int64) * bag_size, count))


@triton.jit
def _last_at_or_before(positions: tl.tensor, offsets: tl.tensor, words: tl.int32, count: tl.int32) -> tl.tensor:
    """By bisection over the offsets' low words, which are all there is to a sound one. The first counts as 0."""
    found = tl.zeros(positions.shape, tl.int32)
    while count > 1:
        half = count >> 1
        found += tl.where(tl.load(offsets + (found + half).to(tl.int64) * words) <= positions, half, 0)
        count -= half
    return found
