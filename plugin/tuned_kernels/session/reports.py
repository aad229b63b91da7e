"""What a rank tells its user: the report, its file, and the lines that rank 0 logs at a freeze."""

import fnmatch
import logging
from collections.abc import Callable
from pathlib import Path

import msgspec

from tuned_kernels.patching.registry import Registry
from tuned_kernels.reporting import report
from tuned_kernels.reporting.journal import log, summarize
from tuned_kernels.runtime import device
from tuned_kernels.state import State
from tuned_kernels.tuning import families
from tuned_kernels.tuning.freeze.ranks import Position


def build(now: State, patches: Registry, position: Position, enabled: bool, steps: int) -> report.Report:
    journal, calls = now.journal, dict(now.journal.calls)
    fallbacks = sorted((op, reason, count) for (op, reason), count in calls.items() if reason)
    frozen_at_step, freeze_s, digest = now.freeze or (None, None, None)
    return report.Report(
        rank=position.rank,
        world_size=position.world_size,
        backend=device.backend(),
        enabled=enabled,
        steps=steps,
        frozen=now.tuner.frozen,
        frozen_at_step=frozen_at_step,
        freeze_s=freeze_s,
        table_digest=digest,
        tunings=journal.tunings,
        tunings_after_freeze=journal.tunings_after_freeze,
        compiles_after_freeze=journal.compiles_after_freeze,
        misses=journal.misses,
        patches=patches.describe(),
        calls={
            op: {"triton": calls.get((op, None), 0), "torch": sum(count for name, _, count in fallbacks if name == op)}
            for family in families.registered()
            for op in family.ops
        },
        fallbacks=[{"op": op, "reason": reason, "calls": count} for op, reason, count in fallbacks],
        recompiles=[
            {"kernel": kernel, "argument": argument, "count": count}
            for (kernel, argument), count in journal.recompiles.most_common()
        ],
        configs=[
            msgspec.to_builtins({"key": slot.key, "config": slot.config}) for slot in list(now.tuner.slots.values())
        ],
        warnings=list(journal.warnings),
    )


def write(now: State, make_report: Callable[[], report.Report]) -> None:
    """Write this rank's file, if the setting `report` names a folder."""
    if folder := now.settings.report:
        try:
            report.write(make_report(), Path(folder))
        except OSError as error:
            now.journal.warn(f"the report cannot be written to {folder}: {summarize(error)}")


def log_freeze(now: State) -> None:
    assert now.freeze is not None
    step, seconds, digest = now.freeze
    keys = len(now.tuner.choices) + sum(map(len, now.foreign.choices.values()))
    log(
        logging.INFO,
        f"step {step} ends the warm-up; there is no GPU, so PyTorch runs every layer"
        if device.backend() == "torch" and not now.foreign.choices
        else f"frozen at step {step} in {seconds:.1f} s: {keys} keys, {now.journal.tunings} tuned in this run, "
        f"table {digest}",
    )


def point_out_likely_mistakes(now: State, patches: Registry) -> None:
    names = [patch["name"] for patch in patches.describe()]
    for glob in (*now.settings.include, *now.settings.exclude):
        if not fnmatch.filter(names, glob):  # not an error under strict: one file may serve many models
            log(logging.WARNING, f"the glob {glob!r} matches no patch; the patches are {', '.join(names)}")
    if not swapped_a_layer(now):
        now.journal.warn("the plugin is on, but no layer that it swaps has run; report() lists the patches")


def swapped_a_layer(now: State) -> bool:
    return bool(now.tuner.choices or now.foreign.choices or now.journal.calls)
