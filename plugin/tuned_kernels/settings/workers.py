"""How a process that has the plugin on passes its settings to the processes that train for it. Imports no torch."""

import json
import os
import sys
import zlib
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote, unquote

import msgspec

from tuned_kernels import settings
from tuned_kernels.settings import flags

# `tuned_kernels_autoload` knows the first two names as well.
FOR_WORKER = "_TUNED_KERNELS_FOR_WORKER"  # it is set for one process: a spawned worker, or one of Ray's
FOR_RANKS = "_TUNED_KERNELS_FOR_RANKS"  # every subprocess inherits it, and only those that are given a RANK heed it
_OVERRULED = "_TUNED_KERNELS_OVERRULED_COMMAND"


class Workers:
    """What this process has for its workers."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}  # they stay across `disable`, as the settings given to `enable` do
        self.packed: str | None = None  # None while the plugin is off

    def offer(self, chosen: settings.Settings, named: Iterable[str]) -> None:
        """Pass on the settings that were named or are not at their defaults, and leave the rest to the worker.

        They are resolved, since a worker on another node may have neither our settings file nor our variables.
        """
        named, defaults = {*named, *self.values}, settings.Settings()
        values = msgspec.structs.asdict(chosen).items()
        self.values = settings.escaped(
            {name: value for name, value in values if name in named or value != getattr(defaults, name)}
        )
        # In one word with no dollar sign: some launchers drop a variable that holds a space, and Ray expands `$NAME`.
        self.packed = quote(json.dumps([self.values, _variables()]))
        if FOR_RANKS in os.environ:
            self.offer_to_ranks()

    def offer_to_ranks(self) -> None:
        """Reach the ranks of a launcher that this process runs as a subprocess. A rank's own subprocesses are none."""
        if self.packed and "RANK" not in os.environ:
            os.environ[FOR_RANKS] = self.packed

    def withdraw(self) -> None:
        self.packed = None
        os.environ.pop(FOR_RANKS, None)
        if flags.concerns_us(sys.argv):  # a spawned worker gets a copy of the command line
            os.environ[_OVERRULED] = _command_digest()


def command_line() -> list[str]:
    """Return this process's arguments, or none if they are those of a parent that has since called `disable`."""
    return [] if os.environ.get(_OVERRULED) == _command_digest() else sys.argv


def take_inherited() -> dict[str, Any] | None:
    """Return the parent's settings, if this process is its worker. The worker's own subprocesses will not see them."""
    for_ranks = os.environ.pop(FOR_RANKS, None) if "RANK" in os.environ or FOR_WORKER in os.environ else None
    packed = os.environ.pop(FOR_WORKER, for_ranks)
    return unpack(packed) if packed else None


def unpack(packed: str) -> dict[str, Any]:
    """Return the parent's settings, less those for which this process has been given a variable of its own."""
    values, parents_variables = json.loads(unquote(packed))
    own = {name for name, text in _variables().items() if text != parents_variables.get(name)}
    return {name: value for name, value in values.items() if name not in own}


def _variables() -> dict[str, str]:
    texts = {name: os.environ.get(settings.VARIABLE_PREFIX + name.upper(), "") for name in settings.DESCRIPTIONS}
    return {name: text for name, text in texts.items() if text.strip()}


def _command_digest() -> str:
    return str(zlib.crc32(ascii(sys.argv).encode()))
