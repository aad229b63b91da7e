"""The public functions, and the state of the plugin in this process."""

import atexit
import contextlib
import fnmatch
import logging
import multiprocessing.util
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import msgspec
import torch

from tuned_kernels import entrances, reports, settings
from tuned_kernels.imports import import_patches
from tuned_kernels.journal import OPS, log, summarize
from tuned_kernels.launchers import device
from tuned_kernels.registry import Registry
from tuned_kernels.tuning import compiles, foreign, freezing, observers, ranks
from tuned_kernels.tuning.steps import StepCounter
from tuned_kernels.tuning.tuner import Tuner, current, start_afresh


class _Session:
    def __init__(self) -> None:
        self.enabled = False
        self.keywords: dict[str, Any] = {}
        self.flags: dict[str, Any] = {}
        self.patches = Registry(_warn)
        self.observers = Registry(_warn)  # the plugin's own eyes, which `exclude` does not reach
        self.steps = StepCounter(freeze)
        self.process = os.getpid()
        observers.register(self.observers, lambda: self.steps)
        foreign.register(self.patches)

    def enable(self, keywords: Mapping[str, Any], flags: Mapping[str, Any]) -> None:
        if settings.switch(os.environ) is False:
            return
        keywords, flags = {**self.keywords, **keywords}, {**self.flags, **flags}
        chosen = settings.load(keywords, flags, os.environ)
        self.keywords, self.flags = keywords, flags
        was_enabled, self.enabled = self.enabled, True
        if was_enabled:
            current().configure(chosen)
        else:
            start_afresh(chosen)
            self.steps = StepCounter(freeze)
            self.steps.watch_optimizers()
        try:
            layers = import_patches("layers")
            entrances.open_all()
            self.observers.apply()
            self.patches.apply(lambda name: _excuse(name, chosen))
            layers.catch_up()
            compiles.listen()
            observers.join_group()
        except BaseException:
            self.disable()
            raise

    def disable(self) -> None:
        if self.enabled:
            self.patches.undo()
            self.observers.undo()
            entrances.registry.undo()
            foreign.release()
            compiles.stop_listening()
            self.steps.stop_watching()
            self.enabled, self.keywords, self.flags = False, {}, {}
            import_patches("layers").catch_up()


def _warn(message: str) -> None:
    current().journal.warn(message)


def _excuse(name: str, chosen: settings.Settings) -> str | None:
    if not any(fnmatch.fnmatch(name, glob) for glob in chosen.include):
        return "not matched by the setting include"
    return "matched by the setting exclude" if any(fnmatch.fnmatch(name, glob) for glob in chosen.exclude) else None


def enable(config: str | os.PathLike[str] | None = None, **settings: Any) -> None:
    """Swap the frameworks' layers, imported or not, and start the warm-up.

    `config` is a YAML, JSON or TOML file of settings. A second call only changes the settings that it names.
    """
    _session.enable(settings if config is None else {**settings, "config": config}, {})


def enable_with_flags(flags: Mapping[str, Any]) -> None:
    _session.enable({}, flags)


def is_enabled() -> bool:
    return _session.enabled


def disable() -> None:
    """Put every patched attribute back. The report stays until the next `enable`, which starts a new warm-up."""
    _session.disable()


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
    tuner = current()
    first = not tuner.frozen
    freezing.freeze(tuner, _session.steps.count)
    compiles.listen()
    _write_report(tuner)
    if _session.process != os.getpid():  # a forked rank, which ends without running `atexit`
        _session.process = os.getpid()
        multiprocessing.util.Finalize(None, _write_last_report, exitpriority=0)
    if ranks.position().rank == 0:
        log(logging.INFO, _summary(tuner))
        if first and _session.enabled:
            _point_out_likely_mistakes(tuner)


def _point_out_likely_mistakes(tuner: Tuner) -> None:
    names = [patch["name"] for patch in _session.patches.describe()]
    for glob in (*tuner.settings.include, *tuner.settings.exclude):
        if not fnmatch.filter(names, glob):  # not an error under strict: one file may serve many models
            log(logging.WARNING, f"the glob {glob!r} matches no patch; the patches are {', '.join(names)}")
    if not _swapped_a_layer(tuner):
        tuner.journal.warn("the plugin is on, but no layer that it swaps has run; report() lists the patches")


