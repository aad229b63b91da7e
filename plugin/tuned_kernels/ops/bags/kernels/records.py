"""One launch for many tables. Each table has a record of int64 fields, the first of which is its first program.

A program belongs to one table, so it loads that table's addresses and sizes once, as scalars.
"""

from typing import Any, TypeAlias

import triton
import triton.language as tl

Column: TypeAlias = Any  # on the host, a field of all the tables at once: a sequence or an array of integers

_SEARCHED = tl.constexpr(32)  # records at a time: one for each lane, so that no warp waits for another


@triton.jit
def read_record(records: tl.tensor, record_count: tl.int64, fields: tl.constexpr) -> tl.tuple:
    """This program's number among those of its table, then the other fields of that table's record."""
    program = tl.program_id(0)
    begun = tl.zeros((_SEARCHED,), tl.int32)
    for first in range(0, record_count, _SEARCHED):
        numbers = first + tl.arange(0, _SEARCHED)
        begun += (tl.load(records + numbers * fields, numbers < record_count, 2**31) <= program).to(tl.int32)
    record = records + (tl.sum(begun) - 1) * fields
    values = (program - tl.load(record).to(tl.int32),)
    for field in tl.static_range(1, fields):
        values += (tl.load(record + field),)
    return values
