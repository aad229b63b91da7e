"""Count steps, so that every rank reaches the freeze at the same one, and hold a freeze back until it is safe."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tuned_kernels.runtime import torch_internals
from tuned_kernels.tuning.tuner import Tuner


class StepCounter:
    """The count is the highest of each optimizer's own and of the explicit one, so that none is counted twice.

    It never depends on which layers have run, since a pipeline stage may hold none that is swapped.
    """

    def __init__(self, tuner: Callable[[], Tuner], freeze: Callable[[], None]) -> None:
        self._tuner = tuner
        self.count = 0
        self._freeze = freeze
        self._explicit = 0
        self._by_optimizer: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._postponed = False
        self._at_end_of_backward = False
        self._in_whole_step = False
        self._hook: Any = None

    def watch_optimizers(self) -> None:
        self._hook = register_optimizer_step_post_hook(torch_internals.never_traced(self._count_optimizer))

    def stop_watching(self) -> None:
        self._hook.remove()

    def count_explicit(self) -> None:
        if torch.compiler.is_compiling():
            torch_internals.never_traced(self.count_explicit)()
            return
        self._explicit += 1
        self._advance(self._explicit)

    @contextlib.contextmanager
    def whole_step(self, optimizer: Any = None) -> Iterator[None]:
        """Counts once at its end, as the optimizer's if one is given, whether or not any optimizer steps inside.

        A rank that skips its update would otherwise wait in a collective for those that are in the freeze.
        """
        outer, self._in_whole_step = self._in_whole_step, True
        try:
            yield
        finally:
            self._in_whole_step = outer
        if optimizer is not None:
            self._count_optimizer(optimizer)
        elif not outer:
            self.count_explicit()

    def _count_optimizer(self, optimizer: Any, *_: Any) -> None:
        # A deeper one is a wrapper's inner optimizer, or `super().step()`.
        if not self._in_whole_step and torch_internals.optimizer_step_depth() <= 1:
            self._by_optimizer[optimizer] = self._by_optimizer.get(optimizer, 0) + 1
            self._advance(self._by_optimizer[optimizer])

    def _advance(self, count: int) -> None:
        self.count = max(self.count, count)
        tuner = self._tuner()
        if self._postponed or (not tuner.frozen and self.count >= tuner.settings.warmup_steps):
            self._freeze()

    def is_safe_point(self) -> bool:
        """Whether a freeze may run now. If not, it is run at the end of this backward, or at a later step."""
        if torch.compiler.is_compiling() or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            self._postponed = True
        elif torch_internals.in_backward() and not self._at_end_of_backward:
            self._postponed = True
            torch_internals.after_backward(self._finish_backward)
        else:
            self._postponed = False
        return not self._postponed

    def _finish_backward(self) -> None:
        """An optimizer that steps inside backward never reaches another safe point."""
        self._at_end_of_backward = True
        try:
            if self._postponed:
                self._freeze()
        finally:
            self._at_end_of_backward = False
