"""The tuning table on disk: JSON, shared between jobs, devices and versions."""

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Generic

import filelock
import msgspec
import platformdirs
from typing_extensions import TypeVar

from tuned_kernels.runtime.device import Device
from tuned_kernels.settings import NO_FILE, Settings
from tuned_kernels.settings.files import write_atomically
from tuned_kernels.tuning import families
from tuned_kernels.tuning.families import Config, Key, Platform
from tuned_kernels.tuning.foreign_choices import ForeignChoice

AnyKey = TypeVar("AnyKey", bound=Key, default=Key)
AnyConfig = TypeVar("AnyConfig", bound=Config, default=Config)

FORMAT = 1
_LARGEST_FILE = 2**24
_LOCK_TIMEOUT_S = 5


class TableError(Exception):
    """The file cannot be used, and must not be overwritten."""


class Table(msgspec.Struct):
    """What a file holds for one device."""

    configs: dict[Key, Config] = {}
    foreign: list[ForeignChoice] = []  # of every device


class Entry(msgspec.Struct, Generic[AnyKey, AnyConfig], frozen=True):
    """A key's config on one platform, in a file or between ranks. Decode it as `families.typed(Entry)`."""

    platform: Platform
    key: AnyKey
    config: AnyConfig | None  # None sends the key's calls to PyTorch, and is never saved


class _Header(msgspec.Struct):
    format: int


class _File(_Header):
    entries: list[dict[str, Any]]  # raw, so that those of other versions are kept as they are


def location(settings: Settings) -> Path | None:
    """Return the table's path, or None if no file is wanted or the default one has no place."""
    if settings.table is not None:
        return None if settings.table == NO_FILE else Path(settings.table)
    try:
        return platformdirs.user_cache_path("tuned-kernels") / "table.json"
    except RuntimeError:  # a container's user may have no home folder
        return None


def read(path: Path, device: Device | None) -> Table:
    """Read the file. Of our own keys, keep those tuned on this kind of device, with this Triton and these kernels."""
    keys = [tunable.key for family in families.registered() for tunable in family.tunables]
    here = [msgspec.to_builtins(families.platform(key, device)) for key in keys] if device else []
    found = Table()
    for number, raw in enumerate(_read_entries(path), start=1):
        try:
            if "kernel" in raw:
                found.foreign.append(msgspec.convert(raw, ForeignChoice))
            elif device and raw.get("platform") in here:
                entry = msgspec.convert(raw, families.typed(Entry))
                if entry.config not in families.candidates(entry.key, device):
                    raise TableError(f"entry {number} holds a config that its key cannot run with")
                found.configs[entry.key] = entry.config
        except (msgspec.ValidationError, ValueError, ArithmeticError, AttributeError) as error:
            raise TableError(f"entry {number} is not valid: {error}") from None
    return found


def add(
    path: Path, device: Device | None, configs: Mapping[Key, Config], foreign: Iterable[ForeignChoice] = ()
) -> None:
    """Merge with what the file holds now, which another job may have changed."""
    path = path.resolve()  # a link to a shared table stays a link
    own = (
        [Entry(families.platform(type(key), device), key, config) for key, config in configs.items()] if device else []
    )
    added = msgspec.to_builtins([*own, *foreign])
    replaced = set(map(_place, added))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_name(f"{path.name}.lock"), timeout=_LOCK_TIMEOUT_S):
            kept = [entry for entry in _read_entries(path) if _place(entry) not in replaced]
            lines = b",\n".join(map(msgspec.json.encode, kept + added))
            content = b'{"format": %d, "entries": [\n%s\n]}\n' % (FORMAT, lines)
            if len(content) > _LARGEST_FILE:
                raise TableError("it would be over 16 MiB")
            write_atomically(path, content)
    except (OSError, NotImplementedError) as error:  # the second is a file system without locks
        raise TableError(str(error)) from None


def _place(entry: dict[str, Any]) -> bytes:
    return msgspec.json.encode([entry.get(name) for name in ("platform", "kernel", "key")], order="sorted")


def _read_entries(path: Path) -> list[dict[str, Any]]:
    try:
        with contextlib.suppress(FileNotFoundError):
            if path.stat().st_size > _LARGEST_FILE:
                raise TableError("it is over 16 MiB")
            text = path.read_text(encoding="utf-8-sig")
            version = msgspec.json.decode(text, type=_Header).format
            if version != FORMAT:
                raise TableError(f"its format is {version}, and this release reads {FORMAT}")
            return msgspec.json.decode(text, type=_File).entries
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise TableError(str(error)) from None
    return []
