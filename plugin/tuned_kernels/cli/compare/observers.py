"""Where the recorder meets a job's backward calls and steps. Both runs get the same patches, so they cost the same."""

import functools
import logging
import os
from collections.abc import Callable
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

from tuned_kernels import startup
from tuned_kernels.cli.compare import messages
from tuned_kernels.cli.compare.recorder import Recorder, wait_to_be_killed
from tuned_kernels.patching.imports import when_imported
from tuned_kernels.patching.registry import Registry
from tuned_kernels.reporting.journal import log
from tuned_kernels.runtime.torch_internals import RUN_BACKWARD, never_traced

Function = Callable[..., Any]


def start_up() -> None:
    """Start a process of a job that `compare` runs."""
    plan = messages.Plan.decode(os.environ[messages.PLAN_VARIABLE])
    startup.start_up()  # first, so that a freeze comes before the recorder's end of the same step
    observe(Recorder(plan, functools.partial(wait_to_be_killed, plan)))


def observe(recorder: Recorder) -> Callable[[], None]:
    """Return a function that takes the patches back."""
    registry = Registry(functools.partial(log, logging.WARNING))
    for name, target, make in (
        ("backward", RUN_BACKWARD, _backward),
        ("step", "tuned_kernels.session:step", _explicit_step),
        ("scaler.step", "torch.amp.grad_scaler:GradScaler.step", _scaler_step),
        ("scaler.scale", "torch.amp.grad_scaler:GradScaler.scale", _scaling),
        ("fsdp.scale", "torch.distributed.fsdp.sharded_grad_scaler:ShardedGradScaler.scale", _scaling),
        ("megatron.scale", "megatron.core.optimizer.optimizer:MegatronOptimizer.scale_loss", _scaling),
        ("megatron.backward", "megatron.core.pipeline_parallel.schedules:custom_backward", _megatron_backward),
    ):
        registry.offer_once_imported(f"compare.{name}", target, functools.partial(make, recorder))
    # At the same import as the plugin's own patch of it, so that ours is the outer one.
    step = ("compare.megatron.step", "megatron.training.training:train_step", functools.partial(_whole_step, recorder))
    when_imported("megatron.training", lambda _: registry.offer(*step))
    registry.apply()
    hook = register_optimizer_step_post_hook(never_traced(recorder.count_step))

    def undo() -> None:
        hook.remove()
        registry.undo()

    return undo


def _backward(recorder: Recorder, original: Function) -> Function:
    note = never_traced(recorder.note_backward)

    @functools.wraps(original)
    def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("accumulate_grad"):  # and not `autograd.grad`, which the plugin's probes and tunings call too
            for output in outputs:
                note(output)
        return original(outputs, *args, **kwargs)

    return run_backward


def _megatron_backward(recorder: Recorder, original: Function) -> Function:
    """It calls the engine directly. A stage that is given a gradient has no loss, only a stub of its freed output."""

    @functools.wraps(original)
    def custom_backward(output: Any, grad_output: Any) -> Any:
        recorder.note_backward(output, is_loss=grad_output is None)
        return original(output, grad_output)

    return custom_backward


def _scaling(recorder: Recorder, original: Function) -> Function:
    note = never_traced(recorder.note_scaling)

    @functools.wraps(original)
    def scale(self: Any, *args: Any, **kwargs: Any) -> Any:
        scaled = original(self, *args, **kwargs)
        note(scaled, *args, *kwargs.values())
        return scaled

    return scale


def _scaler_step(recorder: Recorder, original: Function) -> Function:
    """A step that an overflow skips still counts."""

    @functools.wraps(original)
    def step(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        with recorder.whole_step(optimizer):
            return original(self, optimizer, *args, **kwargs)

    return step


def _whole_step(recorder: Recorder, original: Function) -> Function:
    @functools.wraps(original)
    def train_step(*args: Any, **kwargs: Any) -> Any:
        with recorder.whole_step():
            return original(*args, **kwargs)

    return train_step


def _explicit_step(recorder: Recorder, original: Function) -> Function:
    count = never_traced(recorder.count_step)

    @functools.wraps(original)
    def step() -> None:
        original()
        count()

    return step
