"""Our flags in `TrlParser`, and our keys in the file that its `--config` names.

A command such as `trl sft` parses its arguments with the script's parser, and passes on to the script those that this
parser knows. So ours reach the script, and not the launcher.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

from tuned_kernels.settings import flags, keys
from tuned_kernels.settings.errors import exiting_on_error
from tuned_kernels_patches.arguments import transformers

_WAITING = "_tuned_kernels_keys"


def config_file(original: Callable[..., Any]) -> Callable[..., Any]:
    """The file only gives defaults, so our keys wait on the parser until it sees the command line."""

    @functools.wraps(original)
    def set_defaults_with_config(self: Any, **file: Any) -> Any:
        vars(self)[_WAITING] = keys.ours(file)
        return original(self, **transformers.for_the_script(self, file))

    return set_defaults_with_config


def command_line(on_flags: flags.Act, on_keys: keys.Act, original: Callable[..., Any]) -> Callable[..., Any]:
    with_our_flags = transformers.command_line(on_flags, original)

    @functools.wraps(original)
    def parse_known_args(self: Any, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        args = list(sys.argv[1:] if args is None else args)
        if _WAITING in vars(self):  # even with no key of ours, as the file's block `env` may have set our variables
            with exiting_on_error():
                on_keys(vars(self).pop(_WAITING), "the file of --config", args)
        return with_our_flags(self, args, namespace)

    return parse_known_args
