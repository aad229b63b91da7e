"""The report: what was swapped, what ran where, and whether the freeze held."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tuned_kernels.settings.files import write_atomically


@dataclass(frozen=True, repr=False)
class Report:
    """A snapshot of one rank. It prints as a table."""

    rank: int
    world_size: int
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
    recompiles: list[dict[str, Any]]
    configs: list[dict[str, Any]]
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        freeze = f"not frozen after {self.steps} steps"
        if self.frozen:
            freeze = f"frozen at step {self.frozen_at_step} in {self.freeze_s:.1f} s, table {self.table_digest}"
        lines = [
            f"tuned-kernels, rank {self.rank} of {self.world_size}, backend {self.backend}: {freeze}",
            f"  tunings {self.tunings}; after the freeze: tunings {self.tunings_after_freeze}, "
            f"compiles {self.compiles_after_freeze}, misses {self.misses}",
        ]
        lines += _table(
            ("patch", "state", "reason"), [(each["name"], each["state"], each["reason"]) for each in self.patches]
        )
        calls = [(op, counts["triton"], counts["torch"]) for op, counts in self.calls.items() if any(counts.values())]
        lines += _table(("op", "triton", "torch"), calls)
        lines += _table(
            ("left to PyTorch", "calls", "reason"),
            [(each["op"], each["calls"], each["reason"]) for each in self.fallbacks],
        )
        lines += _table(
            ("compiled after the freeze", "times", "for argument"),
            [(each["kernel"], each["count"], each["argument"]) for each in self.recompiles],
        )
        lines += _table(("warning",), [(warning,) for warning in self.warnings])
        return "\n".join(lines)


def _table(header: tuple[str, ...], rows: list[tuple[Any, ...]]) -> list[str]:
    if not rows:
        return []
    cells = [header, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["", *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)]


def write(report: Report, folder: Path) -> None:
    write_atomically(folder / f"rank-{report.rank}.json", json.dumps(report.to_dict(), indent=1).encode())
