"""Which keys of a framework's file are ours. `settings.hand_down` says what they mean."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

SWITCH = "use_tuned_kernels"
BLOCK = "tuned_kernels"
PREFIX = "tuned_kernels_"  # of a setting that is written like its flag, as all keys in a file of arguments are

# Told of our keys in a file, of that file's name, and of the command line, which beats them.
Act = Callable[[Mapping[str, Any], Path | str, Sequence[str]], None]

_SWITCH_OR_BLOCK = re.compile(r"""^(?![ \t]*#).*tuned[-_]kernels["']?[ \t]*:""", re.MULTILINE)


def ours(file: Mapping[Any, Any]) -> dict[str, Any]:
    return {name: file[name] for name in file if is_switch_or_block(name) or spelt(name).startswith(PREFIX)}


def is_switch_or_block(name: Any) -> bool:
    return spelt(name) in (SWITCH, BLOCK)


def may_hold_block(text: str) -> bool:
    """Return whether a file seems to have the switch or the block, without parsing it."""
    return bool(_SWITCH_OR_BLOCK.search(text))


def spelt(name: Any) -> str:
    """Return a key with underscores in place of hyphens."""
    return str(name).replace("-", "_")