def _swapped_a_layer(tuner: Tuner) -> bool:
    return bool(tuner.choices or tuner.foreign or tuner.journal.torch_calls or any(tuner.journal.triton_calls.values()))


def _summary(tuner: Tuner) -> str:
    if device.backend() == "torch" and not tuner.foreign:
        return f"step {tuner.frozen_at_step} ends the warm-up; there is no GPU, so PyTorch runs every layer"
    keys = len(tuner.choices) + sum(map(len, tuner.foreign.values()))
    return (
        f"frozen at step {tuner.frozen_at_step} in {tuner.freeze_s:.1f} s: {keys} keys, "
        f"{tuner.journal.tunings} tuned in this run, table {tuner.digest}"
    )


def report() -> reports.Report:
    """What this rank has swapped, launched, tuned and left to PyTorch so far."""
    tuner, position = current(), ranks.position()
    journal = tuner.journal
    fallbacks = sorted(journal.torch_calls.items())
    return reports.Report(
        rank=position.rank,
        world_size=position.world_size,
        backend=device.backend(),
        enabled=_session.enabled,
        steps=_session.steps.count,
        frozen=tuner.frozen,
        frozen_at_step=tuner.frozen_at_step,
        freeze_s=tuner.freeze_s,
        table_digest=tuner.digest,
        tunings=journal.tunings,
        tunings_after_freeze=journal.tunings_after_freeze,
        compiles_after_freeze=journal.compiles_after_freeze,
        misses=journal.misses,
        patches=_describe_patches(),
        calls={
            op: {
                "triton": journal.triton_calls[op],
                "torch": sum(calls for (name, _), calls in fallbacks if name == op),
            }
            for op in OPS
        },
        fallbacks=[{"op": op, "reason": reason, "calls": calls} for (op, reason), calls in fallbacks],
        recompiles=[
            {"kernel": kernel, "argument": argument, "count": count}
            for (kernel, argument), count in journal.recompiles.most_common()
        ],
        configs=[msgspec.to_builtins({"key": slot.key, "config": slot.config}) for slot in list(tuner.slots.values())],
        warnings=list(journal.warnings),
    )


def _describe_patches() -> list[dict[str, str]]:
    kept = import_patches("layers").kept_forwards(_session.patches.replacements()) if _session.enabled else []
    return [*_session.patches.describe(), *kept, *entrances.registry.describe()]


def register_patch(name: str, target: str, make: Callable[[Any], Any]) -> None:
    """While the plugin is on, replace `target`, written "package.module:Class.attribute", by `make(original)`."""
    if not _session.enabled:
        import_patches("layers")  # so that a clash with a built-in patch is this call's error
    _session.patches.register(name, target, make)


def offer_patch(name: str, target: str, make: Callable[[Any], Any]) -> None:
    """Register a built-in patch on a module that has just been imported, unless the user has one of their own there."""
    with contextlib.suppress(ValueError):
        register_patch(name, target, make)


def offer_method(name: str, owner: type, attribute: str, make: Callable[[Any], Any]) -> None:
    """The same, for a class that has just been found."""
    _session.patches.register_method(name, owner, attribute, make)


def _write_report(tuner: Tuner) -> None:
    if folder := tuner.settings.report:
        try:
            reports.write(report(), Path(folder))
        except OSError as error:
            tuner.journal.warn(f"the report cannot be written to {folder}: {summarize(error)}")


@atexit.register
def _write_last_report() -> None:
    """A launcher, a data loader's worker or another fork of a rank must not overwrite that rank's report."""
    if _session.enabled and os.getpid() == _session.process and torch.utils.data.get_worker_info() is None:
        tuner = current()
        if _session.steps.count or tuner.frozen or _swapped_a_layer(tuner):
            _write_report(tuner)


_session = _Session()
