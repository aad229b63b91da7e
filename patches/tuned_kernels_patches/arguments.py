"""The patches that teach the frameworks our flags, and our keys in their files."""

import argparse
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
from tuned_kernels.patching.registry import Declined, Registry
from tuned_kernels.settings import files, flags
from tuned_kernels.settings.errors import SettingsError, exiting_on_error

Function = Callable[..., Any]


def register(registry: Registry, act: flags.Act, start_up: Callable[[], None]) -> None:
    """`act` is told of our flags as they are parsed, and `start_up` does what the environment asks for."""
    offer, partial = registry.offer_once_imported, functools.partial
    offer("megatron.arguments", "megatron.training.arguments:add_megatron_arguments", partial(megatron_parser, act))
    offer("megatron.yaml", "megatron.training.yaml_arguments:load_yaml", partial(megatron_yaml, start_up))
    parser = "transformers.hf_argparser:HfArgumentParser.parse_known_args"
    offer("transformers.arguments", parser, partial(transformers_parser, act))
    offer("accelerate.config", "accelerate.commands.config.config_args:load_config_from_file", accelerate_config)


def megatron_parser(act: flags.Act, original: Function) -> Function:
    @functools.wraps(original)
    def add_megatron_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        return flags.add_arguments(original(parser), act)

    return add_megatron_arguments


def megatron_yaml(start_up: Callable[[], None], original: Function) -> Function:
    """`--yaml-cfg` drops the parsed flags. Ours have acted by then, and the file may hold our keys instead."""

    @functools.wraps(original)
    @exiting_on_error()
    def load_yaml(yaml_path: str) -> Any:
        path, text = Path(yaml_path), ""
        with contextlib.suppress(SettingsError):  # it may have no key of ours, and is then not ours to judge
            text = files.read_text(path)
        if settings.may_hold_block(text):
            files.parse(text, path)  # first, since Megatron would write nested aliases out for ever
        arguments = original(yaml_path)
        if any(map(settings.is_block_key, vars(arguments))):
            os.environ.update(settings.hand_down(files.parse(files.read_text(path), path), path, os.environ))
            start_up()
        return arguments

    return load_yaml


def transformers_parser(act: flags.Act, original: Function) -> Function:
    """Scripts unpack what `HfArgumentParser` returns, which an argument of the usual kind would lengthen."""

    @functools.wraps(original)
    def parse_known_args(self: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> Any:
        flags.add_arguments(self, act, unseen=True)
        return original(self, *args, **kwargs)

    return parse_known_args


def accelerate_config(original: Function) -> Function:
    """Accelerate refuses unknown keys, so it reads a copy without ours. Its workers inherit the environment."""
    if sys.argv[1:2] == ["config"]:
        raise Declined("`accelerate config update` would write the file back without our keys")

    @functools.wraps(original)
    @exiting_on_error()
    def load_config_from_file(config_file: str | None) -> Any:
        path = Path(config_file or sys.modules[original.__module__].default_config_file)
        text = files.read_text(path)
        if not settings.may_hold_block(text):
            with contextlib.suppress(Exception):  # a file that it takes has no key of ours, and is not ours to judge
                return original(config_file)
        file = files.parse(text, path)
        os.environ.update(settings.hand_down(file, path, os.environ))
        with tempfile.NamedTemporaryFile("w", suffix=".yaml") as copy:
            try:
                yaml.safe_dump({name: value for name, value in file.items() if not settings.is_block_key(name)}, copy)
                copy.flush()
                return original(copy.name)
            except Exception as error:
                raise SettingsError(f"Accelerate refuses {path}: {str(error).replace(copy.name, str(path))}") from None

    return load_config_from_file
