"""Our flags in `HfArgumentParser`, and our keys in the file of arguments that it reads."""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tuned_kernels.settings import flags, keys
from tuned_kernels.settings.errors import exiting_on_error


def command_line(on_flags: flags.Act, original: Callable[..., Any]) -> Callable[..., Any]:
    """Scripts unpack what the parser returns, which an argument of the usual kind would lengthen."""

    @functools.wraps(original)
    def parse_known_args(
        self: argparse.ArgumentParser, args: Iterable[str] | None = None, namespace: Any = None
    ) -> Any:
        args = list(sys.argv[1:] if args is None else args)
        if flags.concerns_us(args):  # else our flags could only make the script's abbreviations ambiguous
            flags.add_arguments(self, on_flags, unseen=True)
        return original(self, args, namespace)

    return parse_known_args


def dictionary(on_keys: keys.Act, original: Callable[..., Any]) -> Callable[..., Any]:
    """`parse_json_file` and `parse_yaml_file` end in `parse_dict` too."""

    @functools.wraps(original)
    def parse_dict(self: Any, args: Any, *more: Any, **options: Any) -> Any:
        if isinstance(args, Mapping) and (ours := keys.ours(args)):
            with exiting_on_error():
                on_keys(ours, "the script's arguments", sys.argv)
            args = for_the_script(self, args)
        return original(self, args, *more, **options)

    return parse_dict


def for_the_script(parser: Any, file: Mapping[str, Any]) -> dict[str, Any]:
    """Return a file's keys without ours. One that the script has declared itself is the script's as well."""
    declared = {field.name for each in parser.dataclass_types for field in dataclasses.fields(each)}
    ours = keys.ours(file)
    return {name: value for name, value in file.items() if name not in ours or name in declared}
