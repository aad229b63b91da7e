"""The ways to turn the plugin on, and the one place that hands its registry to the built-in patches.

While the plugin stays off, only the patches that teach a framework our flags and our keys in its files apply. They have
a registry of their own, which `exclude` does not reach, since the framework would refuse a command line that is meant
to work either way. The session and the other patches are imported when they are needed, as they bring Triton in.
"""

import argparse
import functools
import logging
import os
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from tuned_kernels import requirements, settings
from tuned_kernels.patching.registry import Registry
from tuned_kernels.reporting.journal import log
from tuned_kernels.settings import flags
from tuned_kernels.settings.errors import exiting_on_error
from tuned_kernels_patches import arguments


def enable(config: str | os.PathLike[str] | None = None, **settings: Any) -> None:
    """Swap the frameworks' layers, imported or not, and start the warm-up.

    `config` is a YAML, JSON or TOML file of settings. A second call only changes the settings that it names.
    """
    _enable(settings if config is None else {**settings, "config": config}, {})


def disable() -> None:
    """Put every patched attribute back.

    The settings that were given to `enable` stay for its next call, which starts a new warm-up and a new report.
    """
    if _session().is_enabled():
        _session().disable()
        _argument_patches().undo()


def register_patch(name: str, target: str, make: Callable[[Any], Any]) -> None:
    """While the plugin is on, replace `target`, written "package.module:Class.attribute", by `make(original)`."""
    _session().patches.register(name, target, make)


def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add `--use-tuned-kernels` and a `--tuned-kernels-*` flag for each setting. Parsing them turns the plugin on."""
    return flags.add_arguments(parser, _on_flags)


@exiting_on_error()
def start_up() -> None:
    """Do what the environment and the command line ask for."""
    _argument_patches().apply()
    switch = settings.switch(os.environ)
    if switch or (switch is None and flags.switch_in(sys.argv)):
        _enable({}, flags.settings_in(sys.argv))


def _on_flags(switch: bool, given: Mapping[str, str]) -> None:
    import torch  # noqa: F401  (first, as it may turn the plugin on)

    if switch or _session().is_enabled():
        _enable({}, given)


def _enable(keywords: Mapping[str, Any], given_flags: Mapping[str, Any]) -> None:
    if settings.switch(os.environ) is not False:
        _session().enable(keywords, given_flags)
        _argument_patches().apply()


@functools.cache
def _argument_patches() -> Registry:
    registry = Registry(functools.partial(log, logging.WARNING))
    arguments.register(registry, _on_flags, start_up)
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
    session.patches.more_rows.append(_argument_patches().describe)
    return session
