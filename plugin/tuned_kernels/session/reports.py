"""A rank's report from one `enable()` to the next: its snapshots, its file, and its end."""

import dataclasses
import multiprocessing.util
import os
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import msgspec
import torch

from tuned_kernels.patching.registry import Registry
from tuned_kernels.reporting import provenance
from tuned_kernels.reporting.folder import RankFile
from tuned_kernels.reporting.journal import summarize
from tuned_kernels.reporting.layers import Attribution
from tuned_kernels.reporting.report import Report
from tuned_kernels.runtime import device
from tuned_kernels.session import notices
from tuned_kernels.session.writer import Writer
from tuned_kernels.state import State, current
from tuned_kernels.tuning import families
from tuned_kernels.tuning.freeze.ranks import Membership

_PATIENCE_S = 10  # for a file system that does not answer, at the freeze and at the end


class Reporter:
    def __init__(
        self, patches: Registry, membership: Membership, is_enabled: Callable[[], bool], steps: Callable[[], int]
    ) -> None:
        self._patches, self._membership, self._is_enabled, self._steps = patches, membership, is_enabled, steps
        self._begin()

    def _begin(self) -> None:
        self._pid, self._process = os.getpid(), provenance.this_process()
        self._own_run = provenance.new_run()
        self._started_at = provenance.now()
        self._updated: tuple[str, str] = ("", self._started_at)  # the counts, and when they were first seen
        self._written: tuple[Hashable, Report] | None = None  # the phase of the job, and the report
        self._failure: str | None = None  # of the latest write
        self._file = RankFile()
        self._writer: Writer | None = None
        self._world_size = 1
        self._finalizer: Any = None
        self._has_judged_idleness = False

    def wake(self) -> None:
        """Take this process for a rank, even if it is a fork of another, and keep its file current from now on."""
        if not self._membership.takes_part():
            return
        if self._pid != os.getpid():
            self._begin()
        if not (self._finalizer and self._finalizer.still_active()):  # a fork's child ends without running `atexit`
            self._finalizer = multiprocessing.util.Finalize(None, self.finish, exitpriority=0)
        self._world_size = self._membership.position().world_size
        if current().settings.report and not self._writer:
            self._writer = Writer(self._write, lambda: self._world_size)

    def write_now(self) -> None:
        """Write this rank's file, if the setting `report` names a folder."""
        self.wake()
        if self._writer and not self._writer.write_now(_PATIENCE_S, is_last=False):
            self._note_failure(f"it has not answered in {_PATIENCE_S} s")
        elif self._writer and current().journal.strict and self._failure:
            current().journal.warn(self._failure)

    def finish(self) -> None:
        """A launcher, a data loader's worker or another child of a rank has nothing of its own to say or to write."""
        if self._pid != os.getpid():
            return
        if self._finalizer:
            self._finalizer.cancel()
        if self._is_enabled() and self._steps() and self._membership.takes_part():
            self.say_if_idle(may_raise=False)
        writer, self._writer = self._writer, None
        if writer and not writer.write_now(_PATIENCE_S, is_last=True):
            self._note_failure(f"it has not answered in {_PATIENCE_S} s")

    def say_if_idle(self, may_raise: bool) -> None:
        is_first, self._has_judged_idleness = not self._has_judged_idleness, True
        if is_first and notices.is_idle(current()):
            notices.point_out_idleness(current(), self.build_unasked(), may_raise)

    def build(self, model: torch.nn.Module | None = None) -> Report:
        models = [each for find in self._patches.models for each in find()] if model is None else [model]
        return self._build(models, by_layer=model is not None)

    def build_unasked(self) -> Report:
        """A model's class may override what the look at its layers calls, and the job must not die of that."""
        try:
            return self.build()
        except Exception as error:
            current().journal.note(f"the report does not say what is left to other libraries: {summarize(error)}")
            return self._build([], by_layer=False)

    def _build(self, models: list[torch.nn.Module], by_layer: bool) -> Report:
        now = current()
        names = {id(layer): name for each in models for name, layer in each.named_modules()}
        claims = [claim for find in self._patches.claims for claim in find(models)]
        attribution = Attribution(names, claims, now.journal.by_layer)
        return Report(
            **self._counts(now),
            backend=device.backend(),
            patches=self._patches.describe(),
            configs=[
                msgspec.to_builtins({"key": slot.key, "config": slot.config}) for slot in list(now.tuner.slots.values())
            ],
            process=self._process,
            started_at=self._started_at,
            versions=provenance.versions(),
            device=_device_name(now),
            owners=attribution.owners(),
            layers=attribution.layers(_ops()) if by_layer else [],
        )

    def _counts(self, now: State) -> dict[str, Any]:
        """Return the fields that are quick to read, which are all that change from one step to the next."""
        journal, position = now.journal, self._membership.position()
        calls = {outcome: int(count) for outcome, count in dict(journal.calls).items()}
        fallbacks = sorted((op, reason, count) for (op, reason), count in calls.items() if reason)
        frozen_at_step, freeze_s, digest = now.freeze or (None, None, None)
        counts = {
            "rank": position.rank,
            "world_size": position.world_size,
            "run": self._membership.run if position.world_size > 1 else self._own_run,
            "enabled": self._is_enabled(),
            "settings": provenance.settings_as_data(now.settings),
            "steps": self._steps(),
            "frozen": now.tuner.frozen,
            "frozen_at_step": frozen_at_step,
            "freeze_s": freeze_s,
            "table_digest": digest,
            "tunings": journal.tunings,
            "tunings_after_freeze": journal.tunings_after_freeze,
            "compiles_after_freeze": journal.compiles_after_freeze,
            "misses": journal.misses,
            "calls": {
                op: {"triton": calls.get((op, None), 0), "torch": sum(n for name, _, n in fallbacks if name == op)}
                for op in _ops()
            },
            "fallbacks": [{"op": op, "reason": reason, "calls": count} for op, reason, count in fallbacks],
            "recompiles": [
                {"kernel": kernel, "argument": argument, "count": count}
                for (kernel, argument), count in journal.recompiles.most_common()
            ],
            "warnings": list(journal.warnings),
        }
        if (progress := repr(counts)) != self._updated[0]:
            self._updated = progress, provenance.now()
        return counts | {"updated_at": self._updated[1]}

    def _write(self, is_asked: bool) -> None:
        """This runs in the writer's thread, which takes turns with the training loop, so it must mostly be quick."""
        now = current()
        try:
            if not (now.settings.report and self._has_something_to_report(now)):
                return
            counts = self._counts(now)
            phase = (now.freeze, len(now.journal.calls), len(now.tuner.slots), counts["steps"] > 0)
            if is_asked or not self._written or self._written[0] != phase:
                report = self.build_unasked() if is_asked else self.build()
            elif counts["updated_at"] != self._written[1].updated_at:
                report = dataclasses.replace(self._written[1], **counts)
            else:
                return
            self._file.write(report, Path(now.settings.report))
            self._written, self._failure = (phase, report), None
        except Exception as error:
            # The loop may change a model, or destroy its group, under this thread. The next turn then succeeds.
            if is_asked or isinstance(error, OSError):
                self._note_failure(getattr(error, "strerror", None) or summarize(error))

    def _has_something_to_report(self, now: State) -> bool:
        """A pool's worker that runs a layer, but neither steps nor joins a group, is no rank."""
        is_worker = multiprocessing.parent_process() and not self._membership.run
        has_run = (now.journal.calls or now.foreign.choices) and not is_worker
        return bool(self._steps() or now.tuner.frozen or has_run) and self._membership.takes_part()

    def _note_failure(self, cause: str) -> None:
        self._failure = f"the report cannot be written to {current().settings.report}: {cause}"
        current().journal.note(self._failure)


def _ops() -> list[str]:
    return [op for family in families.registered() for op in family.ops]


def _device_name(now: State) -> str | None:
    """Name the devices that have run kernels, or else the one that may. This does not start CUDA."""
    names = {each.name for each in now.tuner.devices()} | {each.platform.device for each in list(now.foreign.choices)}
    if names:
        return ", ".join(sorted(names))
    if device.backend() != "cuda":
        return "interpreter" if device.INTERPRETED else "cpu"
    return torch.cuda.get_device_name(0) if torch.cuda.is_initialized() else None
