"""Paths in settings: what a user types, and the absolute path that it stands for."""

import os
import string
from pathlib import Path

# Linux's limits, in bytes.
_LONGEST_PATH = 4095
_LONGEST_NAME = 255


def expand(text: str) -> str:
    """Fill in `$NAME`, `${NAME}` and `~`, and make the path absolute, since the script may change its folder later."""
    try:
        # An empty variable counts as unset, or `$SCRATCH/table.json` would lie in the root folder.
        text = string.Template(text).substitute({name: value for name, value in os.environ.items() if value})
    except KeyError as error:
        raise ValueError(f"the variable {error.args[0]} is not set") from None
    except ValueError:
        raise ValueError("a $ starts $NAME or ${NAME}; write $$ for a dollar sign") from None
    if not text:
        raise ValueError("the path is empty")
    if any(each < " " for each in text):
        raise ValueError("the path holds a control character")
    path = os.path.abspath(Path(text).expanduser())
    encoded = os.fsencode(path)
    if len(encoded) > _LONGEST_PATH or max(map(len, encoded.split(b"/"))) > _LONGEST_NAME:
        raise ValueError("the path is too long for a file system")
    return path


def escape(path: str) -> str:
    """Return the text that `expand` turns back into this absolute path, in any process."""
    return path.replace("$", "$$")
