"""Count other libraries' compiles after the freeze, and find the argument that causes each."""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import triton

from tuned_kernels.runtime import build, triton_internals
from tuned_kernels.tuning.tuner import Tuner

_REMEMBERED = 256  # variants of one kernel
_NO_ARGUMENT = "(a launch option)"


class _Listener:
    """Triton has one slot for a listener, so this one calls the one that it displaced."""

    def __init__(self, tuner: Callable[[], Tuner], previous: Callable[..., None] | None) -> None:
        self.tuner, self.previous = tuner, previous

    def __call__(self, *, src: Any, **details: Any) -> None:
        if self is _listener:
            _note(self.tuner(), src)
        if self.previous:
            self.previous(src=src, **details)


_listener: _Listener | None = None
_variants: defaultdict[str, deque[dict[str, str]]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))


def listen(tuner: Callable[[], Tuner]) -> None:
    """Again at the freeze, since the script may have taken the slot."""
    global _listener
    if _listener is None or triton.knobs.compilation.listener is not _listener:
        triton.knobs.compilation.listener = _listener = _Listener(tuner, triton.knobs.compilation.listener)


def stop_listening() -> None:
    global _listener
    if _listener is not None and triton.knobs.compilation.listener is _listener:
        triton.knobs.compilation.listener = _listener.previous
    _listener = None
    _variants.clear()


def _note(tuner: Tuner, source: Any) -> None:
    name, variant = triton_internals.compiled_variant(source)
    if isinstance(source, build.Source):
        return  # the tuner counts our own, which stays right when a script takes the slot
    tuner.journal.compiles_after_freeze += tuner.frozen
    if not name or name.startswith("torch._inductor."):
        return
    if tuner.frozen and (earlier := list(_variants[name])):
        differences = [[each for each in variant if variant[each] != other.get(each)] for other in earlier]
        cause = min(differences, key=len)
        tuner.journal.recompiles[name, ", ".join(cause) or _NO_ARGUMENT] += 1
    _variants[name].append(variant)
