"""What the ranks tell each other at a freeze, through the process group's store.

A store, unlike a collective, can time out without poisoning the group. The first outcome written is everyone's.
"""

import contextlib
import itertools
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Generic

import msgspec
import torch.distributed as dist

from tuned_kernels.tuning import families
from tuned_kernels.tuning.foreign_choices import ForeignChoice
from tuned_kernels.tuning.freeze.ranks import Membership
from tuned_kernels.tuning.freeze.waiting import within
from tuned_kernels.tuning.signals import Signals
from tuned_kernels.tuning.table import AnyConfig, AnyKey, Entry

# A value over 8 MiB breaks a store's connection for good. This many keys stay under half of that.
MOST_KEYS = 4096
_MOST_FOREIGN_BYTES = 3 * 2**20
_REQUEST_TIMEOUT_S = 10


class Post(msgspec.Struct, Generic[AnyKey, AnyConfig]):
    """A rank's keys, each with the config that it runs now."""

    choices: list[Entry[AnyKey, AnyConfig]]
    named_table: dict[str, str] = {}  # for each kind of device, a digest of what the rank read at its start
    foreign: list[ForeignChoice] = []
    traits: dict[str, str] = {}  # what should be the same on every rank
    deterministic: bool = False
    timeout_s: float = 0  # the shortest of its groups'
    traffic: list[int] = []  # for each choice, the bytes that its key has moved in the warm-up


class Outcome(msgspec.Struct, Generic[AnyKey, AnyConfig]):
    choices: list[Entry[AnyKey, AnyConfig]]
    foreign: list[ForeignChoice] = []
    warnings: list[str] = []
    absent: list[int] | None = None  # the ranks whose posts did not count; None if rank 0 did not get to decide
    interrupted: bool = False  # by a signal

    def with_warning(self, warning: str) -> "Outcome[AnyKey, AnyConfig]":
        return msgspec.structs.replace(self, warnings=[*self.warnings, warning])


def fitting(foreign: list[ForeignChoice]) -> list[ForeignChoice]:
    """Keep as many choices as a message can hold. Other libraries may have any number of keys."""
    totals = itertools.accumulate(len(msgspec.json.encode(each)) + 1 for each in foreign)
    return foreign[: sum(total <= _MOST_FOREIGN_BYTES for total in totals)]


class Exchange:
    """One freeze's traffic, in named rounds: the senders post, and rank 0 publishes an outcome.

    Any rank can end a round for all by publishing one itself. It does so when its patience ends, or on a signal.
    Each method raises, within its time, if the store is lost.
    """

    def __init__(self, membership: Membership, signals: Signals, patience_s: float, timeout_s: float) -> None:
        self._membership, self._signals = membership, signals
        self._rank, world_size = membership.position()
        self._deadline = time.monotonic() + patience_s
        self._least_s = min(_REQUEST_TIMEOUT_S + world_size / 100, timeout_s / 8)
        self._store: dist.Store = self._request(membership.next_freeze)

    def post(self, name: str, post: Post, senders: Sequence[int]) -> None:
        """The last of the senders wakes rank 0."""

        def request() -> None:
            self._store.set(f"{name}/{self._rank}", _encode(post))
            if self._store.add(f"{name}/count", 1) == len(senders):
                self._store.set(f"{name}/complete", "")

        if self._rank in senders:
            self._request(request)

    def collect(self, name: str, senders: Sequence[int], wait_s: float, fallback: Outcome) -> dict[int, Post] | None:
        """Return the posts that come in time and that this release can read, or None if the round has been ended."""

        def request() -> dict[int, Post] | None:
            complete = not senders or self._wait(f"{name}/complete", wait_s)
            if self._store.check([f"{name}/outcome"]):
                return None
            present = [rank for rank in senders if complete or self._store.check([f"{name}/{rank}"])]
            values = self._store.multi_get([f"{name}/{rank}" for rank in present]) if present else []
            posts: dict[bytes, Post] = {}
            for value in set(values):  # most ranks post the same
                with contextlib.suppress(msgspec.DecodeError):
                    posts[value] = msgspec.json.decode(value, type=families.typed(Post))
            return {rank: posts[value] for rank, value in zip(present, values, strict=True) if value in posts}

        collected: dict[int, Post] | None = self._request(request, wait_s, lambda: self._interrupt(name, fallback))
        return collected

    def publish(self, name: str, outcome: Outcome) -> Outcome:
        """Return the outcome that was first, which need not be this one."""
        return _decode(self._request(lambda: self._store.compare_set(f"{name}/outcome", "", _encode(outcome))))

    def outcome(self, name: str, wait_s: float, fallback: Outcome, warning: str | None = None) -> Outcome:
        """Wait for the round's outcome. If none comes in time, end the round with the fallback and the warning."""

        def request() -> bytes:
            if self._wait(f"{name}/outcome", wait_s):
                return self._store.get(f"{name}/outcome")
            return _end_round(self._store, name, fallback.with_warning(warning) if warning else fallback)

        return _decode(self._request(request, wait_s, lambda: self._interrupt(name, fallback)))

    def leave(self, senders: Sequence[int], wait_s: float) -> None:
        """Rank 0 may host the store, and its script may end next: it waits until the others have their copy."""
        with contextlib.suppress(RuntimeError, TimeoutError):
            self._deadline = 0  # the outcome no longer depends on the store
            self.post("leave", Post([]), senders)
            if self._rank == 0 and senders:
                self._request(
                    lambda: self._wait("leave/complete", wait_s), wait_s, lambda: self._interrupt("leave", Outcome([]))
                )

    def _request(self, request: Callable[[], Any], wait_s: float = 0, wake: Callable[[], Any] = lambda: None) -> Any:
        """A request gets all the time that is left: a rank that took a slow store for a lost one would stand alone."""
        return within(max(self._deadline - time.monotonic(), wait_s + self._least_s), request, self._signals, wake)

    def _interrupt(self, name: str, fallback: Outcome) -> None:
        """The freeze's own connection is busy with the wait, so this goes through the group's."""
        _end_round(self._membership.this_freeze(), name, msgspec.structs.replace(fallback, interrupted=True))

    def _wait(self, key: str, wait_s: float) -> bool:
        try:
            self._store.wait([key], timedelta(seconds=max(wait_s, 0.01)))  # to a store, zero means for ever
        except dist.DistNetworkError:
            raise
        except RuntimeError:
            return False
        return True


def _end_round(store: dist.Store, name: str, outcome: Outcome) -> bytes:
    first = store.compare_set(f"{name}/outcome", "", _encode(outcome))
    store.set(f"{name}/complete", "")
    return first


def _decode(message: bytes) -> Outcome:
    outcome: Outcome = msgspec.json.decode(message, type=families.typed(Outcome))
    return outcome


def _encode(message: Post | Outcome) -> str:
    return msgspec.json.encode(message).decode()
