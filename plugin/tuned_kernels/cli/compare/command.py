"""The command itself: check the input, run the job twice, and show the summary."""

import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

import msgspec

from tuned_kernels import requirements, settings
from tuned_kernels.cli import launch
from tuned_kernels.cli.compare import losses
from tuned_kernels.cli.compare.job import Job
from tuned_kernels.cli.compare.messages import Plan, Record
from tuned_kernels.cli.compare.summary import Summary
from tuned_kernels.cli.errors import CommandError
from tuned_kernels.settings.flags import settings_in

_STATUS = {True: 0, False: 1, None: 2}  # by whether the losses agree


def run(flags: Mapping[str, str], command: list[str], steps: int, timeout_s: int, json_path: Path | None) -> NoReturn:
    job, warmup_steps = _checked_job(flags, command, timeout_s)
    if json_path:
        _check_writable(json_path)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: sys.exit(128 + number))  # so that we outlast the job's processes
    runs: list[list[Record]] = []
    with tempfile.TemporaryDirectory(prefix="tuned-kernels-") as folder:
        for tuned in (False, True):
            plan = Plan(tuned, warmup_steps, steps, os.path.join(folder, f"run-{len(runs)}"))
            runs.append(job.run(plan))
            _check_run(plan, runs[-1], runs[0])
    verdict = losses.judge(*runs)
    summary = Summary(plan, runs[0], runs[1], verdict)
    print(summary, flush=True)
    if json_path:
        try:
            json_path.write_bytes(msgspec.json.format(msgspec.json.encode(summary.to_dict()), indent=1) + b"\n")
        except OSError as error:
            raise CommandError(f"--json {json_path} cannot be written: {error.strerror}") from None
    sys.exit(_STATUS[verdict.agree])


def _checked_job(flags: Mapping[str, str], command: list[str], timeout_s: int) -> tuple[Job, int]:
    """Return the job and its warm-up, which must be known ahead so that both runs are timed at the same steps."""
    environment = launch.environment_for(flags, command)
    if not shutil.which(command[0]):
        raise CommandError(f"cannot run {command[0]!r}: there is no such program, or it is not executable")
    if problem := requirements.triton_problem():
        raise CommandError(problem)
    own_flags = {name: value for name, value in settings_in(command).items() if name in ("warmup_steps", "config")}
    warmup_steps = settings.load({}, own_flags, environment).warmup_steps
    return Job(command, environment | settings.as_variables({"warmup_steps": warmup_steps}), timeout_s), warmup_steps


def _check_writable(path: Path) -> None:
    """Leave an old file as it is, and no new one, in case the job fails."""
    try:
        existed = os.path.lexists(path)
        path.open("a").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise CommandError(f"--json {path} cannot be written: {error.strerror}") from None


def _check_run(plan: Plan, records: list[Record], stock: list[Record]) -> None:
    if any((each.report is not None) != plan.tuned for each in records):
        raise CommandError(
            f"the plugin was {'off' if plan.tuned else 'on'} at the end of the {plan.name} run, so there is nothing to "
            "compare. The job must not call tuned_kernels.disable(), set TUNED_KERNELS=0 or clear its environment, "
            "and its Python needs Triton."
        )
    before, now = ([each.rank for each in run] for run in (stock, records))
    if before != now:
        raise CommandError(f"the ranks that trained were {before} in the stock run, and {now} in the tuned run")
    for first, second in zip(stock, records, strict=True):
        if len(second.losses) < len(first.losses):  # a pipe to `tee`, or a handler, hides a job's exit status
            raise CommandError(
                f"the tuned run ended after step {len(second.losses)}, and the stock run went on to step "
                f"{len(first.losses)}. Look for an error in the job's output above: a script may hide its exit status. "
                "If there is none, the job may have resumed from what the stock run saved, or may end by the clock."
            )
