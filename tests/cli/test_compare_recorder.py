"""What `compare` records inside a job, and what it makes of ranks that end or hang."""

import contextlib
import multiprocessing.util
import os
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tuned_kernels as tk
from helpers import ON_GPU
from tuned_kernels.cli.compare import messages, observers
from tuned_kernels.cli.compare.job import Job
from tuned_kernels.cli.compare.messages import Plan, Record
from tuned_kernels.cli.compare.recorder import Recorder
from tuned_kernels.cli.errors import CommandError

DEVICE = "cuda" if ON_GPU else "cpu"


class Stopped(BaseException):
    pass


@pytest.fixture
def record(tmp_path, monkeypatch):
    """Call `step` until the recorder stops it, after one step of warm-up and two more. Return the record."""
    monkeypatch.setattr(multiprocessing.util, "Finalize", lambda *_, **__: None)  # this process outlives the job

    def stop():
        raise Stopped

    def record(step):
        plan = Plan(False, 1, 2, str(tmp_path / "messages"))
        with open(plan.file, "w+b") as file, contextlib.ExitStack() as stack:
            stack.callback(observers.observe(Recorder(plan, stop)))
            with pytest.raises(Stopped):
                for number in (1, 2, 3):
                    step(number)
            assert number == 3
            (found,) = [each for each in messages.receive(file) if isinstance(each, Record)]
        return found

    return record


@pytest.fixture
def weight():
    return torch.ones(4, 4, device=DEVICE, requires_grad=True)


def sgd(*weights):
    return torch.optim.SGD(weights, lr=0.0)


def test_a_steps_loss_is_the_sum_of_its_scalars_as_they_were_at_backward(record, weight):
    optimizer = sgd(weight)

    def step(number):
        for part in (1, 10):
            (loss := weight.mean() * part * number).backward()
            loss.detach().zero_()
        torch.autograd.grad(weight.sum(), weight)
        (2 * weight).backward(weight.detach())
        with torch.device(DEVICE):  # a mode, under which `backward` is entered twice
            torch.autograd.backward(checkpoint(torch.mean, weight, use_reentrant=True) * 100)
        optimizer.step()

    found = record(step)
    assert (found.losses, len(found.step_ms), bool(found.device)) == ([111, 122, 133], 2, ON_GPU)


