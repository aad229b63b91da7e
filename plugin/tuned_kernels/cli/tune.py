"""`tuned-kernels tune` finds the keys that a job will meet, and adds those that the table lacks."""

import os
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from tuned_kernels import settings
from tuned_kernels.cli import rehearsal
from tuned_kernels.cli.errors import CommandError
from tuned_kernels.reporting.journal import summarize
from tuned_kernels.runtime import device as devices
from tuned_kernels.runtime.device import Device
from tuned_kernels.settings import files
from tuned_kernels.tuning import search, table
from tuned_kernels.tuning.families import Key

_LONGEST_KEY_S = 600


def run(model: Path | None, widths: Sequence[int], dtypes: Sequence[str], flags: Mapping[str, str]) -> None:
    """Exit with 1 if a key cannot be tuned."""
    if model is None and not widths:
        raise CommandError("give a model's config.json, or --width")
    path = _table_path(flags)
    if settings.switch(os.environ) is False:
        raise CommandError("TUNED_KERNELS=0 keeps the plugin off, so there is nothing to tune")
    device = devices.current()
    if device is None:
        raise CommandError("there is no GPU to tune on: run this on the kind of card that the job will have")
    try:
        saved = table.read(path, device).configs
        keys = rehearsal.keys_met(model, widths, dtypes, device)
        missing = [key for key in keys if key not in saved]
        failures = _tune(missing, device, path)
    except table.TableError as error:
        raise CommandError(f"the table {path} cannot be used: {error}") from None
    for key, problem in failures.items():
        print(f"FAILED: {key}: {problem}")
    print(
        f"{len(keys)} keys on {device.name}: {len(missing) - len(failures)} tuned, "
        f"{len(keys) - len(missing)} already in {path}"
    )
    if failures:
        sys.exit(1)


def _table_path(flags: Mapping[str, str]) -> Path:
    path = table.location(settings.load({}, flags, os.environ, "--"))
    if path is None:
        raise CommandError("there is no file for the table, so the tunings would be lost: name one with --table")
    files.check_place("table", path, is_folder=False)
    return path


def _tune(keys: list[Key], device: Device, path: Path) -> dict[Key, str]:
    """Return the reason for each key that fails. The others are saved one by one, in case the run is interrupted."""
    failures = {}
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), disable=not keys) as progress:
        for key in progress.track(keys, description="tuning"):
            try:
                config = search.tune(key, device, deadline=time.monotonic() + _LONGEST_KEY_S)
                if config is None:
                    raise TimeoutError(f"its candidates did not compile in {_LONGEST_KEY_S} s")
            except Exception as error:
                failures[key] = summarize(error)
            else:
                table.add(path, device, {key: config})
    return failures
