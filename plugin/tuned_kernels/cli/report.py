"""`tuned-kernels report` sets the ranks' reports side by side, and judges whether the freeze held, without torch."""

import itertools
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tuned_kernels.cli.errors import CommandError
from tuned_kernels.reporting.columns import tabulate
from tuned_kernels.reporting.folder import rank_files, run_folders
from tuned_kernels.reporting.ranks import extent, list_ranks, name_ranks
from tuned_kernels.reporting.report import Report, read

# The fields in which all ranks must agree, and then those in which they may differ, each with its column's heading.
_AGREED = {"world_size": "of", "backend": "backend", "frozen_at_step": "frozen at", "table_digest": "table"}
_COUNTS = {
    "tunings": "tunings",
    "tunings_after_freeze": "late tunings",
    "compiles_after_freeze": "late compiles",
    "misses": "misses",
}
_MOST_ROWS = 16


@dataclass
class _Run:
    name: str | None
    folder: Path  # where its first file lies
    reports: list[Report] = field(default_factory=list)
    unreadable: dict[int, str] = field(default_factory=dict)  # why, by rank

    @property
    def started_at(self) -> str:
        return min((each.started_at or "" for each in self.reports), default="")

    @property
    def updated_at(self) -> str:
        return max((each.updated_at or "" for each in self.reports), default="")


def run(folder: Path) -> None:
    """Exit with 1 if a run's ranks disagree, a rank's file is missing or unreadable, or a rank tuned after the freeze.

    Each run is judged alone. One that had ended before those of FOLDER/rank-N.json began is only listed.
    """
    runs = _read_runs(folder)
    began = min((each.started_at for each in runs if each.folder == folder), default="")
    judged = [each for each in runs if each.folder == folder or each.updated_at >= began]
    earlier = [each for each in reversed(runs) if each not in judged]
    _show(("earlier run, not judged", "last written"), [[str(each.folder), each.updated_at or "-"] for each in earlier])
    if len(judged) > 1:
        print(f"These are the files of {len(judged)} different runs, and each is judged alone.\n")
    verdicts: list[bool] = []
    for each in judged:
        print(end="\n" * bool(verdicts))
        verdicts.append(_judge(each))
    if not all(verdicts):
        sys.exit(1)


def _judge(run: _Run) -> bool:
    reports = sorted(run.reports, key=lambda each: each.rank)
    if reports and (origin := reports[0].origin()):
        name, first = run.name or "with no process group", reports[0]
        print("\n  ".join([f"run {name}, as rank {first.rank} saw it after step {first.steps}", *origin]), end="\n\n")
    _show(("ranks", "op", "triton", "torch"), _calls(reports))
    _show(("ranks", "left to PyTorch", "reason", "calls"), _counted(reports, "fallbacks", ("op", "reason"), "calls"))
    owners = _counted(reports, "owners", ("op", "owner", "reason"), "layers")
    _show(("ranks", "not swapped", "left to", "reason", "layers"), owners)
    _show(("ranks", *_AGREED.values(), *_COUNTS.values()), _states(reports))
    recompiles = _counted(reports, "recompiles", ("kernel", "argument"), "count")
    _show(("ranks", "compiled after the freeze", "for argument", "times"), recompiles)
    _show(("ranks", "warning"), _texts((text, each.rank) for each in reports for text in each.warnings))
    _show(("ranks", "unreadable file"), _texts((reason, rank) for rank, reason in run.unreadable.items()))
    if faults := _faults(reports, set(run.unreadable)):
        print("\n".join(f"FAILED: {fault}" for fault in faults))
        return False
    frozen = reports[0].table_digest is not None
    print("The ranks agree, and nothing tuned after the freeze." if frozen else "No rank has reached the freeze.")
    return True


def _read_runs(folder: Path) -> list[_Run]:
    """Return the runs in the order of their start. Files that name no run are taken for one if they lie together."""
    try:
        files = {place: rank_files(place) for place in (folder, *run_folders(folder))}
    except OSError as error:
        raise CommandError(f"the folder {error.filename} cannot be read: {error.strerror}") from None
    if not any(files.values()):
        raise CommandError(f"{folder} holds no rank-N.json; a job writes them to the folder of its setting report")
    runs: dict[str | Path, _Run] = {}
    for place, paths in files.items():
        found, unreadable = None, {}
        for rank in sorted(paths):
            try:
                report = read(paths[rank])
            except Exception as error:
                unreadable[rank] = getattr(error, "strerror", None) or str(error)
            else:
                found = runs.setdefault(report.run or place, _Run(report.run, place))
                found.reports.append(report)
        if unreadable:
            (found or runs.setdefault(place, _Run(None, place))).unreadable |= unreadable
    return sorted(runs.values(), key=lambda each: each.started_at)


def _faults(reports: list[Report], unreadable: set[int]) -> list[str]:
    world_size = max((each.world_size for each in reports), default=0)
    ranks_at_fault = {
        "there is no file of": set(range(world_size)) - {each.rank for each in reports} - unreadable,
        "there is an unreadable file of": unreadable,
        "kernels tuned after the freeze on": {each.rank for each in reports if each.tunings_after_freeze},
    }
    faults = [f"{fault} {name_ranks(ranks)}" for fault, ranks in ranks_at_fault.items() if ranks]
    for name in _AGREED:
        camps = _grouped((getattr(each, name), each.rank) for each in reports)
        if minorities := sorted(camps.values(), key=len, reverse=True)[1:]:
            hint = "; some files may be an earlier job's" if name == "world_size" else ""
            faults.append(f"{name} differs on {name_ranks(itertools.chain(*minorities))}{hint}")
    return faults


def _states(reports: list[Report]) -> list[list[str]]:
    """Ranks that agree share a row. Counts differ between healthy ranks, so the row gives their range."""
    groups = _grouped(
        ((tuple(getattr(each, name) for name in _AGREED), each.tunings_after_freeze > 0), each) for each in reports
    )
    return [
        [
            list_ranks(each.rank for each in group),
            *("-" if value is None else str(value) for value in agreed),
            *(extent([getattr(each, name) for each in group]) for name in _COUNTS),
        ]
        for (agreed, _), group in groups.items()
    ]


def _calls(reports: list[Report]) -> list[list[str]]:
    groups = _grouped(
        (op, (each.rank, counts.get("triton", 0), counts.get("torch", 0)))
        for each in reports
        for op, counts in each.calls.items()
        if any(counts.values())
    )
    columns = {op: list(map(list, zip(*group, strict=True))) for op, group in groups.items()}
    return [[list_ranks(ranks), op, extent(triton), extent(torch)] for op, (ranks, triton, torch) in columns.items()]


def _counted(reports: list[Report], table: str, labels: Sequence[str], count: str) -> list[list[str]]:
    """Join the ranks' rows of one of a report's tables, if they have the same labels."""
    groups = _grouped(
        (tuple(row[label] for label in labels), (each.rank, row[count]))
        for each in reports
        for row in getattr(each, table)
    )
    return [
        [list_ranks(rank for rank, _ in group), *shared, extent([number for _, number in group])]
        for shared, group in groups.items()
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
