"""What the plugin watches in torch and Triton: a new process group, skipped steps, and other kernels' tunings."""

import functools
from collections.abc import Callable
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from tuned_kernels.patching.registry import Registry
from tuned_kernels.runtime import triton_internals
from tuned_kernels.tuning.freeze.ranks import Membership
from tuned_kernels.tuning.freeze.steps import StepCounter
from tuned_kernels.tuning.tuner import Tuner


def register(
    registry: Registry, tuner: Callable[[], Tuner], steps: Callable[[], StepCounter], membership: Membership
) -> None:
    for name, target, make in (
        ("scaler", "torch.amp.grad_scaler:GradScaler.step", functools.partial(_scaling, steps)),
        ("group", "torch.distributed.distributed_c10d:init_process_group", functools.partial(_joining, membership)),
        ("autotune", triton_internals.AUTOTUNER_BENCH, functools.partial(_counting_tunings, tuner)),
    ):
        registry.register(f"observer.{name}", target, make)


def _joining(membership: Membership, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        membership.join()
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
    counted = WeakIdKeyDictionary()

    @functools.wraps(original)
    def bench(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        timing = original(self, *args, **kwargs)
        if counted.get(self) != len(self.cache):
            counted[self], tuner = len(self.cache), current()
            tuner.journal.tunings += 1
            tuner.journal.tunings_after_freeze += tuner.frozen
        return timing

    return bench
