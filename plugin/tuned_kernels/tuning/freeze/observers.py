"""What the plugin watches in torch and Triton: a new process group, skipped steps, and other kernels' tunings."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

from tuned_kernels.patching.registry import Registry
from tuned_kernels.runtime import triton_internals
from tuned_kernels.tuning.freeze import ranks
from tuned_kernels.tuning.freeze.steps import StepCounter
from tuned_kernels.tuning.tuner import Tuner

_SEAT_TIMEOUT_S = 10


def register(registry: Registry, tuner: Callable[[], Tuner], steps: Callable[[], StepCounter]) -> None:
    registry.register("observer.scaler", "torch.amp.grad_scaler:GradScaler.step", functools.partial(_scaling, steps))
    registry.register("observer.process_group", "torch.distributed.distributed_c10d:init_process_group", _joining)
    registry.register(
        "observer.autotune", triton_internals.AUTOTUNER_BENCH, functools.partial(_counting_tunings, tuner)
    )


def join_group(renew: bool = False) -> None:
    """Take a seat before the first collective, so that all ranks know the attempt by the time that any freezes."""
    if ranks.in_group():
        with contextlib.suppress(RuntimeError, TimeoutError):  # the freeze tries again, and warns
            ranks.within(_SEAT_TIMEOUT_S, ranks.membership(renew).take_seat)


def _joining(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        join_group(renew=True)
        return result

    return init_process_group


def _scaling(steps: Callable[[], StepCounter], original: Callable[..., Any]) -> Callable[..., Any]:
    """A step that an fp16 overflow skips still counts, since ranks need not overflow together."""

    @functools.wraps(original)
    def step(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        with steps().whole_step(optimizer):
            return original(self, optimizer, *args, **kwargs)

    return step


def _counting_tunings(current: Callable[[], Tuner], original: Callable[..., Any]) -> Callable[..., Any]:
    """The configs of one key are all timed before the autotuner's cache grows."""
    counted: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    @functools.wraps(original)
    def bench(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if counted.get(self) != len(self.cache):
            counted[self], tuner = len(self.cache), current()
            tuner.journal.tunings += 1
            tuner.journal.tunings_after_freeze += tuner.frozen
        return original(self, *args, **kwargs)

    return bench