def test_a_loss_is_recorded_without_its_scale_and_a_step_that_overflows_counts(record, weight):
    optimizer, scaler = sgd(weight), torch.amp.GradScaler(DEVICE)

    def step(number):
        scaler.scale(weight.mean() * (torch.inf if number == 2 else number)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    assert record(step).losses == [1, torch.inf, 3]


class Wrapper(torch.optim.SGD):
    def step(self):
        self.inner.step()
        self.inner.step()


@pytest.mark.parametrize("loop", ["two optimizers", "nested", "explicit", "both", "in backward", "compiled"])
def test_steps_are_counted_as_the_freeze_counts_them(loop, record, weight):
    tk.enable(warmup_steps=1, table="none")
    first, second, wrapper = sgd(weight), sgd(weight), Wrapper([weight])
    wrapper.inner = first
    if loop == "in backward":
        weight.register_post_accumulate_grad_hook(lambda _: first.step())

    def step(number):
        (weight.mean() * number).backward()
        if loop == "nested":
            wrapper.step()
        if loop in ("two optimizers", "both", "compiled"):
            first.step()
        if loop == "two optimizers":
            second.step()
        if loop in ("explicit", "both"):
            tk.step()

    found = record(torch.compile(step, backend="eager") if loop == "compiled" else step)
    assert (found.losses, found.report["steps"], found.report["frozen_at_step"]) == ([1, 2, 3], 3, 1)


@pytest.mark.parametrize("calls_backward", [True, False])
def test_an_optimizer_that_steps_each_part_of_the_weights_in_turn_takes_one_step(calls_backward, record, weight):
    """DeepSpeed's ZeRO does so. A job that replays its backward from a graph calls none."""
    optimizer = torch.optim.SGD([{"params": weight}, {"params": torch.ones(1)}, {"params": torch.ones(1)}], lr=0.0)
    groups = optimizer.param_groups

    def step(number):
        if calls_backward:
            (weight.mean() * number).backward()
        for group in groups:
            optimizer.param_groups = [group]
            optimizer.step()

    assert record(step).losses == ([1, 2, 3] if calls_backward else [None] * 3)


def test_megatrons_own_backward_has_a_loss_only_on_the_last_stage(record, weight):
    from megatron.core.pipeline_parallel import schedules

    optimizer = sgd(weight)

    def step(number):
        schedules.custom_backward(weight.mean() * number, None)
        output = weight * 7
        schedules.deallocate_output_tensor(output, True)
        schedules.custom_backward(output, torch.ones_like(weight))
        optimizer.step()

    assert record(step).losses == [1, 2, 3]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_the_precision_of_autocast_is_found_behind_an_fp32_loss_and_inside_a_checkpoint(
    dtype, reentrant, record, weight
):
    optimizer = sgd(weight)

    def step(_):
        with torch.autocast(DEVICE, getattr(torch, dtype)):
            hidden, _ = checkpoint(lambda each: ((each @ each).float(), None), weight, use_reentrant=reentrant)
        hidden.mean().backward()
        optimizer.step()

    found = record(step)
    assert (found.precisions, found.loss_precisions) == ({dtype, "float32"}, {"float32"})


@pytest.mark.gpu
@pytest.mark.parametrize("tf32", [False, True])
def test_on_a_gpu_a_step_is_recorded_without_waiting_and_the_peak_is_of_the_timed_steps(tf32, record, weight):
    optimizer, idle = sgd(weight), []

    def step(number):
        torch.empty(2**30 if number == 1 else 2**26, dtype=torch.uint8, device=DEVICE)
        loss = (weight @ weight).mean()
        torch.cuda._sleep(10**9 if number == 2 else 0)  # at least a third of a second
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        idle.append(torch.cuda.current_stream().query())

    (weight @ weight).mean().backward()  # cuBLAS takes its workspaces
    before = torch.cuda.memory_allocated()
    torch.backends.cuda.matmul.allow_tf32 = tf32
    try:
        found = record(step)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
    assert not idle[1] and found.step_ms[0] > 200
    assert 2**25 < found.peak_bytes - before < 2**29
    assert ("tf32" in found.precisions) == tf32


RANKS = """
import multiprocessing, os, sys, time
from tuned_kernels.cli.compare.messages import *

plan = Plan.decode(os.environ[PLAN_VARIABLE])

def rank(rank, steps, then):
    for step in range(1, steps + 1):
        send(plan.file, Progress(os.getpid(), os.getppid(), rank, 2, step))
    if steps == plan.steps or then == "ends":
        ones = [1.0] * steps
        send(plan.file, Record(os.getpid(), rank, None, ones[1:], 1, ones, set(), set(), None, None))
    if then == "hangs":
        time.sleep(60)

ranks = [multiprocessing.get_context("fork").Process(target=rank, args=each) for each in eval(sys.argv[1])]
[each.start() for each in ranks]
[each.join() for each in ranks]
os.kill(os.getpid(), int(sys.argv[2]))
"""


@pytest.mark.parametrize(
    ("ranks", "signal", "message"),
    [
        ([(0, 3, "hangs"), (1, 2, "hangs")], 0, "no step for 3 s.*rank 1 at step 2 of 3; rank 0 at step 3 of 3"),
        ([(0, 3, "hangs"), (1, 0, "hangs")], 0, "no step for 3 s.*no step yet on 1 of the ranks"),
        ([(0, 3, "hangs"), (1, 2, "dies")], 0, "rank 1 of the tuned run ended early"),
        ([(0, 1, "ends"), (1, 1, "ends")], 0, "ended within its 1 steps of warm-up"),
        (
            [(0, 2, "ends"), (1, 2, "ends")],
            9,
            r"status 137 \(Killed\): ranks 0, 1 at step 2 of 3. The stock run did not",
        ),
    ],
)
def test_a_run_that_goes_wrong_says_where_each_rank_was(ranks, signal, message, tmp_path):
    job = Job([sys.executable, "-c", RANKS, repr(ranks), str(signal)], os.environ, 3 if "3 s" in message else 60)
    with pytest.raises(CommandError, match=message):
        job.run(Plan(True, 1, 2, str(tmp_path / "messages")))
