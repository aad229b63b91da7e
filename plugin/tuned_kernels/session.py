"""Turning the plugin on and off, counting its steps, and its freeze."""

import atexit
import fnmatch
import functools
import logging
import multiprocessing.util
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import msgspec
import torch

from tuned_kernels import ops, settings, state  # noqa: F401  (`ops` registers the families)
from tuned_kernels.dispatch import in_place
from tuned_kernels.patching.registry import Registry
from tuned_kernels.reporting import report as reports
from tuned_kernels.reporting.journal import log, summarize
from tuned_kernels.runtime import device, torch_internals
from tuned_kernels.state import State, current
from tuned_kernels.tuning import families
from tuned_kernels.tuning.foreign import autotuners, compiles
from tuned_kernels.tuning.freeze import observers, protocol, ranks
from tuned_kernels.tuning.freeze.steps import StepCounter
from tuned_kernels.tuning.tuner import Tuner


class _Session:
    def __init__(self) -> None:
        self.enabled = False
        self.keywords: dict[str, Any] = {}
        self.flags: dict[str, Any] = {}
        self.steps = StepCounter(_tuner, freeze)
        self.process = os.getpid()


def _tuner() -> Tuner:
    return current().tuner


def _warn(message: str) -> None:
    current().journal.warn(message)


def enable(keywords: Mapping[str, Any], flags: Mapping[str, Any]) -> None:
    keywords, flags = {**_session.keywords, **keywords}, {**_session.flags, **flags}
    chosen = settings.load(keywords, flags, os.environ)
    _session.keywords, _session.flags = keywords, flags
    was_enabled, _session.enabled = _session.enabled, True
    if was_enabled:
        current().configure(chosen)
    else:
        state.restart(chosen)
        _session.steps = StepCounter(_tuner, freeze)
        _session.steps.watch_optimizers()
    try:
        _observers.apply()
        patches.apply(lambda name: _skip_reason(name, chosen))
        compiles.listen(_tuner)
        observers.join_group()
    except BaseException:
        disable()
        raise


def disable() -> None:
    if _session.enabled:
        patches.undo()
        _observers.undo()
        autotuners.release()
        compiles.stop_listening()
        _session.steps.stop_watching()
        _session.enabled, _session.keywords, _session.flags = False, {}, {}


def is_enabled() -> bool:
    return _session.enabled


def _skip_reason(name: str, chosen: settings.Settings) -> str | None:
    if not any(fnmatch.fnmatch(name, glob) for glob in chosen.include):
        return "not matched by the setting include"
    return "matched by the setting exclude" if any(fnmatch.fnmatch(name, glob) for glob in chosen.exclude) else None


def _scripting(get_closure: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """TorchScript compiles the source that a wrapper wraps, so it must look that source's names up there too."""
    return functools.wraps(get_closure)(lambda function: get_closure(patches.original_of(function)))


def step() -> None:
    """Mark the end of a step, in a loop that has no torch optimizer."""
    _session.steps.count_explicit()


def whole_step() -> AbstractContextManager[None]:
    """Around a framework's own step, whose optimizers then do not count."""
    return _session.steps.whole_step()


def freeze() -> None:
    """End the warm-up now, or tune the keys met since the last freeze. Every rank must call it."""
    if not _session.enabled and settings.switch(os.environ) is False:
        return
    if not _session.steps.is_safe_point():
        return
    now = current()
    first = not now.tuner.frozen
    protocol.freeze(now.tuner, now.foreign, _session.steps.count, functools.partial(setattr, now, "freeze"))
    compiles.listen(_tuner)
    _write_report(now)
    if _session.process != os.getpid():  # a forked rank, which ends without running `atexit`
        _session.process = os.getpid()
        multiprocessing.util.Finalize(None, _write_last_report, exitpriority=0)
    if ranks.position().rank == 0:
        log(logging.INFO, _summary(now))
        if first and _session.enabled:
            _point_out_likely_mistakes(now)


def _point_out_likely_mistakes(now: State) -> None:
    names = [patch["name"] for patch in patches.describe()]
    for glob in (*now.settings.include, *now.settings.exclude):
        if not fnmatch.filter(names, glob):  # not an error under strict: one file may serve many models
            log(logging.WARNING, f"the glob {glob!r} matches no patch; the patches are {', '.join(names)}")
    if not _swapped_a_layer(now):
        now.journal.warn("the plugin is on, but no layer that it swaps has run; report() lists the patches")


def _swapped_a_layer(now: State) -> bool:
    return bool(now.tuner.choices or now.foreign.choices or now.journal.calls)


def _summary(now: State) -> str:
    assert now.freeze is not None
    if device.backend() == "torch" and not now.foreign.choices:
        return f"step {now.freeze.step} ends the warm-up; there is no GPU, so PyTorch runs every layer"
    keys = len(now.tuner.choices) + sum(map(len, now.foreign.choices.values()))
    return (
        f"frozen at step {now.freeze.step} in {now.freeze.seconds:.1f} s: {keys} keys, "
        f"{now.journal.tunings} tuned in this run, table {now.freeze.digest}"
    )


def report() -> reports.Report:
    """What this rank has swapped, launched, tuned and left to PyTorch so far."""
    now, position = current(), ranks.position()
    journal, calls = now.journal, dict(now.journal.calls)
    fallbacks = sorted((op, reason, count) for (op, reason), count in calls.items() if reason)
    frozen_at_step, freeze_s, digest = now.freeze or (None, None, None)
    return reports.Report(
        rank=position.rank,
        world_size=position.world_size,
        backend=device.backend(),
        enabled=_session.enabled,
        steps=_session.steps.count,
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


def _write_report(now: State) -> None:
    if folder := now.settings.report:
        try:
            reports.write(report(), Path(folder))
        except OSError as error:
            now.journal.warn(f"the report cannot be written to {folder}: {summarize(error)}")


@atexit.register
def _write_last_report() -> None:
    """A launcher, a data loader's worker or another fork of a rank must not overwrite that rank's report."""
    if _session.enabled and os.getpid() == _session.process and torch.utils.data.get_worker_info() is None:
        now = current()
        if _session.steps.count or now.tuner.frozen or _swapped_a_layer(now):
            _write_report(now)


_session = _Session()
patches = Registry(_warn)
autotuners.register(patches, lambda: current().foreign)

_observers = Registry(_warn)  # what the plugin itself needs of torch and Triton, which `exclude` does not reach
observers.register(_observers, _tuner, lambda: _session.steps)
_observers.register("observer.backward", torch_internals.RUN_BACKWARD, in_place.naming_patches)
_observers.register("observer.script", torch_internals.SCRIPT_CLOSURE, _scripting)
