"""Tune a key: compile its candidates, check them and time them."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence

import torch

from tuned_kernels.reporting.journal import summarize
from tuned_kernels.runtime.device import Device
from tuned_kernels.tuning import families, timing
from tuned_kernels.tuning.families import Config, Key
from tuned_kernels.tuning.trials import Run, Trial


class NoCandidateError(RuntimeError):
    """No config of a key could be built and gave the reference's result."""


def compile_ahead(keys: Sequence[Key], device: Device, deadline: float, interrupted: Callable[[], bool]) -> None:
    """Compile the candidates of many keys together, in their order, since one key has too few to fill the cores.

    This takes at most about half of the time that is left, so that the first keys get to be timed. Nothing is timed
    meanwhile, as the compiler's threads would hold up the launches.
    """
    halfway = (time.monotonic() + deadline) / 2
    wanted = ((key, config, device) for key in keys for config in families.candidates(key, device))
    families.compile_together(wanted, lambda: interrupted() or time.monotonic() >= halfway)


def tune(key: Key, device: Device, deadline: float) -> Config | None:
    """Return the best config, or None if the monotonic clock passes `deadline` before the candidates are compiled.

    It raises `torch.OutOfMemoryError` if there was no room to judge the default, which may then stay.
    """
    if time.monotonic() >= deadline:
        return None
    configs = families.candidates(key, device)
    wanted = [(key, config, device) for config in configs]
    families.compile_together(wanted, lambda: time.monotonic() >= deadline)
    if families.uncompiled(wanted) and time.monotonic() >= deadline:
        return None

    on_device = contextlib.nullcontext() if device.interpreted else torch.cuda.device(device.place)
    with on_device, torch.no_grad():
        trial, is_right = families.make_trial(key, device)
        working = _working(key, configs, device, trial, is_right)
        return list(working)[timing.fastest([functools.partial(trial.run, run) for run in working.values()], device)]


def _working(
    key: Key, configs: list[Config], device: Device, trial: Trial, is_right: Callable[[Run], bool]
) -> dict[Config, Run]:
    """Return the `run` of each config that builds, gives the reference's result, and fits in memory when timed."""
    working = {}
    problem, default_lacked_memory = "its result is wrong", False
    for config in configs:
        try:
            run = families.make_launcher(key, config, device).run
            if is_right(run):
                trial.run(run)
                working[config] = run
        except Exception as error:  # not kept: its traceback holds the candidate's buffers
            problem = summarize(error)
            default_lacked_memory |= config == configs[0] and isinstance(error, torch.OutOfMemoryError)
    if working:
        return working
    if default_lacked_memory:
        raise torch.OutOfMemoryError("there is no room on the device to try the candidates")
    raise NoCandidateError(f"no config works: {problem}")
