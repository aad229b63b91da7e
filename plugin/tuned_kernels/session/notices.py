"""The lines that tell a user, unasked, what the plugin is doing."""

import fnmatch
import logging
from collections import defaultdict

from tuned_kernels.dispatch.fallback import COMPILED, FUSED, SMALL
from tuned_kernels.patching.registry import Registry
from tuned_kernels.reporting.journal import log, say
from tuned_kernels.reporting.layers import PYTORCH
from tuned_kernels.reporting.report import Report
from tuned_kernels.state import State

# By the start of a fallback reason.
_IN_SHORT = {SMALL: "small", FUSED: "fused", COMPILED: "compiled", "the table needs no gradient": "no backward"}
_REPLACED = "has been replaced"  # a call with such a reason goes to the library that has replaced the function


def log_freeze(now: State, report: Report) -> None:
    assert now.freeze is not None
    step, seconds, digest = now.freeze
    keys = len(now.tuner.choices) + sum(map(len, now.foreign.choices.values()))
    if report.backend == "torch" and not now.foreign.choices:
        log(logging.INFO, f"step {step} ends the warm-up; there is no GPU, so PyTorch runs every layer")
        return
    frozen = (
        f"frozen at step {step} in {seconds:.1f} s: {keys} keys, {report.tunings} tuned in this run, table {digest}"
    )
    ours = [op for op, calls in report.calls.items() if calls["triton"]]
    log(logging.INFO, "; ".join([frozen, f"on our kernels: {', '.join(ours) or 'none'}", *_left(report)]))


def _left(report: Report) -> list[str]:
    """Return a clause for each other owner, with its ops. An op that is ours too gets the share that is not."""
    left: defaultdict[str, list[str]] = defaultdict(list)
    for row in report.owners:
        left[row["owner"]] += [row["op"]] * (row["op"] not in left[row["owner"]])
    taken = {op for owner, ops in left.items() if owner != PYTORCH for op in ops}
    reasons: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for each in report.fallbacks:
        if not (each["op"] in taken and _REPLACED in each["reason"]):
            reasons[each["op"]][each["reason"]] = each["calls"]
    for op, counts in reasons.items():
        calls, triton = sum(counts.values()), report.calls.get(op, {}).get("triton", 0)
        notes = [f"{calls} of {calls + triton} calls"] if triton else []
        notes += [short for start, short in _IN_SHORT.items() if all(reason.startswith(start) for reason in counts)]
        named = f"{op} ({', '.join(notes)})" if notes else op
        left[PYTORCH] = [*(each for each in left[PYTORCH] if each != op), named]
    return [f"left to {owner}: {', '.join(ops)}" for owner, ops in left.items()]


def point_out_unused_globs(now: State, patches: Registry) -> None:
    names = [patch["name"] for patch in patches.describe()]
    for glob in (*now.settings.include, *now.settings.exclude):
        if not fnmatch.filter(names, glob):  # not an error under strict: one file may serve many models
            log(logging.WARNING, f"the glob {glob!r} matches no patch; the patches are {', '.join(names)}")


def is_idle(now: State) -> bool:
    """Say whether no call has reached a kernel. A small or fused call counts, as PyTorch has it only for speed."""
    reasons = {reason for _, reason in list(now.journal.calls)}
    return not (now.tuner.slots or now.foreign.choices or reasons & {None, SMALL, FUSED})


def point_out_idleness(now: State, report: Report, may_raise: bool) -> None:
    rank = f" in rank {report.rank}" if report.world_size > 1 else ""
    nothing = f"the plugin is on, but no layer that it swaps has run{' on its kernels' if report.fallbacks else ''}"
    message = "; ".join([nothing + rank, *_left(report), "tuned_kernels.report(model) says why"])
    # Where other ranks have kernels it is no fault, since a stage of a pipeline may hold no such layer.
    if not now.tuner.choices:
        if may_raise and now.journal.strict and not (report.rank or report.fallbacks):
            now.journal.warn(message)
        now.journal.warnings.append(message)
    say(message)
