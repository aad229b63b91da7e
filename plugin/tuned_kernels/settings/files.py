"""Read the small files that people type, and write files that no reader meets half done."""

import contextlib
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from tuned_kernels.settings import parsers
from tuned_kernels.settings.errors import SettingsError


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > parsers.LARGEST_FILE:
            raise ValueError("it is over 1 MiB")
        if not path.is_file():  # a pipe or a device may never end
            raise ValueError("it is not a regular file")
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise SettingsError(f"settings file {path} cannot be read: {error}") from None


def parse(text: str, path: Path) -> dict[str, Any]:
    """Parse TOML or JSON if the suffix says so, and else YAML."""
    try:
        values = parsers.BY_SUFFIX.get(path.suffix.lower(), parsers.BY_SUFFIX[".yaml"])(text)
    except Exception as error:  # PyYAML lets KeyError and others out, as for `!!bool maybe`
        cause = f"a tagged value is not valid ({error})" if isinstance(error, LookupError | AttributeError) else error
        raise SettingsError(f"settings file {path} cannot be read: {cause}") from None
    if not isinstance(values, dict | None):
        raise SettingsError(f"settings file {path} must map names to values, and holds a {type(values).__name__}")
    return {str(name): value for name, value in (values or {}).items()}


def check_place(name: str, path: Path, is_folder: bool) -> None:
    """Raise an error if something is in the way of the folder, or the file, that a setting names."""
    nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
    must_be_folder = is_folder or nearest != path
    if nearest.is_dir() != must_be_folder:
        fault = "a file, and must be a folder" if must_be_folder else "a folder, and must be a file"
        raise SettingsError(f"the {name} cannot be kept at {path}: {'it' if nearest == path else nearest} is {fault}")


def write_atomically(path: Path, content: bytes) -> None:
    """Replace a file in one step, so that a reader finds the old content or the new, even after a crash."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):  # there may be no old file, or no modes on this file system
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
