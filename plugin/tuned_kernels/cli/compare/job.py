"""One run of the user's job: start it, follow its steps, stop it, and say what went wrong."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tuned_kernels.cli.compare import keeper, messages
from tuned_kernels.cli.compare.messages import Plan, Progress, Record
from tuned_kernels.cli.compare.standard_input import StandardInput
from tuned_kernels.cli.errors import CommandError
from tuned_kernels.reporting.journal import say
from tuned_kernels.reporting.ranks import name_ranks

_POLL_S = 0.1
_PROGRESS_S = 2  # between two lines of progress
_REMINDER_S = 60  # between two such lines while no step ends
_WHAT_A_STEP_IS = (
    "A step is one of a torch optimizer, Megatron's train_step, or a call of tuned_kernels.step(). "
    "It is seen only on this machine, in a Python that has tuned-kernels and inherits the environment."
)
_AFTER_A_GOOD_STOCK_RUN = (
    "The stock run did not fail. If the job fails with --exclude '*' too, which swaps nothing, "
    "the cause may be a file that the stock run left."
)


@dataclass
class Job:
    command: list[str]
    environment: Mapping[str, str]
    timeout_s: int  # for the next step of any rank
    standard_input: StandardInput = field(default_factory=StandardInput)

    def run(self, plan: Plan) -> list[Record]:
        """Return a record for each process that trained, in the order of their ranks."""
        _show(f"{plan.name} run: {plan.warmup_steps} steps of warm-up, then {plan.timed_steps} to time")
        ranks = _Ranks(plan)
        with open(plan.file, "x+b") as file, self._started(plan) as process:
            last_step = last_line = time.monotonic()
            while True:
                # In this order, so that whatever a process has sent before its end is read below.
                status, ended = process.poll(), ranks.ended()
                now = time.monotonic()
                for message in messages.receive(file):
                    ranks.note(message)
                    last_step = now
                if status is not None or ranks.are_done(ended):
                    break
                if now - last_step > self.timeout_s:
                    raise CommandError(
                        f"the {plan.name} run has ended no step for {self.timeout_s} s, and is stopped: "
                        f"{ranks.describe()}. If the job is only slow, raise --timeout."
                    )
                if now - last_line > (_PROGRESS_S if last_step > last_line else _REMINDER_S):
                    _show(f"{plan.name} run: {ranks.describe()}")
                    last_line = now
                time.sleep(_POLL_S)
        for record in ranks.records.values():
            if record.store_file:  # torch removes it at a job's end, and the next group could not meet through it
                Path(record.store_file).unlink(missing_ok=True)
        records = ranks.outcome(status)
        _show(f"{plan.name} run: {'stopped' if status is None else 'ended'} after step {len(records[0].losses)}")
        return records

    @contextlib.contextmanager
    def _started(self, plan: Plan) -> Iterator["subprocess.Popen[bytes]"]:
        """No process of the job is left when this ends. The job writes to standard error, and the summary stands alone.

        It has a session of its own, so Ctrl-C reaches only `compare`, and no handler of the job's runs.
        """
        with self.standard_input.from_the_start() as stdin:
            lifeline, our_end = os.pipe()
            process = subprocess.Popen(
                [sys.executable, "-P", keeper.__file__, str(lifeline), *self.command],
                env={**self.environment, messages.PLAN_VARIABLE: plan.encode(), **plan.switch},
                stdin=stdin,
                stdout=2,
                pass_fds=[lifeline],
                start_new_session=True,
            )
            try:
                yield process
            finally:
                os.close(our_end)
                os.close(lifeline)
                process.wait()
                _clear_line()


class _Ranks:
    """What the processes that have stepped have sent. A launcher or a data loader's worker sends nothing."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._progress: dict[int, Progress] = {}
        self.records: dict[int, Record] = {}

    def note(self, message: Progress | Record) -> None:
        if isinstance(message, Progress):
            self._progress[message.pid] = message
        else:
            self.records[message.pid] = message

    def ended(self) -> set[int]:
        return {pid for pid in self._progress if _has_ended(pid)}

    def are_done(self, ended: set[int]) -> bool:
        """A process that has taken all its steps waits to be stopped, so the job cannot end by itself any more."""
        finished = {each.pid for each in self._finished()}
        parents = {self._progress[pid].parent_pid for pid in finished}  # one may take a trial step before it spawns
        return bool(finished) and not self._silent() and finished | parents | ended >= self._progress.keys()

    def describe(self) -> str:
        steps = {each.rank: each.step for each in self._progress.values()}
        places = [
            f"{name_ranks(rank for rank in steps if steps[rank] == step)} at step {step} of {self._plan.steps}"
            for step in sorted(set(steps.values()))
        ]
        if silent := self._silent():
            places.insert(0, f"no step yet on {silent} of the ranks")
        return "; ".join(places) or "no step yet"

    def outcome(self, status: int | None) -> list[Record]:
        """`status` is None if the job was stopped."""
        run = f"the {self._plan.name} run"
        if status:
            cause = f" ({signal.strsignal(status - 128)})" if status - 128 in signal.valid_signals() else ""
            hint = _AFTER_A_GOOD_STOCK_RUN if self._plan.tuned else "The plugin was off."
            raise CommandError(f"{run} failed with status {status}{cause}: {self.describe()}. {hint}")
        if not self._progress:
            raise CommandError(f"{run} ended, and no step was seen. {_WHAT_A_STEP_IS}{self._resume_hint()}")
        # The others may be an earlier script of the command's, or an attempt that the launcher has restarted.
        records = sorted(self._finished() or self.records.values(), key=lambda each: (each.rank, each.pid))
        if lost := {each.rank for each in self._progress.values()} - {each.rank for each in records}:
            raise CommandError(f"{name_ranks(lost)} of {run} ended early, with no measurements: {self.describe()}.")
        if not all(each.step_ms for each in records):
            raise CommandError(
                f"{run} ended within its {self._plan.warmup_steps} steps of warm-up, so no step was timed: "
                f"{self.describe()}. Let the job run longer, or lower --warmup-steps.{self._resume_hint()}"
            )
        return records

    def _finished(self) -> list[Record]:
        return [each for each in self.records.values() if len(each.losses) == self._plan.steps]

    def _silent(self) -> int:
        """Return how many of this machine's ranks have not ended a step."""
        expected = max((each.local_ranks for each in self._progress.values()), default=0)
        return max(expected - len({each.rank for each in self._progress.values()}), 0)

    def _resume_hint(self) -> str:
        return " The job may have resumed from what the stock run saved." if self._plan.tuned else ""


def _has_ended(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True


def _show(progress: str) -> None:
    _clear_line()
    say(progress)


def _clear_line() -> None:
    """A progress bar of the job's leaves its line unfinished, and may have hidden the cursor."""
    if sys.stderr.isatty():
        print("\r\x1b[K\x1b[?25h", end="", file=sys.stderr, flush=True)
