"""Our keys in an accelerate config."""

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from tuned_kernels import settings
from tuned_kernels.patching.registry import Declined
from tuned_kernels.settings import files, keys
from tuned_kernels.settings.errors import SettingsError, exiting_on_error


def accelerate_config(original: Callable[..., Any]) -> Callable[..., Any]:
    """In a program that is not Accelerate's own command, a file with no key of ours keeps the errors that it had."""
    with_our_keys = checking_every_file(original)
    if any(map(_is_accelerate, sys.orig_argv)):
        return with_our_keys

    @functools.wraps(original)
    def load_config_from_file(config_file: str | None) -> Any:
        text = ""
        with contextlib.suppress(SettingsError):
            text = files.read_text(_path(original, config_file))
        return (with_our_keys if keys.may_hold_block(text) else original)(config_file)

    return load_config_from_file


def checking_every_file(original: Callable[..., Any]) -> Callable[..., Any]:
    """Accelerate refuses unknown keys, so it reads a copy without ours. Its workers inherit the environment."""
    if sys.argv[1:2] == ["config"]:
        raise Declined("`accelerate config update` would write the file back without our keys")

    @functools.wraps(original)
    @exiting_on_error()
    def load_config_from_file(config_file: str | None) -> Any:
        path = _path(original, config_file)
        text = files.read_text(path)
        if not keys.may_hold_block(text):
            with contextlib.suppress(Exception):  # a file that it takes has no key of ours, and is not ours to judge
                return original(config_file)
        file = files.parse(text, path)
        # Accelerate is left to refuse a setting with no switch beside it, which would have no effect and say nothing.
        ours = {name: file.pop(name) for name in keys.ours(file)} if any(map(keys.is_switch_or_block, file)) else {}
        os.environ.update(settings.hand_down(ours, path, os.environ))
        with tempfile.NamedTemporaryFile("w", suffix=".yaml") as copy:
            try:
                yaml.safe_dump(file, copy)
                copy.flush()
                return original(copy.name)
            except Exception as error:
                raise SettingsError(f"Accelerate refuses {path}: {str(error).replace(copy.name, str(path))}") from None

    return load_config_from_file


def _path(original: Callable[..., Any], config_file: str | None) -> Path:
    return Path(config_file or sys.modules[original.__module__].default_config_file)


def _is_accelerate(argument: str) -> bool:
    name = os.path.basename(argument)
    return name in ("accelerate", "accelerate-launch") or name.startswith("accelerate.commands.")
