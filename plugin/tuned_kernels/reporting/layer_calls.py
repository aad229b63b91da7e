"""Find out which layer makes each call of the warm-up, at no cost to the calls after it.

The call path counts with `calls[op, reason] += 1`, and knows no layer. In the warm-up those counts are of a subclass of
int, whose `+=` also looks up the stack for the layer that is running. Afterwards they are plain ints again.
"""

import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

Outcome = tuple[str, str | None]  # an op, and the reason why a call went to PyTorch; None if it ran on Triton

_MOST_CALLS = 50_000
_MOST_BEFORE_TRAINING = 2000  # a process that only infers never reaches the freeze, and must not pay for long
# The innermost layer may be no part of the model, like a loss that is made for one call. A hub function is two such.
_DEPTH = 3


class Seen(NamedTuple):
    layers: list[Any]  # that were running, from the innermost on; None for one that no longer exists
    outcome: Outcome
    calls: int


class _Tally:
    """The calls with one outcome, by the layers that were running."""

    def __init__(self, owner: "LayerCalls") -> None:
        self.owner = owner
        self.references: dict[tuple[int, ...], list[weakref.ref[Any]]] = {}
        self.calls: defaultdict[tuple[int, ...], int] = defaultdict(int)


class _Count(int):
    tally: _Tally

    def __iadd__(self, calls: int) -> int:
        tally = self.tally
        tally.owner.calls_left -= 1
        if tally.owner.calls_left < 0:
            tally.owner.pause()
            return self + calls
        layers = _running_layers()
        key = tuple(map(id, layers))  # a layer has one weak reference while that is held, and may have no hash
        tally.references[key] = layers
        tally.calls[key] += calls
        return _counted(self + calls, tally)


def _counted(calls: int, tally: _Tally) -> _Count:
    count = _Count(calls)
    count.tally = tally
    return count


def _running_layers() -> list[weakref.ref[Any]]:
    """Return the innermost few. Reading a frame's locals keeps them alive, so no frame of a `forward` is read."""
    layers: list[weakref.ref[Any]] = []
    frame: Any = sys._getframe(2)
    while frame is not None and len(layers) < _DEPTH:
        if frame.f_code.co_qualname == "Module._call_impl" and (layer := frame.f_locals.get("self")) is not None:
            layers.append(weakref.ref(layer))
        frame = frame.f_back
    return layers


class LayerCalls:
    def __init__(self, calls: defaultdict[Outcome, int]) -> None:
        self.calls_left = 0
        self._calls = calls
        self._tallies: dict[Outcome, _Tally] = {}
        self._at_stop: dict[Outcome, int] | None = None
        self._awaits_training = False

    def start(self) -> None:
        """Call this before the first call is counted."""
        self._awaits_training = True
        self._resume(_MOST_BEFORE_TRAINING)

    def note_training(self) -> None:
        """A call that autograd follows has been met."""
        if self._awaits_training:
            self._awaits_training = False
            self._resume(_MOST_CALLS)

    def stop(self) -> None:
        self._awaits_training = False
        self.pause()

    def _resume(self, calls: int) -> None:
        tallies = self._tallies or self._live_tallies()
        self.calls_left, self._tallies, self._at_stop = calls, {}, None
        self._calls.default_factory = lambda: _counted(0, _Tally(self))
        for outcome, count in dict(self._calls).items():
            self._calls[outcome] = _counted(count, tallies.get(outcome) or _Tally(self))

    def pause(self) -> None:
        if self._at_stop is None:
            self.calls_left, self._calls.default_factory = 0, int
            self._tallies = self._live_tallies()
            self._at_stop = {outcome: int(count) for outcome, count in dict(self._calls).items()}
            self._calls.update(self._at_stop)

    def seen(self) -> Iterator[Seen]:
        for outcome, tally in (self._tallies or self._live_tallies()).items():
            for key, calls in dict(tally.calls).items():
                yield Seen([each() for each in tally.references[key]], outcome, calls)

    def before_and_after(self) -> tuple[dict[Outcome, int], dict[Outcome, int]]:
        """Return the counts of the whole process: those that are known by layer, and those since."""
        now = {outcome: int(count) for outcome, count in dict(self._calls).items()}
        before = now if self._at_stop is None else self._at_stop
        return before, {outcome: more for outcome, count in now.items() if (more := count - before.get(outcome, 0))}

    def _live_tallies(self) -> dict[Outcome, _Tally]:
        return {outcome: count.tally for outcome, count in dict(self._calls).items() if isinstance(count, _Count)}
