"""The ways to turn the plugin on, and the one place that hands its registry to the built-in patches.

While the plugin stays off, only the patches that teach a framework our flags and our keys in its files apply. They have
a registry of their own, which `exclude` does not reach, since the framework would refuse a command line that is meant
to work either way. The patches that reach a job's workers are in it too. The session and the other patches are
imported when they are needed, as they bring Triton in.
"""

import argparse
import functools
import logging
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from tuned_kernels import requirements, settings
from tuned_kernels.idle_settings import IdleSettings
from tuned_kernels.patching.registry import Registry
from tuned_kernels.reporting.journal import log
from tuned_kernels.settings import flags, keys, workers
from tuned_kernels.settings.errors import exiting_on_error
from tuned_kernels_patches import arguments
from tuned_kernels_patches import workers as worker_patches

_idle = IdleSettings()
_workers = workers.Workers()


def enable(config: str | os.PathLike[str] | None = None, **settings: Any) -> None:
    """Swap the frameworks' layers, imported or not, and start the warm-up, here and in the workers that start later.

    `config` is a YAML, JSON or TOML file of settings. A second call only changes the settings that it names.
    """
    _enable(settings if config is None else {**settings, "config": config}, {})
    _workers.offer_to_ranks()


def disable() -> None:
    """Put every patched attribute back, and leave the plugin off in the workers that start from now on.

    The settings that were given to `enable` stay for its next call, which starts a new warm-up and a new report.
    """
    _idle.forget()
    if _session().is_enabled():
        _session().disable()
    if _workers.packed:
        _workers.withdraw()
        _launcher_patches().undo()


def register_patch(name: str, target: str, make: Callable[[Any], Any]) -> None:
    """While the plugin is on, replace `target`, written "package.module:Class.attribute", by `make(original)`."""
    _session().patches.register(name, target, make)


def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add `--use-tuned-kernels` and a `--tuned-kernels-*` flag for each setting. Parsing them turns the plugin on."""
    return flags.add_arguments(parser, _on_flags)


@exiting_on_error()
def start_up() -> None:
    """Do what the environment, the parent process and the command line ask for."""
    teach_frameworks()
    switch, inherited, command = settings.switch(os.environ), workers.take_inherited(), workers.command_line()
    if switch is False:
        return
    if switch or flags.switch_in(command, default=inherited is not None):
        _enable({}, (inherited or {}) | flags.settings_in(command))
    elif flags.switch_in(command, default=True):
        _idle.add_flags(flags.settings_in(command))


def teach_frameworks() -> None:
    """Let the frameworks take our flags and our keys, whether the plugin is on or off."""
    _launcher_patches().apply(
        lambda name: "the plugin is off" if name.startswith(worker_patches.PREFIX) and not _workers.packed else None
    )


def _on_flags(switch: bool | None, given: Mapping[str, str]) -> None:
    import torch  # noqa: F401  (first, as it may turn the plugin on)

    if switch or _workers.packed:
        _enable({}, given)
        _workers.offer_to_ranks()
    elif switch is False:
        _idle.forget()
    elif settings.switch(os.environ) is None and flags.switch_in(sys.argv, default=True):
        _idle.add_flags(given)


def _on_keys(ours: Mapping[str, Any], path: Path | str, command: Sequence[str]) -> None:
    variables = settings.hand_down(ours, path, os.environ)
    wanted = variables.pop(settings.SWITCH_VARIABLE, None)  # in the environment, it would outlast `disable`
    os.environ.update(variables)
    if settings.switch(os.environ) or (wanted and flags.switch_in(command, default=True)) or _workers.packed:
        _on_flags(True, {})
    elif any(map(keys.is_switch_or_block, ours)):  # the file or the command line says no
        _idle.forget()
    elif settings.switch(os.environ) is None and flags.switch_in(command, default=True):
        _idle.add_names(ours)


@exiting_on_error()
def _adopt(packed: str) -> None:
    """Turn the plugin on in a spawned worker. One that has no use for torch does not pay for its import."""
    os.environ.pop(workers.FOR_RANKS, None)  # it may give itself a RANK, which its subprocesses would then inherit
    if "torch" in sys.modules:
        _enable(workers.unpack(packed), {})
    else:
        os.environ[workers.FOR_WORKER] = packed


def _enable(keywords: Mapping[str, Any], given_flags: Mapping[str, Any]) -> None:
    if settings.switch(os.environ) is False:
        return
    given_flags = {**_idle.flags, **given_flags}
    was_on = _session().is_enabled()
    try:
        _session().enable(keywords, given_flags)
    except BaseException:
        if was_on and not _session().is_enabled():  # a patch has failed under `strict`, which turns the plugin off
            disable()
        raise
    _idle.forget()
    if _session().is_enabled():
        from tuned_kernels.state import current

        chosen = current().settings
    else:  # there is no Triton here, but a Ray driver's actors may have one
        chosen = settings.load(keywords, _workers.values | given_flags, os.environ)
    _workers.offer(chosen, map(keys.spelt, (*keywords, *given_flags)))
    teach_frameworks()


@functools.cache
def _launcher_patches() -> Registry:
    registry = Registry(functools.partial(log, logging.WARNING))
    arguments.register(registry, _on_flags, _on_keys)
    worker_patches.register(registry, lambda: _workers.packed, _adopt)
    return registry


@functools.cache
def _session() -> ModuleType:
    """Return the session, with the built-in patches registered, or its stand-in if there is no usable Triton."""
    if requirements.triton_problem():
        from tuned_kernels import without_triton

        return without_triton
    from tuned_kernels import session
    from tuned_kernels_patches import layers

    layers.register(session.patches)
    session.patches.more_rows.append(_launcher_patches().describe)
    return session
