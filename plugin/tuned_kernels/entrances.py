"""The ways in for a script that nobody edits. Imports no torch while the plugin stays off.

An entrance is a patch that teaches a framework our flags or our keys in its files. It applies while the plugin is off
too, and `exclude` does not reach it: the framework would refuse a command line that is meant to work either way.
"""

import functools
import logging
import os
import sys

from tuned_kernels import flags, settings
from tuned_kernels.imports import import_patches
from tuned_kernels.journal import log
from tuned_kernels.registry import Registry

registry = Registry(functools.partial(log, logging.WARNING))


def open_all() -> None:
    import_patches("entrances")
    registry.apply()


def start_up() -> None:
    """Do what the environment and the command line ask for."""
    try:
        open_all()
        switch = settings.switch(os.environ)
        if switch or (switch is None and flags.switch_in(sys.argv)):
            from tuned_kernels import session

            session.enable_with_flags(flags.settings_in(sys.argv))
    except settings.SettingsError as error:
        # Torch would bury any other exception under advice to switch its autoload off.
        raise SystemExit(f"tuned-kernels: {error}") from None
