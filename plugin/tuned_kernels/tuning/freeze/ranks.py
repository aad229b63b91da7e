"""This process's place among the job's ranks, and a part of their store that no earlier attempt has written to."""

import contextlib
import os
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.utils.data import get_worker_info

from tuned_kernels.reporting import provenance
from tuned_kernels.runtime import distributed_internals, torch_internals
from tuned_kernels.tuning.freeze.waiting import within

_PREFIX = "tuned_kernels"
_JOIN_TIMEOUT_S = 10


class Position(NamedTuple):
    rank: int
    world_size: int


def in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _is_default_group(reference: Callable[[], object] | None) -> bool:
    return in_group() and reference is not None and reference() is dist.group.WORLD


class Membership:
    """This process as a rank of the default process group, in the current attempt at the job.

    A store can outlive a restart, and torchrun's count of restarts differs between nodes. So attempts are numbered
    in the store: a rank that finds itself registered already knows that it has been restarted, and opens the next one.
    """

    # Weak references. Holding the group or its store would keep a port bound, or a file in place, after its end.
    _group: Callable[[], object] | None = None
    _inherited: Callable[[], object] | None = None
    _position: Position | None = None
    _attempt: int | None = None
    _freezes = 0
    run: str | None = None  # the name that all ranks of this attempt share

    def __init__(self, on_join: Callable[[], None] = lambda: None) -> None:
        self._on_join = on_join

    def position(self) -> Position:
        """The answer is still right at exit, when the group has been destroyed."""
        if in_group():
            return Position(dist.get_rank(), dist.get_world_size())
        rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
        launched = Position(int(rank), int(world_size)) if rank.isdecimal() and world_size.isdecimal() else None
        return self._position or launched or Position(0, 1)

    def note_fork(self) -> None:
        """Call this in the child of a fork. The group that it has inherited stays its parent's."""
        self._inherited = weakref.ref(dist.group.WORLD) if in_group() else None

    def takes_part(self) -> bool:
        """Say whether this process is a rank, and not a data loader's worker or another child of one."""
        return get_worker_info() is None and not _is_default_group(self._inherited)

    def join(self) -> None:
        """Register before the first collective, so that all ranks know the attempt by the time that any freezes."""
        if in_group() and self.takes_part() and not _is_default_group(self._group):
            self._group, self._position = weakref.ref(dist.group.WORLD), self.position()
            self._attempt, self._freezes, self.run = None, 0, None
            with contextlib.suppress(RuntimeError, TimeoutError):  # the freeze tries again, and warns
                within(_JOIN_TIMEOUT_S, lambda: self.register(dist.PrefixStore(_PREFIX, self.store())))
            self._on_join()

    def store(self) -> Any:
        return torch_internals.default_store()

    def least_timeout_s(self) -> float:
        return distributed_internals.least_timeout_s()

    def register(self, store: dist.Store) -> None:
        """Enter this rank in the current attempt, unless it is in it already."""
        attempt = int(store.compare_set("attempt", "", "0"))
        while attempt != self._attempt:
            if store.add(f"{attempt}/rank/{self.position().rank}", 1) == 1:
                self._attempt = attempt
            else:
                attempt = int(store.compare_set("attempt", str(attempt), str(attempt + 1)))
                self.run = None
        self.run = self.run or store.compare_set(f"{attempt}/run", "", provenance.new_run()).decode()

    def next_freeze(self) -> dist.Store:
        """Return a store for one freeze, on a connection of its own, where a wait holds up nobody else's requests."""
        self._freezes += 1
        connection = self.store().clone()
        self.register(dist.PrefixStore(_PREFIX, connection))
        return self.this_freeze(connection)

    def this_freeze(self, connection: dist.Store | None = None) -> dist.Store:
        """Return the latest freeze's part of the store, by default on the group's own connection."""
        return dist.PrefixStore(f"{_PREFIX}/{self._attempt}/freeze/{self._freezes}", connection or self.store())
