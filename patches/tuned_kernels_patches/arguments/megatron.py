"""Our flags in Megatron's parser, and our keys in its YAML file."""

import argparse
import contextlib
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tuned_kernels.settings import files, flags, keys
from tuned_kernels.settings.errors import SettingsError, exiting_on_error


def parser(on_flags: flags.Act, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def add_megatron_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        return flags.add_arguments(original(parser), on_flags)

    return add_megatron_arguments


def yaml_file(on_keys: keys.Act, original: Callable[..., Any]) -> Callable[..., Any]:
    """`--yaml-cfg` drops the parsed flags. Ours have acted by then, and the file may hold our keys instead."""

    @functools.wraps(original)
    @exiting_on_error()
    def load_yaml(yaml_path: str) -> Any:
        path, text = Path(yaml_path), ""
        with contextlib.suppress(SettingsError):  # it may have no key of ours, and is then not ours to judge
            text = files.read_text(path)
        if keys.may_hold_block(text):
            files.parse(text, path)  # first, since Megatron would write nested aliases out for ever
        arguments = original(yaml_path)
        if any(map(keys.is_switch_or_block, vars(arguments))):
            on_keys(keys.ours(files.parse(files.read_text(path), path)), path, sys.argv)
        return arguments

    return load_yaml
