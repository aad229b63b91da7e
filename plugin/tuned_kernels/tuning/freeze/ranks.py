"""This process among the job's ranks, and a corner of their store that no earlier attempt has written to."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

from tuned_kernels.runtime import torch_internals

Result = TypeVar("Result")

_PREFIX = "tuned_kernels"


@dataclass(frozen=True)
class Position:
    rank: int
    world_size: int


def in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def position() -> Position:
    """Still right at exit, when the group has been destroyed."""
    if in_group():
        return Position(dist.get_rank(), dist.get_world_size())
    if _membership:
        return _membership.position
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return Position(int(rank), int(world_size)) if rank.isdecimal() and world_size.isdecimal() else Position(0, 1)


def within(timeout_s: float, function: Callable[[], Result]) -> Result:
    """Raise TimeoutError if `function` takes too long. A store that has vanished can block for half an hour."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="tuned-kernels-store", daemon=True).start()
    return future.result(timeout_s)


class Membership:
    """This rank's seat in the current attempt at the job.

    A store can outlive a restart, and torchrun's count of restarts differs between nodes. So attempts are numbered
    in the store: a rank that finds its seat taken knows that it has been restarted, and opens the next attempt.
    """

    def __init__(self, position: Position, store: Any) -> None:
        self.group = id(dist.group.WORLD)
        self.position = position
        self._shared = store
        self.group_timeout_s: float = self._shared.timeout.total_seconds()
        self._attempt: int | None = None
        self._freezes = 0

    def take_seat(self, store: dist.Store | None = None) -> int:
        store = store or dist.PrefixStore(_PREFIX, self._shared)
        attempt = int(store.compare_set("attempt", "", "0"))
        while attempt != self._attempt:
            if store.add(f"{attempt}/seat/{self.position.rank}", 1) == 1:
                self._attempt = attempt
            else:
                attempt = int(store.compare_set("attempt", str(attempt), str(attempt + 1)))
        return attempt

    def next_freeze(self) -> dist.Store:
        """A store for one freeze, on a connection of its own, where a wait holds up nobody else's requests."""
        self._freezes += 1
        store = dist.PrefixStore(_PREFIX, self._shared.clone())
        return dist.PrefixStore(f"{self.take_seat(store)}/freeze/{self._freezes}", store)


_membership: Membership | None = None


def membership(renew: bool = False) -> Membership:
    global _membership
    if renew or _membership is None or _membership.group != id(dist.group.WORLD):
        _membership = Membership(position(), torch_internals.default_store())
    return _membership
