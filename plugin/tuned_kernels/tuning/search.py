"""Tune one key."""

import contextlib
import functools
import time

import torch

from tuned_kernels.journal import summarize
from tuned_kernels.launchers.device import Device
from tuned_kernels.launchers.keys import Config, Key
from tuned_kernels.tuning import families, timing
from tuned_kernels.tuning.trials import make_trial


class NoCandidateError(RuntimeError):
    """No config of a key could be built and gave the reference's result."""


def tune(key: Key, device: Device, deadline: float) -> Config | None:
    """The best config, or None if the monotonic clock passes `deadline` before the candidates are compiled."""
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
        launchers, problem = {}, "its result is wrong"
        for config in configs:
            try:
                launcher = families.make_launcher(key, config, device)
                if trial.is_right(launcher):
                    launchers[config] = launcher
            except torch.OutOfMemoryError:
                raise  # says nothing of this candidate
            except Exception as error:
                problem = summarize(error)
        if not launchers:
            raise NoCandidateError(f"no config works: {problem}")
        runs = [functools.partial(trial.run, launcher) for launcher in launchers.values()]
        return list(launchers)[timing.fastest(runs, device)]
