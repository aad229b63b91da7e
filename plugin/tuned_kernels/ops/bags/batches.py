"""What the launchers of bags and their references take and give, for a group of tables."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

BAG_VECTOR = 4  # whatever the dtype, so that 16-bit rows and their fp32 sums are dealt to threads alike


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    vector: int  # elements that one aligned load takes


class Bags(NamedTuple):
    """The batch of one table."""

    ids: Tensor  # of one dimension, and empty if there are no bags
    offsets: Tensor | None  # None if all bags have one size; one more than there are bags if it has the last one's end
    size: int  # how many bags there are
    padding_id: int = -1
    sample_weights: Tensor | None = None
    stretched: bool = False  # the first bag starts and the last one ends with the ids, whatever the offsets say
    place: str = ""  # follows the arguments' names in an error, to tell the tables apart


class Span(NamedTuple):
    """One table's share of the numbers that run through its group."""

    first_key: int
    rows: int
    first_id: int
    id_count: int
    first_bag: int
    bag_count: int

    @property
    def ids(self) -> slice:
        return slice(self.first_id, self.first_id + self.id_count)

    @property
    def bags(self) -> slice:
        return slice(self.first_bag, self.first_bag + self.bag_count)


class Listing(NamedTuple):
    """All that backward needs to know of the ids, table after table."""

    keys: Tensor  # the table's first key plus the id; or plus its number of rows, for an id that gets no gradient
    owners: Tensor  # the number of the id's bag; or -1, likewise
    scales: Tensor | None  # a weighted sum's weight of each id, or a mean's of each bag
    spans: list[Span]


class Step(NamedTuple):
    """What an optimizer needs beside the gradients."""

    tables: Sequence[Tensor]
    states: Sequence[Tensor] | None  # row-wise Adagrad's sums of squares
    lr: float
    eps: float
    rates: Tensor  # those two in fp32 on the tables' device, where a CUDA graph reads them anew at each replay
    seed: Tensor  # one int64, from which a 16-bit table's rounding draws


class Dotted(NamedTuple):
    """The gradient of a per-sample weight is the dot product of a row of each of these."""

    table: Tensor
    grad: Tensor  # of the pooled bags


def bag_vector(width: int) -> int:
    return math.gcd(width, BAG_VECTOR)


@functools.cache
def width_class(width: int) -> int:
    """Return the greatest width that gets the same code as this one: as many columns, and loads of one size."""
    return max(1 << (width - 1).bit_length(), 16) - bag_vector(width) % BAG_VECTOR


def key_count(rows: int) -> int:
    """A table has a spare key, and the next one starts on a vector. So one sort of all keys keeps the tables apart."""
    return rows + BAG_VECTOR - rows % BAG_VECTOR


def lay_out(tables: Sequence[Tensor], batches: Sequence[Bags]) -> list[Span]:
    rows, counts = [table.shape[0] for table in tables], [bags.ids.numel() for bags in batches]
    return spans_for(rows, counts, [bags.size for bags in batches])


def spans_for(rows: Sequence[int], counts: Sequence[int], sizes: Sequence[int]) -> list[Span]:
    """Number the keys, ids and bags of tables that have so many rows, ids and bags."""
    first_keys, first_ids, first_bags = (accumulate(each, initial=0) for each in (map(key_count, rows), counts, sizes))
    return list(map(Span._make, zip(first_keys, rows, first_ids, counts, first_bags, sizes, strict=False)))


def tile_for(width: int, elements: int) -> Tile:
    """Return what a program holds of a table. Shorter loads mean fewer rows, since a thread keeps to one row."""
    columns, vector = 1 << (width - 1).bit_length(), bag_vector(width)
    return Tile(max(elements * vector // BAG_VECTOR // columns, 1), columns, vector)


@functools.cache
def tiles_for(widths: tuple[int, ...], classes: tuple[int, ...], tile: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return each table's kind, which is its width's place among a key's `classes`, and its tile's rows."""
    kinds = tuple(classes.index(width_class(width)) for width in widths)
    return kinds, tuple(tile_for(classes[kind], tile).rows for kind in kinds)
