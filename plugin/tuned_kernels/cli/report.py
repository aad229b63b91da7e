"""`tuned-kernels report` sets the ranks' reports side by side, and judges whether the freeze held, without torch."""

import itertools
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tuned_kernels.cli.errors import CommandError
from tuned_kernels.reporting.columns import tabulate
from tuned_kernels.reporting.ranks import extent, list_ranks, name_ranks
from tuned_kernels.reporting.report import Report, read

_FILE_NAME = re.compile(r"rank-(0|[1-9][0-9]*)\.json")
# The fields in which all ranks must agree, and then those in which they may differ, each with its column's heading.
_AGREED = {"world_size": "of", "backend": "backend", "frozen_at_step": "frozen at", "table_digest": "table"}
_COUNTS = {
    "tunings": "tunings",
    "tunings_after_freeze": "late tunings",
    "compiles_after_freeze": "late compiles",
    "misses": "misses",
}
_MOST_ROWS = 16


def run(folder: Path) -> None:
    """Exit with 1 if the ranks disagree, a rank's file is missing or unreadable, or a rank tuned after the freeze."""
    reports, unreadable = _read_folder(folder)
    _show(("ranks", *_AGREED.values(), *_COUNTS.values()), _states(reports))
    _show(("ranks", "compiled after the freeze", "for argument", "times"), _recompiles(reports))
    _show(("ranks", "warning"), _texts((text, each.rank) for each in reports for text in each.warnings))
    _show(("ranks", "unreadable file"), _texts((reason, rank) for rank, reason in unreadable.items()))
    if faults := _faults(reports, set(unreadable)):
        print("\n".join(f"FAILED: {fault}" for fault in faults))
        sys.exit(1)
    frozen = reports[0].table_digest is not None
    print("The ranks agree, and nothing tuned after the freeze." if frozen else "No rank has reached the freeze.")


def _read_folder(folder: Path) -> tuple[list[Report], dict[int, str]]:
    """Return the reports in the order of their ranks, and the reason for each rank whose file cannot be read."""
    try:
        paths = {int(match[1]): path for path in folder.iterdir() if (match := _FILE_NAME.fullmatch(path.name))}
    except OSError as error:
        raise CommandError(f"the folder {folder} cannot be read: {error.strerror}") from None
    if not paths:
        raise CommandError(f"{folder} holds no rank-N.json; a job writes them to the folder of its setting report")
    reports, unreadable = [], {}
    for rank in sorted(paths):
        try:
            reports.append(read(paths[rank]))
        except Exception as error:
            unreadable[rank] = getattr(error, "strerror", None) or str(error)
    return reports, unreadable


def _faults(reports: list[Report], unreadable: set[int]) -> list[str]:
    world_size = max((each.world_size for each in reports), default=0)
    ranks_at_fault = {
        "there is no file of": set(range(world_size)) - {each.rank for each in reports} - unreadable,
        "there is an unreadable file of": unreadable,
        "kernels tuned after the freeze on": {each.rank for each in reports if each.tunings_after_freeze},
    }
    faults = [f"{fault} {name_ranks(ranks)}" for fault, ranks in ranks_at_fault.items() if ranks]
    for field in _AGREED:
        camps = _grouped((getattr(each, field), each.rank) for each in reports)
        if minorities := sorted(camps.values(), key=len, reverse=True)[1:]:
            hint = "; some files may be an earlier job's" if field == "world_size" else ""
            faults.append(f"{field} differs on {name_ranks(itertools.chain(*minorities))}{hint}")
    return faults


def _states(reports: list[Report]) -> list[list[str]]:
    """Ranks that agree share a row. Counts differ between healthy ranks, so the row gives their range."""
    groups = _grouped(
        ((tuple(getattr(each, field) for field in _AGREED), each.tunings_after_freeze > 0), each) for each in reports
    )
    return [
        [
            list_ranks(each.rank for each in group),
            *("-" if value is None else str(value) for value in agreed),
            *(extent([getattr(each, field) for each in group]) for field in _COUNTS),
        ]
        for (agreed, _), group in groups.items()
    ]


def _recompiles(reports: list[Report]) -> list[list[str]]:
    groups = _grouped(
        ((each["kernel"], each["argument"]), (report.rank, each["count"]))
        for report in reports
        for each in report.recompiles
    )
    return [
        [list_ranks(rank for rank, _ in group), *cause, extent([count for _, count in group])]
        for cause, group in groups.items()
    ]


def _texts(texts_and_ranks: Iterable[tuple[str, int]]) -> list[list[str]]:
    return [[list_ranks(ranks), text] for text, ranks in _grouped(texts_and_ranks).items()]


def _grouped(labels_and_members: Iterable[tuple[Any, Any]]) -> dict[Any, list[Any]]:
    groups: dict[Any, list[Any]] = {}
    for label, member in labels_and_members:
        groups.setdefault(label, []).append(member)
    return groups


def _show(headings: Sequence[str], rows: list[list[str]]) -> None:
    more = f"  and {len(rows) - _MOST_ROWS} more rows\n\n" if rows[_MOST_ROWS:] else ""
    print(tabulate(headings, rows[:_MOST_ROWS]), end=more)
