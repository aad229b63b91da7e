"""Inside a process of the job: count its steps, keep its losses and times, and hold it after the last step."""

import contextlib
import multiprocessing.util
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch.utils.data import get_worker_info
from torch.utils.weak import WeakIdKeyDictionary

from tuned_kernels.cli.compare import messages, precision
from tuned_kernels.cli.compare.messages import Plan, Precision, Progress, Record
from tuned_kernels.cli.compare.meters import GpuMeter, HostMeter
from tuned_kernels.runtime import torch_internals
from tuned_kernels.tuning.freeze.ranks import Membership, in_group


class Recorder:
    """It counts the steps itself, since the plugin counts none in the stock run."""

    def __init__(self, plan: Plan, stop: Callable[[], None]) -> None:
        self._plan, self._stop = plan, stop
        self._counts = WeakIdKeyDictionary()  # by optimizer; this object stands for the steps that have none
        self._count = 0
        self._backward_calls = 0
        self._step_began = WeakIdKeyDictionary()  # by optimizer: the backward calls until then, and its first weight
        self._in_whole_step = False
        self._unscaled = WeakIdKeyDictionary()  # by scaled loss
        self._losses: list[list[torch.Tensor]] = []  # of each step that has ended
        self._open_losses: list[torch.Tensor] = []
        self._precisions: set[Precision] = set()
        self._gpu: torch.device | None = None
        self._meter: HostMeter | GpuMeter = HostMeter()
        self._rank = 0

    def note_scaling(self, scaled: Any, loss: Any) -> None:
        """A scale for fp16 is no part of the loss, and one run may lower it a step before the other."""
        if _is_scalar(scaled) and _is_scalar(loss):
            self._unscaled[scaled] = loss.detach()

    def note_backward(self, output: Any, is_loss: bool = True) -> None:
        """The loss is copied on its device and read at the end, since reading it now would wait for the GPU."""
        if not isinstance(output, torch.Tensor) or output.is_meta or _is_capturing():
            return
        self._backward_calls += 1
        if len(self._losses) < self._plan.warmup_steps:
            self._precisions |= precision.leading_to(output)
            self._gpu = output.device if output.is_cuda else self._gpu
        # A backward inside another is that of a reentrant checkpoint.
        if is_loss and _is_scalar(output) and not torch_internals.in_backward():
            loss = self._unscaled.get(output, output).detach()
            self._open_losses.append((loss.to_local() if hasattr(loss, "to_local") else loss).clone())

    @contextlib.contextmanager
    def whole_step(self, optimizer: Any = None) -> Iterator[None]:
        """Count one step at the end, whether or not any optimizer steps inside."""
        outer, self._in_whole_step = self._in_whole_step, True
        try:
            yield
        finally:
            self._in_whole_step = outer
        self.count_step(optimizer)

    def count_step(self, optimizer: Any = None, *_: Any) -> None:
        if self._in_whole_step or torch_internals.optimizer_step_depth() > 1 or get_worker_info() or _is_capturing():
            return
        counter = self if optimizer is None else optimizer
        if self._continues_a_step(counter):
            return
        self._counts[counter] = self._counts.get(counter, 0) + 1
        if self._counts[counter] > self._count:
            self._count += 1
            if torch_internals.in_backward():
                torch_internals.after_backward(self._end_step)  # as a freeze would wait
            else:
                self._end_step()

    def _continues_a_step(self, optimizer: Any) -> bool:
        """DeepSpeed's ZeRO steps one optimizer for each part of the weights in turn, with no backward in between."""
        weights = (weight for group in getattr(optimizer, "param_groups", ()) for weight in group["params"])
        first = id(next(weights, None))
        calls_then, first_then = self._step_began.get(optimizer, (None, None))
        if calls_then == self._backward_calls and first_then != first:
            return True
        self._step_began[optimizer] = self._backward_calls, first
        return False

    def _end_step(self) -> None:
        self._losses.append(self._open_losses)
        self._open_losses, step = [], len(self._losses)
        if step == self._plan.warmup_steps and (gpu := self._gpu or _gpu_in_use()):
            self._meter = GpuMeter(gpu)
        if step >= self._plan.warmup_steps:
            self._meter.mark()
        self._rank, world_size = Membership().position()
        self._send(Progress(os.getpid(), os.getppid(), self._rank, _local_ranks(world_size), step))
        if step == self._plan.steps:
            self._send_record()
            self._stop()
        elif step == 1:
            # For a job that is shorter than the plan. Unlike `atexit`, this runs in a forked rank too.
            multiprocessing.util.Finalize(None, self._send_record, exitpriority=0)

    def _send_record(self) -> None:
        losses = [sum(each.item() for each in step) if step else None for step in self._losses]
        record = Record(
            pid=os.getpid(),
            rank=self._rank,
            device=self._meter.device_name,
            step_ms=self._meter.step_ms(),
            peak_bytes=self._meter.peak_bytes(),
            losses=losses,
            precisions=self._precisions,
            loss_precisions={name for step in self._losses for each in step for name in precision.of(each.dtype)},
            report=_report(),
            store_file=_store_file(),
        )
        for stream in (sys.stdout, sys.stderr):  # the process may be killed as soon as the record arrives
            with contextlib.suppress(AttributeError, OSError, ValueError):  # the job may have closed or replaced it
                stream.flush()
        self._send(record)

    def _send(self, message: Progress | Record) -> None:
        try:
            messages.send(self._plan.file, message)
        except OSError as error:  # an exception would run the job's handlers, and going on would train to the end
            print(f"tuned-kernels: compare has ended, or is on another machine: {error}", file=sys.stderr, flush=True)
            os._exit(2)


def wait_to_be_killed(plan: Plan) -> NoReturn:
    """Ending now would fail the ranks that are still in the step, and an exception would run the job's `finally`."""
    try:
        while os.path.exists(plan.file):
            time.sleep(1)
    finally:
        os.kill(os.getpid(), signal.SIGKILL)
    raise AssertionError("SIGKILL does not return")


def _is_scalar(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1 and value.is_floating_point()


def _is_capturing() -> bool:
    """What a CUDA graph captures does not run, so it is no step."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _gpu_in_use() -> torch.device | None:
    """For a job whose loss is on the CPU. That CUDA has started says too little, since the freeze may start it."""
    in_use = torch.cuda.is_initialized() and torch.cuda.memory_allocated()
    return torch.device("cuda", torch.cuda.current_device()) if in_use else None


def _local_ranks(world_size: int) -> int:
    local = os.environ.get("LOCAL_WORLD_SIZE", "")
    return min(int(local), world_size) if local.isdecimal() else world_size


def _report() -> dict[str, Any] | None:
    """The stock run does not import the session, which brings Triton in."""
    session = sys.modules.get("tuned_kernels.session")
    return session.report().to_dict() if session and session.is_enabled() else None


def _store_file() -> str | None:
    store: Any = torch_internals.default_store() if in_group() else None
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return os.path.abspath(store.path) if hasattr(store, "path") else None  # which only a FileStore has
