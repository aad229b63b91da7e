"""`tuned-kernels report`: set the ranks' reports side by side, and judge whether the freeze held. Imports no torch."""

import itertools
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from rich.console import Console
from rich.table import Column, Table

from tuned_kernels.cli import rank_files
from tuned_kernels.cli.rank_files import RankFile
from tuned_kernels.reporting.ranks import extent, list_ranks, name_ranks

_AGREED = ("world_size", "backend", "frozen_at_step", "table_digest")
_COUNTS = ("tunings", "tunings_after_freeze", "compiles_after_freeze", "misses")
_HEADINGS = (
    "ranks",
    "of",
    "backend",
    "frozen\nat step",
    "table",
    "tunings",
    "late\ntunings",
    "late\ncompiles",
    "misses",
)
_MOST_ROWS = 16
_LOG_WIDTH = 160  # where there is no terminal to ask

Label = TypeVar("Label", bound=Hashable)
Member = TypeVar("Member")


def run(folder: Path) -> None:
    """Exits with 1 if the ranks disagree, a rank's file is missing or unreadable, or a rank tuned after the freeze."""
    files, unreadable = rank_files.read_folder(folder)
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else _LOG_WIDTH)
    _show(console, _HEADINGS, _states(files))
    _show(console, ("ranks", "compiled after the freeze", "for argument", "times"), _recompiles(files))
    _show(console, ("ranks", "warning"), _texts((text, each.rank) for each in files for text in each.warnings))
    _show(console, ("ranks", "unreadable file"), _texts((reason, rank) for rank, reason in unreadable.items()))
    if faults := _faults(files, list(unreadable)):
        print("\n".join(f"FAILED: {fault}" for fault in faults))
        sys.exit(1)
    frozen = files[0].table_digest is not None
    print("The ranks agree, and nothing tuned after the freeze." if frozen else "No rank has reached the freeze.")


def _faults(files: list[RankFile], unreadable: list[int]) -> list[str]:
    world_size = max((each.world_size for each in files), default=0)
    ranks_at_fault = {
        "there is no file of": set(range(world_size)) - {each.rank for each in files} - set(unreadable),
        "there is an unreadable file of": set(unreadable),
        "kernels tuned after the freeze on": {each.rank for each in files if each.tunings_after_freeze},
    }
    faults = [f"{fault} {name_ranks(ranks)}" for fault, ranks in ranks_at_fault.items() if ranks]
    for field in _AGREED:
        camps = _grouped((getattr(each, field), each.rank) for each in files)
        if minorities := sorted(camps.values(), key=len, reverse=True)[1:]:
            hint = "; some files may be an earlier job's" if field == "world_size" else ""
            faults.append(f"{field} differs on {name_ranks(itertools.chain(*minorities))}{hint}")
    return faults


def _states(files: list[RankFile]) -> list[list[str]]:
    """Counts differ between healthy ranks, so a row gives their range."""
    groups = _grouped(
        ((tuple(getattr(each, field) for field in _AGREED), each.tunings_after_freeze > 0), each) for each in files
    )
    return [
        [
            list_ranks(each.rank for each in group),
            *("-" if value is None else str(value) for value in agreed),
            *(extent([getattr(each, field) for each in group]) for field in _COUNTS),
        ]
        for (agreed, _), group in groups.items()
    ]


def _recompiles(files: list[RankFile]) -> list[list[str]]:
    groups = _grouped(
        ((each.kernel, each.argument), (file.rank, each.count)) for file in files for each in file.recompiles
    )
    return [
        [list_ranks(rank for rank, _ in group), *cause, extent([count for _, count in group])]
        for cause, group in groups.items()
    ]


def _texts(texts_and_ranks: Iterable[tuple[str, int]]) -> list[list[str]]:
    return [[list_ranks(ranks), text] for text, ranks in _grouped(texts_and_ranks).items()]


def _grouped(pairs: Iterable[tuple[Label, Member]]) -> dict[Label, list[Member]]:
    groups = defaultdict(list)
    for label, member in pairs:
        groups[label].append(member)
    return groups


def _show(console: Console, headings: Sequence[str], rows: list[list[str]]) -> None:
    if not rows:
        return
    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
    for row in rows[:_MOST_ROWS]:
        table.add_row(*map(_printable, row))
    console.print(table, f"and {len(rows) - _MOST_ROWS} more rows\n" if rows[_MOST_ROWS:] else "")


def _printable(text: str) -> str:
    """A terminal would obey an escape sequence."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
