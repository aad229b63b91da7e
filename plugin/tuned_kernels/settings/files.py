"""Read the small files that people type, and write files that no reader meets half done."""

import contextlib
import json
import os
import shutil
import tomllib
import uuid
from pathlib import Path
from typing import Any

import yaml

LARGEST_TYPED_FILE = 2**20


class UnreadableError(Exception):
    """Its message follows the file's name."""


def read_mapping(path: Path) -> dict[str, Any]:
    """A TOML or JSON file by its suffix, else YAML. A key given twice is an error, where the last would win unseen."""
    try:
        if path.stat().st_size > LARGEST_TYPED_FILE:
            raise ValueError("it is over 1 MiB")
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() == ".toml":
            values = tomllib.loads(text)
        elif path.suffix.lower() == ".json":
            values = json.loads(text, object_pairs_hook=_unique)
        else:
            values = yaml.load(text, _UniqueKeyLoader)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise UnreadableError(f"cannot be read: {error}") from None
    if not isinstance(values, dict | None):
        raise UnreadableError(f"must map names to values, and holds a {type(values).__name__}")
    return {str(name): value for name, value in (values or {}).items()}


class _UniqueKeyLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _unique([(str(key.value), None) for key, _ in node.value])
        return super().construct_mapping(node, deep)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if name in values:
            raise ValueError(f"{name} is given twice")
        values[name] = value
    return values


def obstacle(path: Path, is_folder: bool) -> str | None:
    """Why no folder, or no file, can be at this absolute path, whoever asks."""
    nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
    if nearest == path and not is_folder:
        return "it is a folder, and must be a file" if path.is_dir() else None
    return None if nearest.is_dir() else f"{'it' if nearest == path else nearest} is a file, and must be a folder"


def write_atomically(path: Path, content: bytes) -> None:
    """A reader, or a kill, meets the old content or the new."""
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
