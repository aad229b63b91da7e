"""Read a folder of rank-N.json, as far as `tuned-kernels report` needs them. Other fields are ignored."""

import re
from pathlib import Path
from typing import Annotated

import msgspec

from tuned_kernels.cli.errors import CommandError

_NAME = re.compile(r"rank-(0|[1-9][0-9]*)\.json")
_MOST_RANKS = 2**20


class Recompile(msgspec.Struct):
    kernel: str
    argument: str
    count: int


class RankFile(msgspec.Struct):
    rank: int
    world_size: Annotated[int, msgspec.Meta(ge=1, le=_MOST_RANKS)]
    backend: str
    frozen_at_step: int | None
    table_digest: str | None
    tunings: int
    tunings_after_freeze: int
    compiles_after_freeze: int
    misses: int
    warnings: list[str] = []
    recompiles: list[Recompile] = []


def read_folder(folder: Path) -> tuple[list[RankFile], dict[int, str]]:
    """The files in the order of their ranks; and for each rank whose file cannot be read, why."""
    try:
        paths = {int(match[1]): path for path in folder.iterdir() if (match := _NAME.fullmatch(path.name))}
    except OSError as error:
        raise CommandError(f"the folder {folder} cannot be read: {error.strerror}") from None
    if not paths:
        raise CommandError(f"{folder} holds no rank-N.json; a job writes them to the folder of its setting report")
    files, unreadable = [], {}
    for rank in sorted(paths):
        try:
            files.append(_read(paths[rank], rank))
        except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
            unreadable[rank] = getattr(error, "strerror", None) or str(error)
    return files, unreadable


def _read(path: Path, rank: int) -> RankFile:
    file = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=RankFile)
    if file.rank != rank or rank >= file.world_size:
        raise ValueError(f"it holds the report of rank {file.rank} of {file.world_size}")
    return file
