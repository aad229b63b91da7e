"""Count steps, so that every rank reaches the freeze at the same one, and hold a freeze back until it is safe."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tuned_kernels.runtime import device, torch_internals
from tuned_kernels.tuning.tuner import Tuner


class StepCounter:
    """The count is the highest of each optimizer's own and of the explicit one, so that none is counted twice.

    It never depends on which layers have run, since a pipeline stage may hold none that is swapped.
    """

    def __init__(
        self, tuner: Callable[[], Tuner], freeze: Callable[[], None], on_warm_up_step: Callable[[], None]
    ) -> None:
        self._tuner, self._on_warm_up_step = tuner, on_warm_up_step
        self.count = 0
        self._freeze = freeze
        self._explicit = 0
        self._by_optimizer = WeakIdKeyDictionary()  # an optimizer may have an `__eq__` of its own, and no hash
        self._postponed = False
        self._in_whole_step = False

    def count_explicit(self) -> None:
        if torch.compiler.is_compiling():
            torch_internals.never_traced(self.count_explicit)()
        else:
            self._explicit += 1
            self._advance(self._explicit)

    @contextlib.contextmanager
    def whole_step(self, optimizer: Any = None) -> Iterator[None]:
        """Count one step at the end, as the optimizer's if one is given, whether or not any optimizer steps inside.

        A rank that skips its update would otherwise wait in a collective for those that are in the freeze.
        """
        outer, self._in_whole_step = self._in_whole_step, True
        try:
            yield
        finally:
            self._in_whole_step = outer
        if optimizer is not None:
            self.count_optimizer(optimizer)
        elif not outer:
            self.count_explicit()

    def count_optimizer(self, optimizer: Any, *_: Any) -> None:
        # A deeper one is a wrapper's inner optimizer, or `super().step()`.
        if not self._in_whole_step and torch_internals.optimizer_step_depth() <= 1:
            self._by_optimizer[optimizer] = self._by_optimizer.get(optimizer, 0) + 1
            self._advance(self._by_optimizer[optimizer])

    def _advance(self, count: int) -> None:
        self.count = max(self.count, count)
        if warming_up := not self._tuner().frozen:
            self._on_warm_up_step()
        if self._postponed or (warming_up and self.count >= self._tuner().settings.warmup_steps):
            self.freeze_when_safe()

    def freeze_when_safe(self) -> None:
        """Freeze now if that is safe. If not, freeze at the end of this backward, or at a later step."""
        self._postponed = True
        if not torch.compiler.is_compiling() and torch_internals.in_backward():
            torch_internals.after_backward(self._catch_up)  # an optimizer that steps in backward has no later chance
        else:
            self._catch_up()

    def _catch_up(self) -> None:
        if self._postponed and not torch.compiler.is_compiling() and not device.is_capturing():
            self._postponed = False
            self._freeze()
