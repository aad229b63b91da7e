"""The report: what was swapped, what ran where, and whether the freeze held."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypedDict

import msgspec

from tuned_kernels.reporting import provenance
from tuned_kernels.reporting.columns import tabulate
from tuned_kernels.reporting.layers import LayerRow, OwnerRow, folded
from tuned_kernels.reporting.provenance import Process
from tuned_kernels.settings import Settings
from tuned_kernels.settings.errors import printable


class Fallback(TypedDict):
    op: str
    reason: str
    calls: int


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
    fallbacks: list[Fallback]
    recompiles: list[Recompile]
    configs: list[dict[str, Any]]
    warnings: list[str]
    run: Annotated[str, msgspec.Meta(pattern=r"\A[\w-]{1,64}\Z")] | None = None  # it may become a folder's name
    process: Process | None = None
    started_at: str | None = None
    updated_at: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    device: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    owners: list[OwnerRow] = field(default_factory=list)
    layers: list[LayerRow] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def origin(self) -> list[str]:
        """Return lines that say when, on what and how the process ran. The first release's files do not know."""
        if self.started_at is None:
            return []
        defaults = provenance.settings_as_data(Settings())
        changed = [f"{name} {value}" for name, value in self.settings.items() if value != defaults.get(name)]
        lines = [
            f"from {self.started_at} to {self.updated_at}, device {self.device or 'not used yet'}",
            ", ".join(f"{name} {version}" for name, version in self.versions.items()),
            f"settings: {', '.join(changed) or 'the defaults'}",
        ]
        return list(map(printable, lines))

    def __repr__(self) -> str:
        freeze = (
            f"frozen at step {self.frozen_at_step} in {self.freeze_s:.1f} s, table {self.table_digest}"
            if self.frozen
            else f"not frozen after {self.steps} steps"
        )
        state = freeze if self.enabled else f"the plugin is off; {freeze}"
        tables: dict[tuple[str, ...], list[Any]] = {
            ("patch", "state", "reason"): [(each["name"], each["state"], each["reason"]) for each in self.patches],
            ("op", "triton", "torch"): [
                (op, counts["triton"], counts["torch"]) for op, counts in self.calls.items() if any(counts.values())
            ],
            ("left to PyTorch", "calls", "reason"): [
                (each["op"], each["calls"], each["reason"]) for each in self.fallbacks
            ],
            ("not swapped", "left to", "layers", "reason"): [
                (each["op"], each["owner"], each["layers"], each["reason"]) for each in self.owners
            ],
            ("layer", "op", "runs on", "triton", "torch", "reason"): folded(self.layers),
            ("compiled after the freeze", "times", "for argument"): [
                (each["kernel"], each["count"], each["argument"]) for each in self.recompiles
            ],
            ("warning",): [(warning,) for warning in self.warnings],
        }
        return (
            f"tuned-kernels, rank {self.rank} of {self.world_size}, backend {self.backend}: {state}\n"
            f"  tunings {self.tunings}; after the freeze: tunings {self.tunings_after_freeze}, "
            f"compiles {self.compiles_after_freeze}, misses {self.misses}\n"
            + "".join(f"  {line}\n" for line in self.origin())
            + "\n"
            + "".join(tabulate(*table) for table in tables.items())
        ).rstrip()


def read(path: Path) -> Report:
    """Decode a rank's file. Fields that a later release has added are ignored."""
    report = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=Report)
    if path.name != f"rank-{report.rank}.json" or report.rank >= report.world_size:
        raise ValueError(f"it holds the report of rank {report.rank} of {report.world_size}")
    return report
