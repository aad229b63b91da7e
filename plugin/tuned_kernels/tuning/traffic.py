"""What each key costs the step. Memory bounds the kernels, so that is the bytes that its launches read and write."""

import functools
from collections import Counter
from typing import Any, Protocol

from tuned_kernels.tuning import families
from tuned_kernels.tuning.families import Key
from tuned_kernels.tuning.trials import Run

# Several passes through a deep model. A job with no steps, such as generation, never freezes and must not pay for ever.
MOST_LAUNCHES = 2**13


class _Slot(Protocol):
    key: Key
    run: Run | None


class Traffic:
    """It counts a job's first launches. The count ends for all keys at once, so that their sums can be compared."""

    def __init__(self) -> None:
        self.bytes: Counter[Key] = Counter()
        self._launches_left = MOST_LAUNCHES
        self._wrapped: list[tuple[_Slot, Run, Run]] = []  # a slot, its wrapper, and the `run` inside that

    def watch(self, slot: _Slot) -> None:
        """Wrap the slot's `run`, unless the count has ended."""
        if self._launches_left > 0 and (run := slot.run):
            slot.run = wrapper = functools.partial(self._count, slot.key, run)
            self._wrapped.append((slot, wrapper, run))

    def end(self) -> None:
        """Take every wrapper out of the call path, for good."""
        wrapped, self._wrapped, self._launches_left = self._wrapped, [], 0
        for slot, wrapper, run in wrapped:
            if slot.run is wrapper:  # else it has had another config since
                slot.run = run

    def _count(self, key: Key, run: Run, *arguments: Any) -> Any:
        results = run(*arguments)
        self.bytes[key] += families.tunable_of(key).moved_bytes(results, *arguments)
        self._launches_left -= 1
        if self._launches_left <= 0:
            self.end()
        return results
