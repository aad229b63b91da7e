"""A folder of reports, which several runs may share.

A rank writes FOLDER/rank-N.json. The report that it finds there is first moved to FOLDER/run-NAME/rank-N.json, where
that report's process goes on writing if it is alive. If that process is known to be running, it keeps the place, and
the newcomer writes to its own run's folder instead, unless only the newcomer trains.
"""

import contextlib
import fcntl
import json
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

import msgspec

from tuned_kernels.reporting import provenance
from tuned_kernels.reporting.report import Report, read
from tuned_kernels.settings.files import write_atomically

_FILE_NAME = re.compile(r"rank-(0|[1-9][0-9]*)\.json")
_RUN_PREFIX = "run-"


def rank_files(folder: Path) -> dict[int, Path]:
    return {int(match[1]): path for path in folder.iterdir() if (match := _FILE_NAME.fullmatch(path.name))}


def run_folders(folder: Path) -> list[Path]:
    return sorted(each for each in folder.glob(f"{_RUN_PREFIX}*") if each.is_dir())


class RankFile:
    """The file of one process's report."""

    def __init__(self) -> None:
        self._last: tuple[Path, Report] | None = None  # the folder, and what was written to it

    def write(self, report: Report, folder: Path) -> None:
        # Python's own indenting is slow, and would hold the interpreter's lock against the training loop.
        content = msgspec.json.format(json.dumps(vars(report), ensure_ascii=False).encode(errors="replace"), indent=1)
        draft = folder / f".rank-{report.rank}.json.{uuid.uuid4().hex}"
        last = self._last[1] if self._last and self._last[0] == folder else None
        try:
            write_atomically(draft, content)
            with _locked(folder):
                # A process that has since joined a group, or begun to train, asks for its place afresh.
                is_newcomer = last is None or _role(last) != _role(report)
                place = (_front if _make_room(report, folder, is_newcomer) else _aside)(report, folder)
                _move(draft, place)
                if last and is_newcomer:
                    _withdraw(last, folder, but=place)
                self._last = folder, report
        finally:
            draft.unlink(missing_ok=True)


def _role(report: Report) -> tuple[object, ...]:
    return report.rank, report.run, report.steps > 0


def _make_room(report: Report, folder: Path, is_newcomer: bool) -> bool:
    """Say whether the report may go to rank-N.json, having moved another run's out of the way if so."""
    holder = _held(_front(report, folder))
    if not is_newcomer:
        return _is_same(holder, report) if holder else not _aside(report, folder).exists()
    if holder and _keeps_its_place(holder, report):
        return False
    # The last ranks of an earlier, larger job would pass for this one's.
    beyond = [path for rank, path in rank_files(folder).items() if rank >= report.world_size] if not report.rank else []
    for other in filter(None, (holder, *map(_held, beyond))):
        if not (_is_same(other, report) or _keeps_its_place(other, report)):
            _move(_front(other, folder), _aside(other, folder))
    return True


def _keeps_its_place(holder: Report, newcomer: Report) -> bool:
    if holder.process is None or holder.process == newcomer.process:
        return False
    if newcomer.steps:
        return bool(holder.steps) and provenance.is_running(holder.process)
    # The newcomer may be a helper of the holder's job, on this host or another.
    return provenance.is_running(holder.process) or (holder.updated_at or "") > (newcomer.started_at or "")


def _withdraw(report: Report, folder: Path, but: Path) -> None:
    for path in {_front(report, folder), _aside(report, folder)} - {but}:
        if (held := _held(path)) and _is_same(held, report):
            path.unlink()
    with contextlib.suppress(OSError):  # unless it is empty
        _aside(report, folder).parent.rmdir()


def _is_same(one: Report, other: Report) -> bool:
    return (one.process, one.started_at) == (other.process, other.started_at)


def _held(path: Path) -> Report | None:
    """Return the report in a file, or None if there is no file or it holds no report."""
    try:
        return read(path)
    except (FileNotFoundError, ValueError, msgspec.DecodeError):
        return None


def _front(report: Report, folder: Path) -> Path:
    return folder / f"rank-{report.rank}.json"


def _aside(report: Report, folder: Path) -> Path:
    """Ranks that have joined no process group share no name, and nor did those of the first release."""
    unnamed = f"pid-{report.process['pid']}-{report.process['start']}" if report.process else "unnamed"
    return _front(report, folder / f"{_RUN_PREFIX}{report.run or unnamed}")


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    source.replace(target)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keep other writers out between a look at a file and its replacement, on a file system that has locks."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        with contextlib.suppress(OSError):  # closing would not release it while a forked child has the descriptor
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
