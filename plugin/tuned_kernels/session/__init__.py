"""Turn the plugin on and off, count its steps, and run its freeze when that falls due."""

import atexit
import contextlib
import fnmatch
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tuned_kernels import ops, settings, state  # noqa: F401  (`ops` registers the families)
from tuned_kernels.dispatch import in_place, writes
from tuned_kernels.patching.registry import Registry
from tuned_kernels.reporting.report import Report
from tuned_kernels.runtime import torch_internals
from tuned_kernels.session import notices
from tuned_kernels.session.reports import Reporter
from tuned_kernels.state import current
from tuned_kernels.tuning.foreign import autotuners
from tuned_kernels.tuning.foreign.compiles import CompileCounter
from tuned_kernels.tuning.freeze import observers, protocol
from tuned_kernels.tuning.freeze.ranks import Membership
from tuned_kernels.tuning.freeze.steps import StepCounter


class _Session:
    """What outlives a warm-up, or hooks into torch and Triton. All else that lasts is in `state`."""

    def __init__(self) -> None:
        self.keywords: dict[str, Any] = {}
        self.flags: dict[str, Any] = {}
        self.started: state.State | None = None  # the state that these keywords and flags were given for
        self.undo: contextlib.ExitStack | None = None  # None while the plugin is off
        self.compiles = CompileCounter(lambda: current().tuner)
        self.membership = Membership(on_join=lambda: self.reporter.wake())
        self.recorders: dict[str, Callable[[], bool]] = {}
        self.begin()

    def begin(self) -> None:
        """Count the steps from zero, for a new report."""
        self.reporter: Reporter = Reporter(patches, self.membership, is_enabled, lambda: self.steps.count)
        self.steps: StepCounter = StepCounter(lambda: current().tuner, _freeze_now, self.reporter.wake)


def enable(keywords: Mapping[str, Any], flags: Mapping[str, Any]) -> None:
    """Settings that were given earlier stay, also across `disable`, unless somebody has made the state afresh."""
    if _session.started and _session.started is not current():
        _session.keywords, _session.flags = {}, {}
    keywords, flags = {**_session.keywords, **keywords}, {**_session.flags, **flags}
    chosen = settings.load(keywords, flags, os.environ)
    if is_enabled():
        current().configure(chosen)
    else:
        _start(chosen)
    _session.started = current()
    try:
        _observers.apply()
        patches.apply(functools.partial(_skip_reason, chosen))
        _session.compiles.listen()
        _session.membership.join()
        _session.reporter.wake()
    except BaseException:
        disable()
        raise
    _session.keywords, _session.flags = keywords, flags


def _start(chosen: settings.Settings) -> None:
    _session.reporter.finish()  # a script may have frozen the ops with the plugin off
    now = state.restart(chosen)
    now.journal.by_layer.start()
    _session.begin()
    hook = register_optimizer_step_post_hook(torch_internals.never_traced(_session.steps.count_optimizer))
    _session.undo = contextlib.ExitStack()
    _session.undo.enter_context(register_optimizer_step_pre_hook(torch_internals.never_traced(writes.check_alarms)))
    atexit.register(writes.check_alarms)  # for the last step, and for steps that a graph replays whole
    _session.undo.callback(atexit.unregister, writes.check_alarms)
    release = functools.partial(autotuners.release, now.foreign)
    for undo in (hook.remove, _session.compiles.stop_listening, release, _observers.undo, patches.undo):
        _session.undo.callback(undo)
    _session.undo.callback(now.journal.by_layer.stop)
    _session.undo.callback(_session.reporter.finish)  # it runs first, so that the last report shows the patches


def disable() -> None:
    if _session.undo:
        _session.undo.close()
        _session.undo = None


def is_enabled() -> bool:
    return _session.undo is not None


def _skip_reason(chosen: settings.Settings, name: str) -> str | None:
    if not any(fnmatch.fnmatch(name, glob) for glob in chosen.include):
        return "not matched by the setting include"
    return "matched by the setting exclude" if any(fnmatch.fnmatch(name, glob) for glob in chosen.exclude) else None


def step() -> None:
    """Mark the end of a step, in a loop that has no torch optimizer."""
    _session.steps.count_explicit()


def whole_step() -> contextlib.AbstractContextManager[None]:
    """Count a framework's own step, inside which the steps of optimizers do not count."""
    return _session.steps.whole_step()


def freeze() -> None:
    """End the warm-up now, or tune the keys met since the last freeze. Every rank must call it."""
    _session.steps.freeze_when_safe()


@contextlib.contextmanager
def frozen_for_capture() -> Iterator[None]:
    """Have the ranks agree before they capture graphs, which keep their configs for good. Every rank must enter it.

    A warm-up that this cuts short goes on afterwards, for the kernels that have not run yet, such as an optimizer's.
    """
    now, early = current(), not current().tuner.frozen
    if early:
        _freeze_now(ends_warm_up=False)
    try:
        yield
    finally:
        if early and _session.steps.count < now.settings.warmup_steps:
            now.resume_warm_up()


def stand_aside_while(library: str, is_recording: Callable[[], bool]) -> None:
    """Leave other libraries' new keys to Triton's own tuning whenever this library is recording the winners."""
    _session.recorders[library] = is_recording


def _recorder() -> str | None:
    return next((library for library, is_recording in _session.recorders.items() if is_recording()), None)


def _freeze_now(ends_warm_up: bool = True) -> None:
    if not _session.membership.takes_part() or (not is_enabled() and settings.switch(os.environ) is False):
        return
    now, first = current(), ends_warm_up and not current().tuner.frozen
    now.journal.by_layer.stop()
    protocol.freeze(now.tuner, now.foreign, _session.membership, _session.steps.count, now.record_freeze)
    _session.compiles.listen()
    try:
        if _session.membership.position().rank == 0:
            notices.log_freeze(now, _session.reporter.build_unasked())
            if first and is_enabled():
                notices.point_out_unused_globs(now, patches)
        if first and is_enabled():
            _session.reporter.say_if_idle(may_raise=True)
    finally:
        _session.reporter.write_now()


def report(model: torch.nn.Module | None = None) -> Report:
    """Return what this rank has swapped, launched, tuned and left to others so far.

    With a model, the report also says for each of its layers, by name, who runs it.
    """
    if not isinstance(model, torch.nn.Module | None):
        raise TypeError(f"model must be a torch.nn.Module or None, got a {type(model).__name__}")
    return _session.reporter.build(model)


patches = Registry(lambda message: current().journal.warn(message))
_session = _Session()
os.register_at_fork(after_in_child=_session.membership.note_fork)
atexit.register(lambda: _session.reporter.finish())
autotuners.register(patches, lambda: current().foreign, _recorder)

# What the plugin itself needs of torch and Triton, which `exclude` does not reach.
_observers = Registry(lambda message: current().journal.warn(message))
observers.register(_observers, lambda: current().tuner, lambda: _session.steps, _session.membership)
_observers.register("observer.backward", torch_internals.RUN_BACKWARD, in_place.naming_patches)
_observers.register("observer.dynamo", torch_internals.DYNAMO_RECOMPILE, _session.compiles.counting_recompiles)
# TorchScript compiles the source that a wrapper wraps, so it must look that source's names up there too.
_observers.register(
    "observer.script",
    torch_internals.SCRIPT_CLOSURE,
    lambda get_closure: functools.wraps(get_closure)(lambda function: get_closure(patches.original_of(function))),
)
