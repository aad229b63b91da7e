"""Count other libraries' compiles, and Dynamo's recompiles, after the freeze, and find the cause of each."""

import functools
import re
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from triton import knobs

from tuned_kernels.runtime import build, triton_internals
from tuned_kernels.tuning.tuner import Tuner

_REMEMBERED = 256  # variants of one kernel
# What differs between recompiles of one cause: the graph's number, the sizes, and the comment and stack that follow.
_DYNAMO_DETAILS = re.compile(r"^\S*\d+/\d+\S*: |(\. expected |\s+# |\n).*", re.DOTALL)


class CompileCounter:
    """Triton has room for one compilation listener, so ours calls the one that it has displaced."""

    def __init__(self, tuner: Callable[[], Tuner]) -> None:
        self._tuner = tuner
        self._variants: defaultdict[str, deque[dict[str, str]]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))
        self._listener: Any = None
        self._displaced: Any = None

    def listen(self) -> None:
        """Call this again at the freeze, since the script may have set a listener of its own by then."""
        displaced = knobs.compilation.listener

        def listener(*, src: Any, **details: Any) -> None:
            # The tuner counts our own kernels, which stays right when a script displaces the listener.
            if listener is self._listener and not isinstance(src, build.Source):
                self._count(self._tuner(), *triton_internals.compiled_variant(src))
            if displaced:
                displaced(src=src, **details)

        if displaced is None or displaced is not self._listener:
            knobs.compilation.listener, self._listener, self._displaced = listener, listener, displaced

    def stop_listening(self) -> None:
        if self._listener and knobs.compilation.listener is self._listener:
            knobs.compilation.listener = self._displaced
        self._listener = None
        self._variants.clear()

    def counting_recompiles(self, find_reasons: Callable[..., list[str]]) -> Callable[..., list[str]]:
        """Wrap the function with which Dynamo finds out why it must compile a function again."""

        @functools.wraps(find_reasons)
        def counted(cache: Any, frame: Any, *args: Any, **kwargs: Any) -> list[str]:
            reasons, tuner = find_reasons(cache, frame, *args, **kwargs), self._tuner()
            if tuner.frozen and not kwargs.get("skip_logging"):  # that is a second look at the same recompile
                name = f"torch.compile of {frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
                cause = _DYNAMO_DETAILS.sub("", reasons[0])[:200] if reasons else "(unknown)"
                tuner.journal.recompiles[name, cause] += 1
            return reasons

        return counted

    def _count(self, tuner: Tuner, name: str, variant: dict[str, str]) -> None:
        tuner.journal.compiles_after_freeze += tuner.frozen
        if name and not name.startswith("torch._inductor."):
            if tuner.frozen and (earlier := list(self._variants[name])):
                cause = min(([each for each in variant if variant[each] != old.get(each)] for old in earlier), key=len)
                tuner.journal.recompiles[name, ", ".join(cause) or "(a launch option)"] += 1
            self._variants[name].append(variant)
