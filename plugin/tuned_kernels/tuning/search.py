"""Tune one key."""

import contextlib
import functools
import time
from typing import Any

import torch

from tuned_kernels.journal import summarize
from tuned_kernels.launchers.device import Device
from tuned_kernels.launchers.keys import Config, Key
from tuned_kernels.tuning import families, timing
from tuned_kernels.tuning.trials import Trial, make_trial


class NoCandidateError(RuntimeError):
    """No config of a key could be built and gave the reference's result."""


def tune(key: Key, device: Device, deadline: float) -> Config | None:
    """The best config, or None if the monotonic clock passes `deadline` before the candidates are compiled.

    Raises `torch.OutOfMemoryError` if there was no room to judge the default, which may then stay.
    """
    if time.monotonic() >= deadline:
        return None
    configs = families.candidates(key, device)
    wanted = [(key, config, device) for config in configs]
    families.compile_together(wanted, deadline - time.monotonic())
    if families.uncompiled(wanted) and time.monotonic() >= deadline:
        return None

    on_device = contextlib.nullcontext() if device.interpreted else torch.cuda.device(device.place)
    with on_device, torch.no_grad():
        trial = make_trial(key, device)
        launchers = _working_launchers(key, configs, device, trial)
        runs = [functools.partial(trial.run, launcher) for launcher in launchers.values()]
        return list(launchers)[timing.fastest(runs, device)]


def _working_launchers(key: Key, configs: list[Config], device: Device, trial: Trial) -> dict[Config, Any]:
    """Of the configs that build, give the reference's result, and fit in memory at the size that is timed."""
    launchers = {}
    problem, default_lacked_memory = "its result is wrong", False
    for config in configs:
        try:
            launcher = families.make_launcher(key, config, device)
            if trial.is_right(launcher):
                trial.run(launcher)
                launchers[config] = launcher
        except Exception as error:  # not kept: its traceback holds the candidate's buffers
            problem = summarize(error)
            default_lacked_memory |= config == configs[0] and isinstance(error, torch.OutOfMemoryError)
    if launchers:
        return launchers
    if default_lacked_memory:
        raise torch.OutOfMemoryError("there is no room on the device to try the candidates")
    raise NoCandidateError(f"no config works: {problem}")
