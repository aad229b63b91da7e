"""This process's place among the job's ranks, and a part of their store that no earlier attempt has written to."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch.distributed as dist

from tuned_kernels.runtime import torch_internals

_PREFIX = "tuned_kernels"
_JOIN_TIMEOUT_S = 10


class Position(NamedTuple):
    rank: int
    world_size: int


def in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def within(timeout_s: float, function: Callable[[], Any]) -> Any:
    """Raise TimeoutError if `function` takes too long. A store that has vanished can block for half an hour."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="tuned-kernels-store", daemon=True).start()
    return future.result(timeout_s)


class Membership:
    """This process as a rank of the default process group, in the current attempt at the job.

    A store can outlive a restart, and torchrun's count of restarts differs between nodes. So attempts are numbered
    in the store: a rank that finds itself registered already knows that it has been restarted, and opens the next one.
    """

    store: Any = None
    _group: Callable[[], object] | None = None  # a weak reference
    _position: Position | None = None
    _attempt: int | None = None
    _freezes = 0

    def position(self) -> Position:
        """The answer is still right at exit, when the group has been destroyed."""
        if in_group():
            return Position(dist.get_rank(), dist.get_world_size())
        rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
        launched = Position(int(rank), int(world_size)) if rank.isdecimal() and world_size.isdecimal() else None
        return self._position or launched or Position(0, 1)

    def join(self) -> None:
        """Register before the first collective, so that all ranks know the attempt by the time that any freezes."""
        if in_group() and not (self._group and self._group() is dist.group.WORLD):
            self._group, self._position = weakref.ref(dist.group.WORLD), self.position()
            self.store, self._attempt, self._freezes = torch_internals.default_store(), None, 0
            with contextlib.suppress(RuntimeError, TimeoutError):  # the freeze tries again, and warns
                within(_JOIN_TIMEOUT_S, lambda: self.register(dist.PrefixStore(_PREFIX, self.store)))

    def register(self, store: dist.Store) -> int:
        """Return the number of the current attempt, having entered this rank in it."""
        attempt = int(store.compare_set("attempt", "", "0"))
        while attempt != self._attempt:
            if store.add(f"{attempt}/rank/{self.position().rank}", 1) == 1:
                self._attempt = attempt
            else:
                attempt = int(store.compare_set("attempt", str(attempt), str(attempt + 1)))
        return attempt

    def next_freeze(self) -> dist.Store:
        """Return a store for one freeze, on a connection of its own, where a wait holds up nobody else's requests."""
        self._freezes += 1
        store = dist.PrefixStore(_PREFIX, self.store.clone())
        return dist.PrefixStore(f"{self.register(store)}/freeze/{self._freezes}", store)
