"""The report: what was swapped, what ran where, and whether the freeze held."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, TypedDict

import msgspec

from tuned_kernels.reporting.columns import tabulate
from tuned_kernels.settings.files import write_atomically


class Recompile(TypedDict):
    kernel: str
    argument: str
    count: int


@dataclass(frozen=True, repr=False)
class Report:
    """A snapshot of one rank. It prints as a table, and it is also the schema of rank-N.json.

    A new field needs a default, so that the files of earlier releases still open.
    """

    rank: int
    world_size: Annotated[int, msgspec.Meta(ge=1, le=2**20)]
    backend: str
    enabled: bool
    steps: int
    frozen: bool
    frozen_at_step: int | None
    freeze_s: float | None
    table_digest: str | None
    tunings: int
    tunings_after_freeze: int
    compiles_after_freeze: int
    misses: int
    patches: list[dict[str, str]]
    calls: dict[str, dict[str, int]]
    fallbacks: list[dict[str, Any]]
    recompiles: list[Recompile]
    configs: list[dict[str, Any]]
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        freeze = (
            f"frozen at step {self.frozen_at_step} in {self.freeze_s:.1f} s, table {self.table_digest}"
            if self.frozen
            else f"not frozen after {self.steps} steps"
        )
        tables: dict[tuple[str, ...], list[Any]] = {
            ("patch", "state", "reason"): [(each["name"], each["state"], each["reason"]) for each in self.patches],
            ("op", "triton", "torch"): [
                (op, counts["triton"], counts["torch"]) for op, counts in self.calls.items() if any(counts.values())
            ],
            ("left to PyTorch", "calls", "reason"): [
                (each["op"], each["calls"], each["reason"]) for each in self.fallbacks
            ],
            ("compiled after the freeze", "times", "for argument"): [
                (each["kernel"], each["count"], each["argument"]) for each in self.recompiles
            ],
            ("warning",): [(warning,) for warning in self.warnings],
        }
        return (
            f"tuned-kernels, rank {self.rank} of {self.world_size}, backend {self.backend}: {freeze}\n"
            f"  tunings {self.tunings}; after the freeze: tunings {self.tunings_after_freeze}, "
            f"compiles {self.compiles_after_freeze}, misses {self.misses}\n\n"
            + "".join(tabulate(*table) for table in tables.items())
        ).rstrip()


def write(report: Report, folder: Path) -> None:
    write_atomically(folder / f"rank-{report.rank}.json", json.dumps(report.to_dict(), indent=1).encode())


def read(path: Path) -> Report:
    """Decode a rank's file. Fields that a later release has added are ignored."""
    report = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=Report)
    if path.name != f"rank-{report.rank}.json" or report.rank >= report.world_size:
        raise ValueError(f"it holds the report of rank {report.rank} of {report.world_size}")
    return report
