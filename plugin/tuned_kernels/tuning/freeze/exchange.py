"""What the ranks tell each other at a freeze, through the process group's store.

A store, unlike a collective, can time out without poisoning the group. The first outcome written is everyone's.
"""

import contextlib
import itertools
import time
from datetime import timedelta
from typing import Generic

import msgspec
import torch.distributed as dist

from tuned_kernels.tuning import families
from tuned_kernels.tuning.foreign_choices import ForeignChoice
from tuned_kernels.tuning.freeze import ranks
from tuned_kernels.tuning.table import AnyConfig, AnyKey, Entry

# A value over 8 MiB breaks a store's connection for good. This many keys stay under half of that.
MOST_KEYS = 4096
_MOST_FOREIGN_BYTES = 3 * 2**20
_REQUEST_TIMEOUT_S = 10


class Post(msgspec.Struct, Generic[AnyKey, AnyConfig]):
    """A rank's keys, each with the config that it runs now."""

    choices: list[Entry[AnyKey, AnyConfig]]
    named_table: dict[str, str]  # for each kind of device, a digest of what the rank read at its start
    foreign: list[ForeignChoice] = []
    traits: dict[str, str] = {}  # what should be the same on every rank
    deterministic: bool = False


class Outcome(msgspec.Struct, Generic[AnyKey, AnyConfig]):
    choices: list[Entry[AnyKey, AnyConfig]]
    foreign: list[ForeignChoice] = []
    warnings: list[str] = []

    def with_warning(self, warning: str) -> "Outcome[AnyKey, AnyConfig]":
        return Outcome(self.choices, self.foreign, [*self.warnings, warning])


def fitting(foreign: list[ForeignChoice]) -> list[ForeignChoice]:
    """As many as a message can hold. Their size is not ours to bound."""
    totals = itertools.accumulate(len(msgspec.json.encode(each)) + 1 for each in foreign)
    return foreign[: sum(total <= _MOST_FOREIGN_BYTES for total in totals)]


class Exchange:
    """One freeze's traffic. Each method raises, within its time, if the store is lost."""

    def __init__(self, membership: ranks.Membership, patience_s: float) -> None:
        self._position = membership.position()
        self._deadline = time.monotonic() + patience_s
        self._least_s = min(
            _REQUEST_TIMEOUT_S + self._position.world_size / 100, membership.store.timeout.total_seconds() / 8
        )
        self._store = ranks.within(self._request_s(), membership.next_freeze)

    def _request_s(self, wait_s: float = 0) -> float:
        """How long a request that waits `wait_s` in the store may take.

        A rank that took a slow store for a lost one would miss what the others adopt.
        """
        return max(self._deadline - time.monotonic(), wait_s + self._least_s)

    def post(self, post: Post) -> None:
        ranks.within(self._request_s(), lambda: self._store.set(f"post/{self._position.rank}", _encode(post)))

    def collect(self, timeout_s: float) -> list[Post | None]:
        """Each rank's post, or None if it is late, or runs a release whose keys this one cannot read."""
        names = [f"post/{rank}" for rank in range(self._position.world_size)]

        def collect() -> list[Post | None]:
            complete = self._wait(names, timeout_s)
            present = names if complete else [name for name in names if self._store.check([name])]
            values = dict(zip(present, self._store.multi_get(present), strict=True))
            posts: dict[bytes | None, Post] = {}
            for value in set(values.values()):  # most ranks post the same
                with contextlib.suppress(msgspec.DecodeError):
                    posts[value] = msgspec.json.decode(value, type=families.typed(Post))
            return [posts.get(values.get(name)) for name in names]

        return ranks.within(self._request_s(timeout_s), collect)

    def outcome(self, timeout_s: float) -> Outcome | None:
        """What has been published, or is published in time."""

        def outcome() -> Outcome | None:
            ready = self._wait(["outcome"], timeout_s) if timeout_s else self._store.check(["outcome"])
            return _decode_outcome(self._store.get("outcome")) if ready else None

        return ranks.within(self._request_s(timeout_s), outcome)

    def publish(self, outcome: Outcome) -> Outcome:
        """Returns the outcome that was first, which need not be this one."""
        first = ranks.within(self._request_s(), lambda: self._store.compare_set("outcome", "", _encode(outcome)))
        return _decode_outcome(first)

    def acknowledge(self, timeout_s: float) -> None:
        """Rank 0 may host the store, and its script may end next: it waits until the others have their copy."""
        names = [f"done/{rank}" for rank in range(self._position.world_size)]
        with contextlib.suppress(RuntimeError, TimeoutError):
            ranks.within(self._least_s, lambda: self._store.set(names[self._position.rank], ""))
            if self._position.rank == 0 and timeout_s:
                ranks.within(timeout_s + self._least_s, lambda: self._wait(names, timeout_s))

    def _wait(self, names: list[str], timeout_s: float) -> bool:
        try:
            self._store.wait(names, timedelta(seconds=max(timeout_s, 0.01)))  # to a store, zero means for ever
        except dist.DistNetworkError:
            raise
        except RuntimeError:
            return False
        return True


def _decode_outcome(message: bytes) -> Outcome:
    outcome: Outcome = msgspec.json.decode(message, type=families.typed(Outcome))
    return outcome


def _encode(message: Post | Outcome) -> str:
    return msgspec.json.encode(message).decode()
