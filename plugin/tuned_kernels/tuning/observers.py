"""What the plugin watches in torch and Triton: a new process group, and other kernels' tunings and compiles."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import triton

from tuned_kernels import kernels, triton_internals
from tuned_kernels.registry import Registry
from tuned_kernels.tuning import ranks
from tuned_kernels.tuning.steps import StepCounter
from tuned_kernels.tuning.tuner import current

_SEAT_TIMEOUT_S = 10


def register(registry: Registry, steps: Callable[[], StepCounter]) -> None:
    registry.register("observer.scaler", "torch.amp.grad_scaler:GradScaler.step", functools.partial(_scaling, steps))
    registry.register("observer.process_group", "torch.distributed.distributed_c10d:init_process_group", _joining)
    registry.register("observer.autotune", triton_internals.AUTOTUNE_TARGET, _counting_tunings)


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


def _counting_tunings(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def prune_configs(*args: Any, **kwargs: Any) -> Any:
        tuner = current()
        tuner.journal.tunings += 1
        tuner.journal.tunings_after_freeze += tuner.frozen
        return original(*args, **kwargs)

    return prune_configs


class _CompileListener:
    """Triton has one slot for a listener, so this one calls the one that it displaced."""

    def __init__(self, previous: Callable[..., None] | None) -> None:
        self.previous = previous

    def __call__(self, *, src: Any, **details: Any) -> None:
        tuner = current()
        # The tuner counts our own, which stays right when a script takes the slot.
        if self is _listener and tuner.frozen and not triton_internals.source_module(src).startswith(kernels.__name__):
            tuner.journal.compiles_after_freeze += 1
        if self.previous:
            self.previous(src=src, **details)


_listener: _CompileListener | None = None


def count_compiles() -> None:
    global _listener
    if _listener is None:
        _listener = _CompileListener(triton.knobs.compilation.listener)
        triton.knobs.compilation.listener = _listener


def stop_counting_compiles() -> None:
    global _listener
    if _listener is not None and triton.knobs.compilation.listener is _listener:
        triton.knobs.compilation.listener = _listener.previous
    _listener = None
