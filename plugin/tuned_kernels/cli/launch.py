"""`tuned-kernels launch` checks the settings, puts them in the environment, and becomes the command."""

import os
import shutil
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from tuned_kernels import settings
from tuned_kernels.reporting.journal import say
from tuned_kernels.settings import files


def run(flags: Mapping[str, str], command: list[str]) -> NoReturn:
    """The command replaces this process, so its arguments, input, signals and exit status are its own."""
    environment = dict(os.environ)
    if settings.switch(environment) is False:
        say("TUNED_KERNELS=0 keeps the plugin off")
    else:
        environment = environment_for(flags, command)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except (OSError, ValueError) as error:
        say(f"cannot run {command[0]!r}: {getattr(error, 'strerror', error)}")
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)  # as a shell does


def environment_for(flags: Mapping[str, str], command: list[str]) -> dict[str, str]:
    """Check the settings, and return the environment in which the command runs with the plugin on."""
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        raise settings.SettingsError(
            "TORCH_DEVICE_BACKEND_AUTOLOAD is not 1, so torch would not load the plugin: unset it"
        )
    chosen = settings.load({}, flags, os.environ, "--")
    # The job itself would only warn of these, and not before its freeze.
    for name, path in (("report", chosen.report), ("table", chosen.table)):
        if path and path != settings.NO_FILE:
            files.check_place(name, Path(path), is_folder=name == "report")
    _warn_of_another_python(command[0])
    return {**os.environ, settings.SWITCH_VARIABLE: "1", **settings.as_variables(flags)}


def _warn_of_another_python(program: str) -> None:
    """A Python that lacks the package would ignore the variables in silence."""
    found = shutil.which(program)
    is_python = Path(program).name.startswith(("python", "torchrun", "accelerate"))
    if (
        found
        and is_python
        and sys.prefix != sys.base_prefix
        and Path(found).parent.resolve() != Path(sys.executable).parent.resolve()
    ):
        say(f"{found} is outside this environment, {sys.prefix}: the plugin is on only if it is installed there too")
