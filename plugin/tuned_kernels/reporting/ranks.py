"""How messages and tables write a list of ranks."""

import itertools
from collections.abc import Iterable

_MOST_SPANS = 8


def name_ranks(ranks: Iterable[int]) -> str:
    """Return a text such as "rank 1", "ranks 1, 2" or "ranks 0-3, 6", which stays short for a job of any size."""
    ranks = set(ranks)
    return f"rank{'s' if len(ranks) > 1 else ''} {list_ranks(ranks)}"


def list_ranks(ranks: Iterable[int]) -> str:
    """Return the numbers alone. Three or more in a row become a span."""
    spans: list[list[int]] = []
    for _, pairs in itertools.groupby(enumerate(sorted(set(ranks))), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        spans += [run] if len(run) > 2 else [[rank] for rank in run]
    more = f" and {sum(map(len, spans[_MOST_SPANS:]))} more" if spans[_MOST_SPANS:] else ""
    return ", ".join(map(extent, spans[:_MOST_SPANS])) + more


def extent(numbers: list[int]) -> str:
    """Return "2-5" for numbers from 2 to 5, and "2" if all of them are 2."""
    least, most = min(numbers), max(numbers)
    return str(least) if least == most else f"{least}-{most}"
